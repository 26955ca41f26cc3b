"""A confidence step and a LLaDA step, beside their plain PyTorch forms. Each is halfway through its block."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

import mdm_kernels as mk
from mdm_kernels._bench import cell, inputs, plain, timing
from mdm_kernels._bench.cell import Record
from mdm_kernels.compat import fast_dllm, llada


class Shape(NamedTuple):
    batch: int
    prompt: int
    block: int
    vocabulary: int
    mask_id: int


CONFIDENCE = Shape(batch=8, prompt=0, block=32, vocabulary=50_258, mask_id=50_257)
#: The defaults of LLaDA's `generate`: one block of 128, greedy, with one token for each step.
LLADA = Shape(batch=1, prompt=64, block=128, vocabulary=126_464, mask_id=126_336)
_ROUNDED = "its confidences are rounded to bfloat16"


class Form(NamedTuple):
    name: str
    kind: str  # "ours" or "peer".
    function: Callable[[Tensor], Tensor]  # Logits [B, L, V] -> the next x.
    is_right: Callable[[Tensor], bool] | None = None  # Given the logits.
    capturable: bool = True
    exact: bool = True
    steps: int = 1  # That one call of it takes.


def measure(device: torch.device, budget: cell.Budget, *, with_peers: bool = True) -> Iterator[Record]:
    arena = inputs.Arena(device)
    for name, shape, forms_of in (
        ("confidence step", CONFIDENCE, _confidence_forms),
        ("LLaDA step", LLADA, _llada_forms),
    ):
        x = _half_decoded(shape, device)
        logits = inputs.varied(x.numel(), shape.vocabulary)
        logits[:, shape.mask_id] = -1e4
        rotation = inputs.Rotation(inputs.Bank("varied", logits, torch.bfloat16), x.numel(), arena)
        forms = [form for form in forms_of(shape, x) if with_peers or form.kind == "ours"]
        yield {
            "case": name,
            "shape": [*x.shape, shape.vocabulary],
            "dtype": "bfloat16",
            "device": str(device),
            "results": _race(forms, x, rotation, budget),
        }
        del rotation  # So that the arena can let go of its memory before it grows.


def inexact_forms(steps: list[Record]) -> dict[str, str]:
    """Their names, with the reason."""
    return {result["name"]: _ROUNDED for step in steps for result in step["results"] if not result["exact"]}


def _half_decoded(shape: Shape, device: torch.device) -> Tensor:
    x = torch.zeros(shape.batch, shape.prompt + shape.block, dtype=torch.int64, device=device)
    x[:, shape.prompt :: 2] = shape.mask_id
    return x


def _race(forms: list[Form], x: Tensor, rotation: inputs.Rotation, budget: cell.Budget) -> list[Record]:
    """A form that fails, or one of ours that differs from the reference, gets a `problem` in place of a time."""
    device = rotation.device
    results: dict[str, Record] = {}
    functions = {}
    for form in forms:
        results[form.name] = {"name": form.name, "kind": form.kind, "exact": form.exact}
        function = functools.partial(_on_rows, form.function, x.shape)
        try:
            function(rotation.first)
            if form.is_right is None or form.is_right(rotation.first.view(*x.shape, -1)):
                functions[form.name] = function
            else:
                results[form.name]["problem"] = "wrong: its tokens are not the reference's"
        except Exception as error:  # One form's failure must not cost the other results.
            results[form.name]["problem"] = cell.failure(error)

    timers = {name: timing.timer(function, rotation.take, device) for name, function in functions.items()}
    timed = timing.interleave(timers, budget.seconds, device)
    working = [form for form in forms if form.name in functions]
    for form in working:
        results[form.name].update(timed[form.name].record(1 / form.steps))
    if device.type == "cuda":
        cell.replay({form.name: functions[form.name] for form in working if form.capturable}, rotation, budget, results)
    return list(results.values())


def _on_rows(function: Callable[[Tensor], Tensor], leading: torch.Size, rows: Tensor) -> Tensor:
    return function(rows.view(*leading, -1))


def _own_steps(
    step: Callable[..., Tensor], expected: Callable[[Tensor], Tensor], device: torch.device
) -> Iterator[Form]:
    """One for each backend that works on the device itself, or else for the one that `auto` takes."""
    names = mk.backends.available(device)
    for backend in [name for name in names if name in (device.type, "triton")] or names[:1]:
        own = functools.partial(step, backend=backend)
        yield Form(f"confidence_step ({backend})", "ours", own, functools.partial(_agrees, own, expected))


def _agrees(step: Callable[..., Tensor], expected: Callable[[Tensor], Tensor], logits: Tensor) -> bool:
    return torch.equal(step(logits, seed=1), expected(logits))


def _plain_steps(shape: Shape, x: Tensor, proposals: dict[str, plain.Proposal]) -> Iterator[Form]:
    for rows, score in plain.SCORERS.items():
        for name, propose in proposals.items():
            step = functools.partial(
                plain.step, x, mask_id=shape.mask_id, score=score, propose=propose, start=shape.prompt
            )
            exact = propose is not plain.greedy_rounded
            capturable = score is plain.score_every_row
            yield Form(f"PyTorch, {rows} of the block, {name}", "peer", step, capturable=capturable, exact=exact)


def _confidence_forms(shape: Shape, x: Tensor) -> Iterator[Form]:
    step = functools.partial(mk.confidence_step, x, mask_id=shape.mask_id)
    yield from _own_steps(step, functools.partial(step, seed=1, backend="reference"), x.device)
    # torch.multinomial is the Gumbel form with checks added.
    yield from _plain_steps(shape, x, {f"float64 {name}": plain.DRAWN[name] for name in ("cumsum", "Gumbel")})


def _llada_forms(shape: Shape, x: Tensor) -> Iterator[Form]:
    step = functools.partial(mk.confidence_step, x, mask_id=shape.mask_id, temperature=0.0, seed=0)
    expected = functools.partial(step, backend="reference")

    def transfer(logits: Tensor) -> Tensor:
        masked = x == shape.mask_id
        tokens, kept = fast_dllm.get_transfer_index(logits, 0.0, "low_confidence", masked, x, 1, mask_id=shape.mask_id)  # type: ignore[arg-type]
        return torch.where(kept, tokens, x)

    yield from _own_steps(step, expected, x.device)
    yield Form(
        "fast_dllm.get_transfer_index", "ours", transfer, lambda logits: transfer(logits).equal(expected(logits))
    )
    run = functools.partial(_llada_run, shape, x[:, : shape.prompt])
    is_right = functools.partial(_llada_run_is_right, shape, x[:, : shape.prompt])
    yield Form("llada.generate, mean of a run", "ours", run, is_right, capturable=False, steps=shape.block)
    yield from _plain_steps(shape, x, {"float64 softmax": plain.greedy, "bfloat16 softmax": plain.greedy_rounded})
    whole = functools.partial(
        plain.step, x, mask_id=shape.mask_id, score=plain.score_every_row, propose=plain.greedy_rounded
    )
    yield Form("PyTorch, the prompt's rows too, as LLaDA", "peer", whole, exact=False)


def _llada_run(shape: Shape, prompt: Tensor, logits: Tensor, seen: list[Tensor] | None = None) -> Tensor:
    output = SimpleNamespace(logits=logits)

    def model(x: Tensor, attention_mask: None) -> SimpleNamespace:
        if seen is not None:
            seen.append(x)
        return output

    return llada.generate(model, prompt, None, shape.block, shape.block, shape.block, mask_id=shape.mask_id)


def _llada_run_is_right(shape: Shape, prompt: Tensor, logits: Tensor) -> bool:
    """The logits never change, so k steps must reveal what the reference does in one step with a count of k."""
    seen: list[Tensor] = []
    tokens = _llada_run(shape, prompt, logits, seen)
    half = shape.block // 2
    midway = mk.confidence_step(
        seen[0], logits, mask_id=shape.mask_id, count=half, temperature=0.0, backend="reference"
    )
    return seen[half].equal(midway) and tokens[:, shape.prompt :].equal(logits[:, shape.prompt :].argmax(-1))
