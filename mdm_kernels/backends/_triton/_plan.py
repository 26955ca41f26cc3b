"""Launch geometry. A `Plan` is all that a kernel is compiled for: every other argument is read at run time."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import triton.language as tl

#: Rows up to this length are one block, drawn by a single launch.
SHORT_ROW = 256
#: Rows beyond this length get larger blocks. One block of each row is redone in float64.
LONG_ROW = 8192


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Each is made once, and found by its identity, which is faster to hash."""

    # How rows are read.
    stored: Any = tl.float32  # This and the next two are the types in memory, or None for no tensor.
    bias: Any = None
    allowed: Any = None
    weights: bool = False
    strided: bool = False  # The logits or the bias are.
    guided: bool = False
    penalised: bool = False
    divided: bool = False  # By a repetition penalty, which costs more than all the other terms.
    # What is drawn.
    method: str = ""  # "inverse_cdf", "gumbel" or "greedy".
    scored: bool = False
    filtered: bool = False  # Cutoffs have been found.
    raw: bool = False  # The scores are not those of the drawn distribution.
    redone: bool = False  # The blocks' sums are float64's.
    loads: str = ""  # The scan's: "aligned" or "shifted" vectors, or "single" tokens.
    # The geometry.
    short: bool = False
    block: int = 256  # Tokens in a block.
    rows: int = 1  # Rows in a program.
    abreast: int = 1  # Blocks of one row that a program takes at once. In a selection, entries that it sorts at once.
    warps: int = 4
    registers: int | None = None  # Left to itself, ptxas spills in the larger kernels to fit one more program.

    @property
    def wide(self) -> bool:
        """Whether a row's values are float64."""
        return self.guided or self.bias is not None or self.penalised or self.stored == tl.float64

    @property
    def spare_bits(self) -> int:
        """The low bits of a float32 that are always zero."""
        return {tl.float16: 13, tl.uint16: 16}.get(self.stored, 0)

    @property
    def nothing(self) -> float:
        """The value of a token that cannot be drawn."""
        return 0.0 if self.weights else -math.inf

    @property
    def tile(self) -> int:
        return self.abreast * self.block

    def __repr__(self) -> str:
        # Triton puts this into symbol names and cache keys.
        return "_".join(map(str, vars(self).values()))


class Machine(NamedTuple):
    processors: int
    #: Fewer, larger programs, for the interpreter, whose cost is per operation. Blocks, and so all sums, are the same.
    coarse: bool = False


class Plans(NamedTuple):
    """Of a draw, in the order of their launches, and then of the other kernels that read its rows."""

    survey: Plan
    cutoffs: Plan
    scan: Plan
    finish: Plan
    redo: Plan
    gradient: Plan
    classes: Plan


_made_once = functools.cache(Plan)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _padded(length: int) -> int:
    """Powers of four, so that few lengths need a kernel of their own."""
    return 16 if length <= 16 else 64 if length <= 64 else 256 if length <= 256 else 1024


def _with(plan: Plan, **changes: Any) -> Plan:
    return _made_once(**vars(plan) | changes)


@functools.lru_cache(maxsize=1024)
def draw_plans(
    vocabulary: int, coarse: bool, method: str, scored: bool, filtered: bool, raw: bool, loads: str, **fields: Any
) -> Plans:
    """`fields` are those of a `Plan` that say how rows are read."""
    short, long = vocabulary <= SHORT_ROW, vocabulary > LONG_ROW
    reading = Plan(**fields)
    width = _padded(vocabulary)
    block = width if short else 256 if not long else 1024 if reading.spare_bits and not reading.wide else 512
    rows = (16 if short else 2 if long else 8) if coarse else 1
    reading = _with(reading, short=short, block=block, rows=rows, registers=255)
    draw = _with(reading, method=method, scored=scored, filtered=filtered, raw=raw)
    survey = _with(reading, method="inverse_cdf", loads=loads, abreast=4, registers=None)
    if short:
        cutoffs = _with(reading, rows=max(rows, 256 // block))
    else:
        cutoffs = _with(reading, rows=1, warps=8) if reading.wide else _with(reading, rows=1, warps=16, registers=128)
    heavy = scored or draw.wide
    racing = method == "gumbel"
    return Plans(
        survey,
        cutoffs,
        # With fewer registers, the race would work its keys out again for each tile.
        scan=_with(draw, loads=loads, abreast=4, registers=128 if racing and not heavy else None),
        finish=_with(draw, rows=max(rows, 512 // block), registers=255 if racing or heavy else 128),
        redo=_with(draw, redone=True, abreast=(8192 if coarse else 1024) // block),
        gradient=_with(reading, block=width, rows=(8192 if coarse else 1024) // width, registers=128),
        classes=_with(reading, method="inverse_cdf", block=1024, rows=1),
    )


def scan_span(plan: Plan, rows: int, vocabulary: int, machine: Machine) -> int:
    """Tokens of a row for one program of the scan."""
    tiles = ceil_div(vocabulary, plan.tile)
    # Enough programs to fill the device twice over. At most 16 tiles each, for calls in which few rows are read.
    parts = 1 if machine.coarse else ceil_div(16 * machine.processors, rows)
    return plan.tile * ceil_div(tiles, max(parts, ceil_div(tiles, 16)))


@functools.lru_cache(maxsize=256)
def rank_plan(reading: Plan, width: int, coarse: bool) -> Plan:
    """A GPU has one for every width."""
    block = _padded(width) if coarse else 256
    rows, abreast = (min(16, 1024 // block), block) if coarse else (1, 32)
    return _with(reading, block=block, rows=rows, abreast=abreast, registers=255)


@functools.lru_cache(maxsize=256)
def choose_plan(length: int, coarse: bool) -> Plan:
    block = _padded(length)
    return _made_once(block=block, rows=max(256 // block, 4 if coarse else 1))
