"""Logits to time on: a bank of distinct rows, tiled into enough copies that no call finds its input in the cache."""

import functools
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._bench import machine, memory
from mdm_kernels._extras import require

DISTRIBUTIONS = ("flat", "zipf", "peaked")
_BANK_LOGITS = 2**21
_ALIGNMENT = 512  # That of a fresh CUDA tensor. Inductor copies an input that is not aligned.
_LARGEST_GAP = 16.0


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
    load = require("safetensors.torch", "models").load_file if path.suffix == ".safetensors" else _load_npy
    try:
        tensors = load(path)
    except Exception as error:  # Each reader has its own exceptions.
        raise ValueError(f"{path} is damaged, or is not a {path.suffix} file of numbers: {error}") from None
    if len(tensors) != 1 and "logits" not in tensors:
        raise ValueError(f"{path} holds {len(tensors)} tensors: name the one to use 'logits'")
    logits: Tensor = tensors["logits"] if "logits" in tensors else next(iter(tensors.values()))
    if not logits.is_floating_point() or not logits.dim() or not logits.numel():
        raise ValueError(f"{path}: expected floats of shape [..., V], got {logits.dtype} of {list(logits.shape)}")
    return logits.reshape(-1, logits.shape[-1])


def _load_npy(path: Path) -> dict[str, Tensor]:
    array = np.load(path, allow_pickle=False)
    return {"logits": torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))}


def from_model(name: str | None, device: torch.device, revision: str | None = None) -> Tensor:
    """What a sampler meets: the rows at every mask while the model writes two sequences of 32 tokens in 8 steps."""
    from mdm_kernels import FirstHitting, generate, models

    model = models.load(name, revision=revision, device=device)
    seen = []

    def recording(x: Tensor, t: Tensor) -> Tensor:
        logits: Tensor = model.denoiser(x, t)
        seen.append(logits[x == model.mask_id].cpu())
        return logits

    x = model.prompt(length=min(32, model.max_length)).repeat(2, 1)
    generate(recording, x, mask_id=model.mask_id, sampler=FirstHitting(8), exclude=model.exclude, seed=0)
    rows = torch.cat(seen)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


class Bank:
    """Distinct rows on the CPU, in the dtype to be timed, and what a right sampler draws from them."""

    def __init__(self, name: str, logits: Tensor, dtype: torch.dtype) -> None:
        self.name, self.logits = name, logits.to(dtype).contiguous()
        self._tops = self.logits.amax(-1).double()
        for row in (~self._tops.isfinite()).nonzero()[:1, 0].tolist():
            raise ValueError(f"row {row} of {name} holds NaN or +inf, or only -inf, in {dtype}")

    @functools.cached_property
    def _gap_moments(self) -> tuple[Tensor, Tensor]:
        means, squares = [], []
        for rows in self.logits.split(max(1, 2**18 // self.logits.shape[1])):
            rows = rows.double()
            probs, gaps = rows.softmax(-1), (rows.amax(-1, keepdim=True) - rows).clamp(max=_LARGEST_GAP)
            means.append((probs * gaps).sum(-1))
            squares.append((probs * gaps.square()).sum(-1))
        mean = torch.cat(means)
        return mean, (torch.cat(squares) - mean.square()).clamp(min=0)

    def fault_in(self, tokens: Tensor) -> str | None:
        """What is wrong with tokens [calls, rows], drawn from `Rotation.first`. This finds gross faults only."""
        rows = (torch.arange(tokens.shape[1]) % len(self.logits)).expand_as(tokens)
        if not ((tokens >= 0) & (tokens < self.logits.shape[1])).all():
            return "it drew a token outside the vocabulary"
        gaps = self._tops[rows] - self.logits[rows, tokens].double()
        if gaps.isinf().any():
            return "it drew a token of probability zero"
        # Bernstein's inequality for how far below the top logit the draws lie, with a false alarm rate of 1e-9.
        mean, variance = self._gap_moments
        level = math.log(2e9)
        limit = math.sqrt(2 * level * float(variance[rows].sum())) + 2 * level * _LARGEST_GAP / 3
        if abs(float((gaps.clamp(max=_LARGEST_GAP) - mean[rows]).sum())) > limit:
            return "its tokens do not follow the softmax"
        return None


class Arena:
    """Memory that one `Rotation` after another uses: mapping fresh gigabytes takes longer than timing on them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def take(self, size: int) -> Tensor:
        if size > len(self._bytes):
            self._bytes = self._bytes.new_empty(0)
            if size > (free := memory.available(self.device)):
                raise MemoryError(f"the logits need {size / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB is free")
            self._bytes = self._bytes.new_empty(size)
        return self._bytes[:size]


class Rotation:
    """Inputs [rows, V] that together span `span` bytes, by default several times the last cache, handed out in turn."""

    def __init__(self, bank: Bank, rows: int, arena: Arena, span: int | None = None) -> None:
        self.bank, self.device, self._next = bank, arena.device, 0
        vocabulary, item = bank.logits.shape[1], bank.logits.element_size()
        stride = math.ceil(rows * vocabulary * item / _ALIGNMENT) * _ALIGNMENT
        copies = math.ceil((span or 4 * machine.cache_bytes(self.device)) / stride)
        flat = arena.take(copies * stride).view(bank.logits.dtype)
        self.copies = flat.as_strided((copies, rows, vocabulary), (stride // item, vocabulary, 1))
        source = bank.logits.to(self.device)
        if rows <= len(source):
            _tile(self.copies, source[: len(source) // rows * rows].view(-1, rows, vocabulary))
        else:
            for copy in self.copies:
                _tile(copy, source)
        #: Its row r is the bank's row r modulo the bank's size.
        self.first = self.copies[0].detach()

    def take(self, count: int, rows: int | None = None) -> list[Tensor]:
        """The next inputs. With `rows`, each is the next window of that many rows, so windows stay cold too."""
        height = self.copies.shape[1]
        rows = rows or height
        inputs = []
        for _ in range(count):
            copy, start = divmod(self._next, height)
            if start + rows > height:
                copy, start = copy + 1, 0
            copy %= len(self.copies)
            # Detached, so that a compiled peer sees a plain tensor and not a view with a base to guard on.
            inputs.append(self.copies[copy, start : start + rows].detach())
            self._next = copy * height + start + rows
        return inputs


def _tile(target: Tensor, source: Tensor) -> None:
    for part in target.split(len(source)):
        part.copy_(source[: len(part)])
