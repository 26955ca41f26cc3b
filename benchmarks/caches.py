"""`python -m benchmarks.caches`: what a block-causal model's exact cache saves, and what `stop` saves."""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import mdm_kernels as mk
from benchmarks import _baselines, _parts
from benchmarks._parts import CPU, Record
from mdm_kernels._bench import report, timing

CACHE_TARGET = 3.0  # Times faster.
STOP_TARGET = 7 / 8  # The share of model calls saved.
_STOP_ID = 0


def _block_model(name: str, args: argparse.Namespace) -> mk.models.MDM:
    torch.manual_seed(0)
    plain = _baselines.random_model("tiny", 65) if args.quick else _baselines.random_model(name, 50_258)
    with torch.device("meta"):
        model = mk.models.MDM(dataclasses.replace(plain.config, block_size=16))
    model.load_state_dict(plain.state_dict(), assign=True)
    return model.eval().requires_grad_(False)


def _prompt(model: mk.models.MDM, given: int, new: int) -> Tensor:
    return torch.cat([torch.randint(1, model.mask_id, (1, given)), torch.full((1, new), model.mask_id)], 1)


def _race(
    model: mk.models.MDM, x: Tensor, runs: dict[str, dict[str, Any]], args: argparse.Namespace
) -> tuple[Record, dict[str, mk.Generation]]:
    """Time whole runs, one token for each call, with each named set of options. The prompt's pass is included."""
    results: dict[str, mk.Generation] = {}

    def whole_run(name: str, _: None) -> None:
        results[name] = model.generate(x, seed=0, **runs[name])

    model.logits_at(x, None, torch.zeros(1, 1, dtype=torch.int64))
    timers = {name: timing.timer(functools.partial(whole_run, name), timing.no_input, CPU) for name in runs}
    timed = timing.interleave(timers, 0.001 if args.quick else 1.0, CPU)
    record = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "vocab": model.config.vocab_size,
        "given": int((x != model.mask_id).sum()),
        "new": int((x == model.mask_id).sum()),
        "block_size": model.config.block_size,
        "runs": {name: {**timed[name].record(), "model_calls": results[name].nfe} for name in runs},
    }
    return record, results


def _cache(name: str, args: argparse.Namespace) -> Iterator[Record]:
    model = _block_model(name, args)
    x = _prompt(model, given=16 if args.quick else 384, new=32)
    record, _ = _race(model, x, {"uncached": {"cache": False}, "cached": {}}, args)
    speedup = record["runs"]["uncached"]["seconds"] / record["runs"]["cached"]["seconds"]
    yield {"model": name, **record, "speedup": speedup, "target": CACHE_TARGET, "met": speedup >= CACHE_TARGET}


def _stop(args: argparse.Namespace) -> Iterator[Record]:
    model = _block_model("small", args)
    bias = model.backbone.output_layer.linear.bias
    bias[_STOP_ID] = bias.logsumexp(0) - 1  # About one token in four, so that the answer ends early.
    given = 16 if args.quick else 384
    x = _prompt(model, given, new=8 * 16)
    record, results = _race(model, x, {"to the end": {}, "stop": {"stop": [_STOP_ID]}}, args)
    answer = results["to the end"].tokens[0, given:].tolist()
    if _STOP_ID not in answer[:16]:
        raise RuntimeError("the answer did not end in its first block")
    length = answer.index(_STOP_ID) + 1
    if results["stop"].tokens[0, given : given + length].tolist() != answer[:length]:
        raise RuntimeError("stop changed the answer")
    saved = 1 - results["stop"].nfe / results["to the end"].nfe
    outcome = {"answer": length, "calls_saved": saved, "target": STOP_TARGET, "met": saved >= STOP_TARGET}
    yield {"model": "small", **record, **outcome}


PARTS: dict[str, _parts.Part] = {
    "small": functools.partial(_cache, "small"),
    "mdlm": functools.partial(_cache, "MDLM's size"),
    "stop": _stop,
}


def _line(record: Record) -> str:
    shape = f"{record['model']}, {record['given']} given and {record['new']} new, blocks of {record['block_size']}"
    if "speedup" in record:
        outcome = f"the cache is {report.figure(record['speedup'])} times faster (target {record['target']:g}"
    else:
        outcome = f"stop saves {record['calls_saved']:.1%} of the calls (target {record['target']:.1%}"
    runs = "; ".join(
        f"{name} {report.duration(run['seconds'])} in {run['model_calls']} calls"
        for name, run in record["runs"].items()
    )
    return f"{shape}: {outcome}, {'met' if record['met'] else 'MISSED'}). {runs}"


def main(argv: list[str] | None = None) -> None:
    _parts.run("caches", PARTS, _line, argv)


if __name__ == "__main__":
    main()
