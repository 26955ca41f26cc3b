"""Logits to time on: a bank of distinct rows, tiled into enough copies that no call finds its input in the cache."""

import itertools
import math
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from mdm_kernels._bench import machine, memory
from mdm_kernels._bench.peers import Takes

DISTRIBUTIONS = ("flat", "zipf", "peaked")
_BANK_LOGITS = 2**21
_ALIGNMENT = 512  # That of a fresh CUDA tensor. Inductor copies an input that is not aligned.
_BYTES_PER_ROW = 128  # Its tokens, scores and seeds, and what the checks make of them. It counts when V is small.
_BYTES_PER_ID = 192  # Making and checking the few distinct rows. It counts when V is huge.


def synthetic(distribution: str, vocabulary: int, rows: int | None = None) -> Tensor:
    """Distinct float32 rows, [rows, V]. By default there are about two million logits."""
    shape = (rows or max(8, _BANK_LOGITS // vocabulary), vocabulary)
    generator = torch.Generator().manual_seed(0)
    if distribution == "flat":
        return 0.1 * torch.randn(shape, generator=generator)
    if distribution == "zipf":
        return -1.1 * torch.rand(shape, generator=generator).argsort(-1).log1p()
    if distribution == "peaked":
        logits = 2 * torch.randn(shape, generator=generator)
        top = torch.randint(vocabulary, (shape[0], 1), generator=generator)
        return logits.scatter_(1, top, logits.logsumexp(-1, keepdim=True) + math.log(99))
    raise ValueError(f"distribution must be one of {', '.join(DISTRIBUTIONS)}, got {distribution!r}")


def varied(rows: int, vocabulary: int) -> Tensor:
    """Zipf rows, each with its own exponent. Those of `synthetic` are equally sure, so they would rank as ties."""
    generator = torch.Generator().manual_seed(0)
    rotations = synthetic("zipf", vocabulary, 1)[0].repeat(2).unfold(0, vocabulary, 1)
    logits = rotations[torch.randint(vocabulary, (rows,), generator=generator)]
    return logits.mul_(1 + 3 * torch.rand(rows, 1, generator=generator))


def from_file(path: Path) -> Tensor:
    """The rows of a .npy file, or of a .safetensors file's only tensor or its tensor "logits"."""
    if path.suffix not in (".npy", ".safetensors"):
        raise ValueError(f"{path}: expected a .npy or a .safetensors file")
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    try:
        if path.suffix == ".npy":
            array = np.load(path, allow_pickle=False)
            tensors = {"logits": torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))}
        else:
            tensors = safetensors.torch.load_file(path)
    except Exception as error:  # Each reader has its own exceptions.
        raise ValueError(f"{path} is damaged, or is not a {path.suffix} file of numbers: {error}") from None
    if len(tensors) != 1 and "logits" not in tensors:
        raise ValueError(f"{path} holds {len(tensors)} tensors: name the one to use 'logits'")
    logits = tensors.get("logits", next(iter(tensors.values())))
    if not logits.is_floating_point() or not logits.dim() or not logits.numel():
        raise ValueError(f"{path}: expected floats of shape [..., V], got {logits.dtype} of {list(logits.shape)}")
    return logits.reshape(-1, logits.shape[-1])


def check_fit(rows: int, vocabulary: int, itemsize: int, device: torch.device) -> None:
    """Refuse a shape before anything is made. Overcommitted memory would end in a kill, not in an error."""
    working = rows * _BYTES_PER_ROW + vocabulary * _BYTES_PER_ID
    for place, needed in {torch.device("cpu"): working, device: working + rows * vocabulary * itemsize}.items():
        if needed > (free := memory.available(place)):
            shape = f"{rows:,} rows of {vocabulary:,} logits"
            raise MemoryError(f"{shape} need {needed / 2**30:,.1f} GiB on {place}, and {free / 2**30:,.1f} GiB is free")


class Bank:
    """Distinct rows on the CPU, in the dtype to be timed, and what a right sampler draws from them."""

    def __init__(self, name: str, logits: Tensor, dtype: torch.dtype, takes: Takes = "logits") -> None:
        self.name, self.takes = name, takes
        self.rows = (logits if takes == "logits" else logits.softmax(-1)).to(dtype).contiguous()
        invalid = (~self.rows.amax(-1).isfinite()).nonzero()
        if len(invalid):
            raise ValueError(f"row {int(invalid[0])} of {name} holds NaN or +inf, or only -inf, in {dtype}")

    def fault_in(self, tokens: Tensor) -> str | None:
        """What is wrong with tokens [calls, rows], drawn from `Rotation.first`. This finds gross faults only."""
        values = self.rows[: tokens.shape[1]].double()
        if tokens.min() < 0 or tokens.max() >= values.shape[1]:
            return "it drew a token outside the vocabulary"
        weights = values.softmax(-1) if self.takes == "logits" else values
        odds = weights / weights.amax(-1, keepdim=True)
        rows = torch.arange(tokens.shape[1]) % len(odds)
        drawn, means = odds[rows, tokens], odds.square().sum(-1) / odds.sum(-1)
        if not drawn.all():
            return "it drew a token of probability zero"
        # Hoeffding's inequality, with a false alarm rate of 1e-9.
        if (drawn - means[rows]).sum().abs() > math.sqrt(math.log(2e9) / 2 * tokens.numel()):
            return "its tokens do not follow the softmax"
        return None


class Rotation:
    """Inputs [rows, V] that together span `span` bytes, by default several times the last cache, handed out in turn."""

    def __init__(self, bank: Bank, rows: int, device: torch.device, span: int | None = None) -> None:
        self.bank, self.device, self._turns = bank, device, itertools.count()
        vocabulary, item = bank.rows.shape[1], bank.rows.element_size()
        stride = math.ceil(rows * vocabulary * item / _ALIGNMENT) * _ALIGNMENT
        copies = math.ceil((span or 4 * machine.cache_bytes(self.device)) / stride)
        flat = torch.empty(copies * stride // item, dtype=bank.rows.dtype, device=device)
        self.copies = flat.as_strided((copies, rows, vocabulary), (stride // item, vocabulary, 1))
        source = bank.rows.to(self.device)
        if rows <= len(source):
            _tile(self.copies, source[: len(source) // rows * rows].view(-1, rows, vocabulary))
        else:
            for copy in self.copies:
                _tile(copy, source)
        #: Its row r is the bank's row r modulo the bank's size.
        self.first = self.copies[0].detach()

    def take(self, count: int) -> list[Tensor]:
        """The next inputs. They are detached, so that a compiled baseline has no view's base to guard on."""
        return [self.copies[next(self._turns) % len(self.copies)].detach() for _ in range(count)]


def _tile(target: Tensor, source: Tensor) -> None:
    for part in target.split(len(source)):
        part.copy_(source[: len(part)])
