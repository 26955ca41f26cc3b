"""`python -m benchmarks.samplers`: how far each sampler's law is from the true one, for docs/guides/samplers.md."""

import torch

import mdm_kernels as mk

LENGTH, STAY, SAMPLES = 10, 0.9, 300_000
STEPS = (1, 2, 3, 4, 5, 7, 10, 40)


def chain() -> torch.Tensor:
    """The joint law of a fair binary Markov chain, [2] * LENGTH."""
    sequences = torch.cartesian_prod(*[torch.arange(2)] * LENGTH)
    switches = (sequences.diff(dim=1) != 0).sum(1).double()
    return (0.5 * STAY ** (LENGTH - 1 - switches) * (1 - STAY) ** switches).view([2] * LENGTH)


def measure(denoiser: mk.testing.IdealDenoiser, sampler: mk.samplers.Sampler) -> tuple[float, float]:
    """The total variation distance, and the mean number of model calls for a sequence."""
    result = mk.generate(denoiser, torch.full((SAMPLES, LENGTH), 2), mask_id=2, sampler=sampler, seed=0)
    counts = (result.tokens << torch.arange(LENGTH).flip(0)).sum(1).bincount(minlength=2**LENGTH)
    distance = (counts / SAMPLES - denoiser.joint.flatten()).abs().sum() / 2
    return distance.item(), (result.order.amax(1) + 1).double().mean().item()


def main() -> None:
    denoiser = mk.testing.IdealDenoiser(chain())
    print("| steps | ancestral (its calls) | parallel | extrapolation | predictor-corrector |\n|---|---|---|---|---|")
    for steps in STEPS:
        distance, calls = measure(denoiser, mk.Ancestral(steps))
        samplers = [mk.FirstHitting(steps, solver=s) for s in ("parallel", "extrapolation", "predictor_corrector")]
        others = [f"{measure(denoiser, sampler)[0]:.3f}" if steps <= LENGTH else "" for sampler in samplers]
        print(f"| {steps} | {distance:.3f} ({calls:.1f}) | {' | '.join(others)} |", flush=True)


if __name__ == "__main__":
    main()
