"""Right and faulty samplers. `python -m benchmarks.reproduce.audits` audits each at the default budget."""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import mdm_kernels as mk
from benchmarks import _parts


def gumbel(probs: Tensor) -> Tensor:
    """The usual sampler, in the dtype of its input."""
    return (probs / -torch.rand_like(probs).log()).argmax(-1)


def gumbel_float64(probs: Tensor) -> Tensor:
    return gumbel(probs.double())


@functools.cache
def _compiled() -> Callable[[Tensor], Tensor]:
    return torch.compile(gumbel_float64, dynamic=True)


def gumbel_float64_compiled(probs: Tensor) -> Tensor:
    return _compiled()(probs)


def bfloat16_softmax(logits: Tensor) -> Tensor:
    return mk.sample_probs(logits.bfloat16().softmax(-1))


def bfloat16_probabilities(logits: Tensor) -> Tensor:
    """The mildest form: the softmax is right, and only its result is rounded."""
    return mk.sample_probs(logits.softmax(-1).bfloat16())


def float32_running_sum(probs: Tensor) -> Tensor:
    """NumPy's, since PyTorch's float32 cumsum adds in float64 on a CPU."""
    sums = torch.from_numpy(np.cumsum(probs.numpy(), -1))
    return torch.searchsorted(sums, torch.rand(len(probs), 1) * sums[:, -1:], right=True).clamp(max=sums.shape[1] - 1)


def shared_noise(probs: Tensor) -> Tensor:
    """Each row alone has the right law."""
    return mk.sample_probs(probs, uniforms=torch.rand((), dtype=torch.float64).expand(len(probs)))


class Case(NamedTuple):
    function: Callable[[Tensor], Tensor]
    takes: Literal["probs", "logits"]
    right: bool


CASES = {
    "mk.sample": Case(mk.sample, "logits", True),
    "mk.sample, Gumbel": Case(functools.partial(mk.sample, method="gumbel"), "logits", True),
    "mk.sample_probs": Case(mk.sample_probs, "probs", True),
    "mk.sample_probs, Gumbel": Case(functools.partial(mk.sample_probs, method="gumbel"), "probs", True),
    "float64 Gumbel, eager": Case(gumbel_float64, "probs", True),
    "float32 Gumbel": Case(gumbel, "probs", False),
    "float64 Gumbel, compiled by Inductor": Case(gumbel_float64_compiled, "probs", False),
    "bfloat16 softmax": Case(bfloat16_softmax, "logits", False),
    "float32 softmax, rounded to bfloat16": Case(bfloat16_probabilities, "logits", False),
    "float32 running sum": Case(float32_running_sum, "probs", False),
    "temperature 1.03": Case(functools.partial(mk.sample, temperature=1.03), "logits", False),
    "ids kept in 16 bits": Case(lambda probs: mk.sample_probs(probs) % 65536, "probs", False),
    "noise shared between rows": Case(shared_noise, "probs", False),
    "the same seed at every call": Case(functools.partial(mk.sample_probs, seed=0), "probs", False),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce.audits", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "runs" / "audits.json")
    out, results = parser.parse_args().out, []
    for name, case in CASES.items():
        report = mk.testing.audit(case.function, case.takes)
        failed = {finding.probe: finding.message for finding in report.findings if not finding.passed}
        results.append({"sampler": name, "right": case.right, "passed": report.passed, "failed_probes": failed})
        verdict = "passed" if report.passed else f"failed {', '.join(failed)}"
        print(f"{name}: {verdict} in {report.seconds:.1f} s", flush=True)
    _parts.write_json(out, {"version": 1, "torch": torch.__version__, "budget": 1, "seed": 0, "cases": results})
    return int(any(result["passed"] != result["right"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
