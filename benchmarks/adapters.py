"""`python -m benchmarks.adapters`: one step of transformers, diffusers and SEDD against its swap, at the real size."""

import argparse
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import mdm_kernels as mk
from benchmarks import _parts
from benchmarks._parts import CPU, Record
from mdm_kernels._bench import memory, report, timing
from mdm_kernels.compat import diffusion_gemma

TARGET = 5.0  # Times faster.
GEMMA, LLADA2, SEDD = (1, 256, 262_144), (1, 32, 157_184), (1, 1024, 50_258)
_QUICK = (1, 8, 300)
_MIB = 2**20

Step = Callable[[], object]


def _inputs(shape: tuple[int, int, int], args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Uniform tokens, and float32 logits whose rows go from unsure to all but certain, as in the middle of a run."""
    batch, length, vocabulary = _QUICK if args.quick else shape
    torch.manual_seed(0)
    logits = torch.randn(batch, length, vocabulary).mul_(2)
    logits.scatter_(2, torch.randint(vocabulary, (batch, length, 1)), 10 + 20 * torch.rand(batch, length, 1))
    return torch.randint(vocabulary, (batch, length)), logits


def _race(case: str, logits: Tensor, theirs: Step, ours: Step, returned: int, args: argparse.Namespace) -> Record:
    """`returned` is the bytes of the logits that the interface has the step make."""
    steps = {"theirs": theirs, "ours": ours}
    ours()  # The first call starts the kernels' threads.
    peaks = {name: memory.peak(step, CPU)[1] for name, step in steps.items()}
    timers = {name: timing.timer(lambda _, step=step: step(), timing.no_input, CPU) for name, step in steps.items()}
    timed = timing.interleave(timers, 0.001 if args.quick else 0.7, CPU)
    runs = {name: {**timed[name].record(), "peak_bytes": peaks[name]} for name in steps}
    speedup = runs["theirs"]["seconds"] / runs["ours"]["seconds"]
    return {"case": case, "shape": list(logits.shape), **runs, "returned_bytes": returned, "speedup": speedup}


def _transformers(args: argparse.Namespace) -> Iterator[Record]:
    """`_denoising_step` of a bfloat16 model, with its default settings and a decoder that costs nothing."""
    from transformers import LogitsProcessorList
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as gemma

    x, logits = _inputs(GEMMA, args)
    embedding = SimpleNamespace(weight=torch.empty(0, dtype=torch.bfloat16))
    arguments = {
        "decoder_forward": lambda **_: SimpleNamespace(logits=logits),
        "current_canvas": x,
        "argmax_canvas": x,
        "cur_step": 24,
        "sampler": gemma.EntropyBoundSampler(gemma.EntropyBoundSamplerConfig(0.1), *logits.shape[1:], 48),
        "logits_processor": LogitsProcessorList([gemma.LinearTemperatureScheduleLogitsProcessor(0.4, 0.8, 48)]),
        "diffusion_stopping_criteria": gemma.StableAndConfidentStoppingCriteria(1, 0.005),
        **dict.fromkeys(["input_ids", "decoder_position_ids", "self_conditioning_logits", "mask_mapping", "cache"]),
    }

    def step_of(patched: bool) -> Step:
        model = gemma.DiffusionGemmaGenerationMixin()
        model.config = SimpleNamespace(text_config=SimpleNamespace(vocab_size=logits.shape[2]))
        model.model = SimpleNamespace(decoder=SimpleNamespace(embed_tokens=embedding))
        if patched:
            diffusion_gemma.patch(model)
        return lambda: model._denoising_step(finished_denoising=torch.tensor([False]), **arguments)

    yield _race("DiffusionGemma", logits, step_of(False), step_of(True), 2 * logits.numel(), args)


def _scheduler_steps(name: str, method: str, logits: Tensor, x: Tensor, **options: Any) -> Iterator[Step]:
    """Theirs and ours, half way through 32 steps."""
    import diffusers

    from mdm_kernels.compat import diffusers as swaps

    for library in (diffusers, swaps):
        scheduler = getattr(library, name)()
        scheduler.set_timesteps(32)
        yield functools.partial(getattr(scheduler, method), logits, 16, x, **options)


def _uniform_schedulers(args: argparse.Namespace) -> Iterator[Record]:
    x, logits = _inputs(GEMMA, args)
    for case, name, method, options, returned in [
        ("EntropyBound", "EntropyBoundScheduler", "step", {}, logits.nbytes),
        ("DiscreteDDIM, T = 0", "DiscreteDDIMScheduler", "step", {}, 0),
        ("DiscreteDDIM, T = 1", "DiscreteDDIMScheduler", "step", {"temperature": 1.0}, 0),
        ("DiscreteDDIM's corrector", "DiscreteDDIMScheduler", "step_correct", {}, 0),
    ]:
        yield _race(case, logits, *_scheduler_steps(name, method, logits, x, **options), returned, args)


def _block_refinement(args: argparse.Namespace) -> Iterator[Record]:
    """With `LLaDA2Pipeline`'s thresholds, and half of the block masked."""
    x, logits = _inputs(LLADA2, args)
    x[:, ::2] = 0
    usual = {"mask_token_id": 0, "threshold": 0.7, "editing_threshold": 0.5}
    for case, options in {"T = 0": {}, "T = 1": {"temperature": 1.0}}.items():
        steps = _scheduler_steps("BlockRefinementScheduler", "step", logits, x, **usual, **options)
        yield _race(f"BlockRefinement, {case}", logits, *steps, 0, args)


def plain_sedd_step(x: Tensor, log_scores: Tensor, gap: float) -> Tensor:
    """SEDD's analytic step as sigma falls by `gap`, the usual way: float32 weights for every row, and a Gumbel race.

    It works in place where SEDD's own code makes copies, so it is the faster and leaner of the two.
    """
    weights = log_scores.exp().mul_(torch.tensor(gap).expm1())
    weights[..., -1] = 1 - weights[..., :-1].sum(-1)
    mask_id = log_scores.shape[-1] - 1
    return torch.where(x == mask_id, weights.div_(torch.rand_like(weights).log_().neg_()).argmax(-1), x)


def _sedd(args: argparse.Namespace) -> Iterator[Record]:
    """The first of 128 steps, where every position is masked and so every row is read."""
    x, log_scores = _inputs(SEDD, args)
    mask_id = log_scores.shape[2] - 1
    x.fill_(mask_id)
    log_scores = log_scores.log_softmax(-1).sub_(6.9)  # The scores then sum to (1 - m) / m.
    t, s = 1.0, 1 - 1 / 128
    sigma_t, sigma_s = -torch.log1p(-0.999 * torch.tensor([t, s], dtype=torch.float64))
    theirs = functools.partial(plain_sedd_step, x, log_scores, float(sigma_t - sigma_s))
    ours = functools.partial(mk.sedd_step, x, log_scores, t, s, mask_id=mask_id)
    yield _race("SEDD", log_scores, theirs, ours, 0, args)


PARTS: dict[str, _parts.Part] = {
    "transformers": _transformers,
    "uniform": _uniform_schedulers,
    "blocks": _block_refinement,
    "sedd": _sedd,
}


def _cost(run: Record) -> str:
    peak = "unknown" if run["peak_bytes"] is None else f"{run['peak_bytes'] / _MIB:,.0f}"
    return f"{report.duration(run['seconds'])} and {peak} MiB"


def _line(record: Record) -> str:
    verdict = "met" if record["speedup"] >= TARGET else "MISSED"
    return (
        f"{record['case']} {record['shape']}: {report.figure(record['speedup'])} times faster (target {TARGET:g}, "
        f"{verdict}). Theirs {_cost(record['theirs'])}; ours {_cost(record['ours'])}, of which "
        f"{record['returned_bytes'] / _MIB:,.0f} must be returned"
    )


def main(argv: list[str] | None = None) -> None:
    _parts.run("adapters", PARTS, _line, argv)


if __name__ == "__main__":
    main()
