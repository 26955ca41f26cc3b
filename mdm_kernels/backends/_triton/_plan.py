"""Launch geometry. A `Plan` is all that a kernel is compiled for: every other argument is read at run time."""

import dataclasses
import functools
from typing import NamedTuple

import torch

#: Rows up to this length are one block, drawn by a single launch.
SHORT_ROW = 256
#: Rows beyond this length get blocks of 2 KiB. Shorter ones get 512 bytes, as one block of each is redone in float64.
LONG_ROW = 8192
#: The most scratch memory for one batch of rows, in 8-byte words (64 MiB).
SCRATCH_WORDS = 2**23

_FORMATS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


@dataclasses.dataclass(frozen=True)
class Plan:
    format: str = ""
    weights: bool = False
    method: str = ""  # "inverse_cdf", "gumbel" or "greedy".
    scored: bool = False
    block: int = 0  # Tokens in a block.
    rows: int = 1  # Rows in a program.
    abreast: int = 1  # Blocks of one row that a program takes at once. In a selection, entries that it sorts at once.
    warps: int = 4
    registers: int | None = None  # Left to itself, ptxas spills in the larger kernels to fit one more program.
    # The scan alone. A block is [depth, lanes, 8] tokens, and a warp loads [lanes, 8] with one instruction.
    depth: int = 1
    lanes: int = 0
    aligned: bool = False  # Rows start at multiples of 8 tokens in memory, or are strided.
    strided: bool = False
    filtered: bool = False
    raw: bool = False
    tempered: bool = False
    allowed: str = ""  # "flags" or "bits". The other stages find out at run time.
    # The search for cutoffs alone.
    pivots: int = 0

    def __repr__(self) -> str:
        # Triton puts this into symbol names and cache keys.
        return "_".join(str(value) for value in dataclasses.astuple(self))


class Machine(NamedTuple):
    processors: int
    #: Fewer, larger programs, for the interpreter, whose cost is per operation. Blocks, and so all sums, are the same.
    coarse: bool = False


class Task(NamedTuple):
    """What decides the plans of a draw."""

    dtype: torch.dtype
    vocabulary: int
    weights: bool
    method: str
    scored: bool
    raw: bool
    filtered: bool
    tempered: bool
    aligned: bool
    strided: bool
    allowed: str


class Plans(NamedTuple):
    cutoffs: Plan
    scan: Plan | None  # None for short rows.
    finish: Plan
    redo: Plan | None  # None if no float32 sum is involved.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _padded(length: int) -> int:
    """Powers of four, so that few lengths need a kernel of their own."""
    return next(size for size in (16, 64, 256, 1024) if length <= size or size == 1024)


@functools.lru_cache(maxsize=1024)
def draw_plans(task: Task, coarse: bool) -> Plans:
    common = Plan(_FORMATS[task.dtype], task.weights)
    search = functools.partial(dataclasses.replace, common, pivots=32 if coarse else 8)
    draw = functools.partial(dataclasses.replace, common, method=task.method, scored=task.scored)
    if task.vocabulary <= SHORT_ROW:
        block = _padded(task.vocabulary)
        rows = max(512 // block, 16 if coarse else 1)
        cutoffs = search(block=block, rows=rows if coarse else 256 // block, registers=255)
        return Plans(cutoffs, None, draw(block=block, rows=rows, registers=128), None)

    long = task.vocabulary > LONG_ROW
    lanes = 64 // task.dtype.itemsize
    depth = 4 if long else 1
    block = depth * lanes * 8
    rows = 8 if coarse and not long else 2 if coarse else 1
    scan = draw(
        block=block,
        rows=rows,
        abreast=1024 // (lanes * 8) if coarse else 4,
        depth=depth,
        lanes=lanes,
        aligned=task.aligned or task.strided,
        strided=task.strided,
        filtered=task.filtered,
        raw=task.raw,
        allowed=task.allowed,
        tempered=task.tempered and task.weights and task.method == "gumbel",
    )
    redo = draw(block=block, rows=rows, abreast=(8192 if coarse else 1024) // block, registers=255)
    finish_registers = 255 if task.scored or task.method == "gumbel" else 128
    return Plans(
        search(block=512, rows=rows, abreast=8 if coarse else 4, warps=16),
        scan,
        draw(block=block, rows=max(rows, 1 if long else 512 // block), registers=finish_registers),
        redo if task.scored or task.method == "inverse_cdf" else None,
    )


def batch_size(entries: int, row_words: int, width: int) -> int:
    """Entries for one round of launches, given the scratch that each needs: whole sequences of `width`."""
    return min(entries, max(1, SCRATCH_WORDS // max(1, row_words * width)) * width)


def scan_span(plan: Plan, rows: int, vocabulary: int, machine: Machine) -> int:
    """Tokens of a row for one program of the scan."""
    tile = plan.abreast * plan.block
    tiles = ceil_div(vocabulary, tile)
    if machine.coarse:
        return tile * ceil_div(tiles, 2 if tiles > 4 else 1)
    # Enough programs to fill the device twice over. At most 16 tiles each, for calls in which few rows are read.
    parts = max(ceil_div(16 * machine.processors, rows), ceil_div(tiles, 16))
    return tile * ceil_div(tiles, parts)


def redo_programs(plan: Plan, rows: int, vocabulary: int, machine: Machine) -> int:
    pieces = ceil_div(rows, plan.rows) * ceil_div(vocabulary, plan.abreast * plan.block)
    return min(pieces, 2 if machine.coarse else 3 * machine.processors)


@functools.lru_cache(maxsize=64)
def rank_plan(width: int, counted: torch.dtype | None, coarse: bool) -> Plan:
    """A GPU has one for every width. It needs the format of the logits only to read a `counted` id."""
    format = "" if counted is None else _FORMATS[counted]
    if not coarse:
        return Plan(format, block=256, abreast=32, registers=255)
    block = _padded(width)
    return Plan(format, block=block, abreast=block, rows=min(16, 1024 // block))


@functools.lru_cache(maxsize=64)
def weigh_plan(dtype: torch.dtype, vocabulary: int, coarse: bool) -> Plan:
    block = _padded(vocabulary)
    return Plan(_FORMATS[dtype], block=block, rows=(8192 if coarse else 1024) // block, registers=128)


@functools.lru_cache(maxsize=64)
def choose_plan(length: int, coarse: bool) -> Plan:
    block = _padded(length)
    return Plan(block=block, rows=max(256 // block, 4 if coarse else 1))


def choose_span(plan: Plan, batch: int, length: int, machine: Machine) -> int:
    """Positions of a sequence for one program. Each program counts the whole sequence, so they are kept few."""
    parts = min(ceil_div(machine.processors, batch), 2 if machine.coarse else 32)
    return plan.block * ceil_div(ceil_div(length, plan.block), parts)
