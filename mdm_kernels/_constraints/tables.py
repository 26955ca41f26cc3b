"""Transition tables [states, columns], with -1 for no edge: making them, and making them small."""

import itertools
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdm_kernels import _extras
from mdm_kernels._constraints import regex_worker

MOST_STATES = 20_000
_MOST_CELLS = 2**25
_MINIMISING_WORK = 2**28  # In cells. Long chains of states take many rounds, and gain little.
_ASCII_CLASSES = {"d": "digit", "w": "word", "s": "space", "D": "^digit", "W": "^word", "S": "^space"}


class TooLarge(ValueError):
    def __init__(self, limit: str) -> None:
        super().__init__(f"this constraint's automaton needs more than {limit}: use fewer choices or smaller counts")


class Table(NamedTuple):
    targets: NDArray[np.int32]
    accepting: NDArray[np.bool_]
    columns: NDArray[Any]  # Of each byte or token. -1 has no edge anywhere.


def _with_sink(targets: NDArray[np.int32]) -> NDArray[np.int32]:
    """State -1 becomes a last row, which leads to itself."""
    return np.pad(targets, ((0, 1), (0, 0)), constant_values=-1)


def _equivalence(targets: NDArray[np.int32], accepting: NDArray[np.bool_]) -> NDArray[Any]:
    """Moore's refinement: a label for each state, and for the sink. Rows are compared by a 64-bit hash."""
    salts = np.random.default_rng(0).integers(2**64, size=targets.shape[1] + 1, dtype=np.uint64)
    labels = np.append(accepting, False).astype(np.uint64)
    for _ in range(_MINIMISING_WORK // targets.size):
        refined = np.unique(labels[targets] @ salts[1:] + labels * salts[0], return_inverse=True)[1]
        if refined.max() == labels.max():
            return refined
        labels = refined.astype(np.uint64)
    return np.arange(len(targets))


def _merged_columns(targets: NDArray[np.int32], accepting: NDArray[np.bool_], columns: NDArray[Any]) -> Table:
    numbers: dict[bytes, int] = {}
    merged = [numbers.setdefault(column.tobytes(), len(numbers)) for column in targets.T]
    return Table(targets[:, np.unique(merged, return_index=True)[1]], accepting, np.append(merged, -1)[columns])


def minimal(table: Table) -> Table:
    """Without equivalent, dead or unreachable states, and without equal columns."""
    table = _merged_columns(*table)
    labels = _equivalence(_with_sink(table.targets), table.accepting)
    numbers = {labels[-1]: -1}
    kept: list[int] = []
    queue = [0]
    for state in queue:
        if labels[state] not in numbers:
            numbers[labels[state]] = len(kept)
            kept.append(state)
            queue += set(table.targets[state].tolist())
    if not table.accepting[kept].any():
        raise ValueError("this constraint accepts nothing that the tokens can spell")
    if len(kept) > MOST_STATES:
        raise TooLarge(f"{MOST_STATES:,} states")
    renumbered = np.array([numbers.get(label, -1) for label in labels], dtype=np.int32)
    return _merged_columns(renumbered[table.targets[kept]], table.accepting[kept], table.columns)


def group_depths(pattern: str) -> list[int]:
    """How many groups are open after each bracket, from 0 before the first."""
    brackets = re.findall(r"\\.|\[\^?\]?(?:\\.|\[:\^?\w+:\]|[^]\\])*\]|([()])", pattern, re.DOTALL)
    return list(itertools.accumulate(((one == "(") - (one == ")") for one in brackets), initial=0))


def check_groups(pattern: str) -> None:
    """A pattern is put in a group, from which "a)|(b" would break out."""
    if min(group_depths(pattern)) < 0:
        raise ValueError(f"cannot compile the regex {pattern[:200]!r}: it closes a group that it never opened")


def of_regex(pattern: str) -> Table:
    """The automaton over the UTF-8 bytes of the texts that match as a whole."""
    _extras.require("outlines_core", "constraints")
    narrowed = re.sub(
        r"\\(.)", lambda found: f"[[:{_ASCII_CLASSES[found[1]]}:]]" if found[1] in _ASCII_CLASSES else found[0], pattern
    )
    check_groups(pattern)
    # Without the \z, "a|ab" would never get to "ab". The library refuses a pattern that can begin with an anchor, so a
    # line end goes first, after which ^ still matches.
    whole = json.dumps(rf"\n(?m:{narrowed})\z")
    seconds = regex_worker.MOST_SECONDS
    too_large = TooLarge(f"{seconds} seconds or {regex_worker.MOST_BYTES >> 30} GiB to build")
    try:
        command = [sys.executable, regex_worker.__file__]
        done = subprocess.run(command, input=whole, capture_output=True, text=True, timeout=12 * seconds)
    except subprocess.TimeoutExpired:
        raise too_large from None
    if done.returncode == 1 and "MemoryError" not in done.stderr and "Panic" not in done.stderr:
        raise RuntimeError(f"outlines-core did not run: {done.stderr.strip()}")
    if done.returncode:
        raise too_large
    found = json.loads(done.stdout)
    if "error" in found:
        raise ValueError(
            f"cannot compile the regex {pattern[:200]!r}: it is malformed, matches nothing, or has a look-around, a "
            f"backreference or a word boundary ({found['error'][:80]})"
        )
    targets = np.full((len(found["edges"]), 257), -1, dtype=np.int32)
    for row, (symbols, following) in zip(targets, found["edges"], strict=True):
        row[symbols] = following
    return minimal(Table(targets[:, :256], targets[:, 256] >= 0, np.arange(256)))


def over_tokens(table: Table, spellings: Sequence[bytes]) -> Table:
    """Tokens that move every state alike share a column, and so do their prefixes. Nothing has states x V entries."""
    identity = np.arange(len(table.targets), dtype=np.int32).tobytes()
    moves = [identity]
    numbers = {identity: 0}
    following: dict[tuple[int, int], int] = {}
    targets = _with_sink(table.targets)
    byte_columns = bytes(table.columns.tolist())
    ends = []
    for spelling in spellings:
        at = 0
        for column in spelling.translate(byte_columns):
            if (at, column) not in following:
                move = targets[np.frombuffer(moves[at], np.int32), column].tobytes()
                following[at, column] = numbers.setdefault(move, len(moves))
                moves += [move] if len(numbers) > len(moves) else []
            at = following[at, column]
        if len(moves) * len(targets) > _MOST_CELLS:
            raise TooLarge(f"{_MOST_CELLS:,} pairs of a state and a class of tokens")
        ends.append(at)
    used, columns = np.unique(ends, return_inverse=True)
    columns[[not spelling for spelling in spellings]] = -1
    by_token = np.stack([np.frombuffer(moves[at], np.int32) for at in used], 1)
    by_token[:, np.setdiff1d(np.arange(len(used)), columns)] = -1
    return Table(by_token, table.accepting, columns)
