"""`python -m benchmarks.likelihood`: the model passes that `elbo` and LLaDA's estimator need for the same error."""

import argparse
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

import mdm_kernels as mk
from benchmarks import _parts
from benchmarks._parts import Record

DRAWS = 128  # The default of both.
_LLADA_BATCH = 16
_PROMPT = "And it came to pass, that"
_ANSWER = (
    " the king said unto his servants, Go ye down to the river, and bring me the man that dwelleth in the city of the"
    " priests. And they went, and found him sitting at the gate, and his sons were with him in the field."
)


def llada_batch(model: mk.models.TextModel, x: Tensor, size: int, generator: torch.Generator) -> float:
    """One batch of LLaDA's estimator for the last `size` tokens of x [L]. Its result is the mean of such batches.

    The counts of masks are evenly spaced, around 1..size, from a random one. Each copy picks its own positions.
    Halves round to even counts, as in the original, which biases a short answer's result.
    """
    first = torch.randint(size, (), generator=generator) + 1
    spaced = first + torch.arange(_LLADA_BATCH) * size / _LLADA_BATCH
    counts = (spaced.round().long() - 1) % size + 1
    hidden = torch.rand(_LLADA_BATCH, size, generator=generator).argsort(1) < counts[:, None]
    answer = x[-size:].expand(_LLADA_BATCH, -1)
    noisy = torch.cat([x[:-size].expand(_LLADA_BATCH, -1), answer.masked_fill(hidden, model.mask_id)], 1)
    logits = model.denoiser.logits_at(noisy, None, torch.arange(len(x) - size, len(x)).expand_as(answer))
    logprobs = mk.log_prob(logits, answer, where=hidden, exclude=[model.mask_id])
    return float((logprobs.sum(1) * size / counts).mean())


def _compare(size: int, args: argparse.Namespace) -> Iterator[Record]:
    model = mk.models.load()
    repeats = 2 if args.quick else 200
    x = torch.tensor(model.encode(_PROMPT) + model.encode(_ANSWER)[:size])
    where = torch.arange(len(x)) >= len(x) - size
    values, stderrs = model.elbo(x.expand(repeats, -1), where=where.expand(repeats, -1), draws=DRAWS, seed=0)
    generator = torch.Generator().manual_seed(0)
    batches = torch.tensor([llada_batch(model, x, size, generator) for _ in range(4 * repeats)], dtype=torch.float64)

    is_exact = not stderrs.any()
    error = 0.0 if is_exact else float(values.std())
    llada_error = float(batches.std()) * math.sqrt(_LLADA_BATCH / DRAWS)  # Its batches are independent.
    yield {
        "tokens": size,
        "repeats": repeats,
        "elbo": {
            "passes": min(DRAWS, 2**size - 1),
            "mean": float(values.mean()),
            "error": error,
            "coverage": None if is_exact else float(((values - values.mean()).abs() <= 1.96 * stderrs).double().mean()),
        },
        "llada": {
            "batches": len(batches),
            "mean": float(batches.mean()),
            "error": llada_error,
            "passes_for_the_same_error": None if is_exact else round(DRAWS * (llada_error / error) ** 2),
        },
    }


PARTS: dict[str, _parts.Part] = {str(size): functools.partial(_compare, size) for size in (4, 12, 24, 48)}


def _line(record: Record) -> str:
    ours, theirs = record["elbo"], record["llada"]
    line = (
        f"{record['tokens']} tokens: elbo {ours['mean']:.2f} with an error of {ours['error']:.2f} nats in "
        f"{ours['passes']} passes; LLaDA's {theirs['mean']:.2f} with {theirs['error']:.2f} in {DRAWS}"
    )
    if ours["coverage"] is None:
        return line
    same = theirs["passes_for_the_same_error"]
    return f"{line}, so it needs {same}. The interval held the mean in {ours['coverage']:.1%} of the runs"


def main(argv: list[str] | None = None) -> None:
    _parts.run("likelihood", PARTS, _line, argv)


if __name__ == "__main__":
    main()
