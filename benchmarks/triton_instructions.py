"""Count the instructions for each logit in the Triton scan's compiled loop. This is an estimate of cost, not a timing.

    python -m benchmarks.triton_instructions [--arch 90]

The count is of the shortest way round the loop: a tile with no end of a row and no excluded id. It needs no GPU.
"""

import argparse
import os
from typing import Any

import torch

from benchmarks.cuda_instructions import H100_INSTRUCTIONS_PER_BYTE
from mdm_kernels._core.kernels import Guidance, Scores
from mdm_kernels._core.params import SamplingParams

LOOPS = {
    "greedy": (SamplingParams(temperature=0.0), Scores.NONE),
    "inverse CDF": (SamplingParams(), Scores.NONE),
    "inverse CDF, scored": (SamplingParams(), Scores.PROCESSED),
    "Gumbel": (SamplingParams(gumbel=True), Scores.NONE),
    "Gumbel, scored": (SamplingParams(gumbel=True), Scores.PROCESSED),
}
FUSED = {"guidance": {"guidance": Guidance(1, 1.0)}}
ROWS = {
    "bfloat16, aligned": (torch.bfloat16, 128256),
    "bfloat16, unaligned": (torch.bfloat16, 50258),
    "float32, aligned": (torch.float32, 128256),
    "float32, unaligned": (torch.float32, 50258),
}


def cell(scan: Any) -> str:
    return f"{len(scan.hot_loop) / scan.tokens_per_thread:.1f} ({scan.resources['REG']})"


def line(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, choices=(80, 90, 100, 120), default=90)
    args = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import.
    import triton

    from tests.triton_backend.compiled import compile_draw

    print(f"Triton {triton.__version__}, sm_{args.arch}: instructions for each logit (and registers), not a timing\n")
    line("Loop", *ROWS)
    line(*["---"] * (len(ROWS) + 1))
    for name, (params, scores) in LOOPS.items():
        scans = [compile_draw(args.arch, *row, params, scores, only=["scan"])["scan"] for row in ROWS.values()]
        line(name, *map(cell, scans))
    for name, terms in FUSED.items():
        scans = [
            compile_draw(args.arch, *row, None, Scores.PROCESSED, terms=terms, only=["scan"])["scan"]
            for row in ROWS.values()
        ]
        line(f"inverse CDF, scored, with {name}", *map(cell, scans))
    line(
        "an H100's time to read a logit", *(f"{H100_INSTRUCTIONS_PER_BYTE * d.itemsize:.1f}" for d, _ in ROWS.values())
    )


if __name__ == "__main__":
    main()
