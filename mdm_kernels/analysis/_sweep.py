"""The results file of a sweep: scored samples at each point, saved after every batch so that a run can resume."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from mdm_kernels import Generation
from mdm_kernels.analysis import _estimates
from mdm_kernels.analysis._store import FROM_VERSION_1, Record, Store, are_numbers
from mdm_kernels.analysis._text_quality import Scorer, sentence_entropy

_NUMBERS = ("loss", "scored_tokens", "entropy", "model_calls")


def model_calls(result: Generation) -> list[int]:
    """Each sample's own."""
    return (result.order.amax(1) + 1).tolist()


def score(
    scorer: Scorer, texts: Sequence[str], result: Generation, prompts: Sequence[str] | None = None
) -> list[Record]:
    """A record of each sample."""
    entropies = sentence_entropy(result.tokens.masked_fill(result.order < 0, -1)).tolist()
    columns = zip(texts, *scorer.losses(texts, prompts), entropies, model_calls(result), strict=True)
    return [dict(zip(("text", *_NUMBERS), row, strict=True)) for row in columns]


def interval(estimate: _estimates.Estimate) -> dict[str, float | None]:
    """For JSON, which has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in estimate._asdict().items()}


def shown(estimate: Record, decimals: int, scale: float = 1.0) -> str:
    """An `interval` as text."""
    value, low, high = ("?" if end is None else f"{end * scale:.{decimals}f}" for end in estimate.values())
    return f"{value} ({low} to {high})"


def summary(samples: Sequence[Record]) -> Record:
    def column(name: str) -> list[float]:
        return [sample[name] for sample in samples]

    if "kl" in samples[0]:
        quality = {"kl": _estimates.mean(column("kl"))}
    else:
        perplexity = _estimates.perplexity(column("loss"), column("scored_tokens"))
        quality = {"perplexity": perplexity, "entropy": _estimates.mean(column("entropy"))}
    intervals = {name: interval(estimate) for name, estimate in quality.items()}
    return {"count": len(samples), **intervals, "model_calls": sum(column("model_calls")) / len(samples)}


class Sweep(Store):
    """`settings` are what all samples in the file share, and a point's `key` is what sets its samples apart."""

    def __init__(self, path: Path, settings: Record, *, overwrite: bool = False) -> None:
        super().__init__(path, "mdm-kernels sweep", "points", _is_batch, overwrite=overwrite)
        self.require(settings)
        self._points: list[tuple[Record, list[Record]]] = []
        moved = {}
        if self.is_from_version_1:  # Its points had to share their sampler, which was among the settings.
            for name in sorted(self.settings.keys() - {*settings, FROM_VERSION_1}):
                moved[name] = self.settings.pop(name)
        for batch in self.entries:
            self._extend(batch["key"] | moved, batch["samples"])

    @property
    def points(self) -> list[Record]:
        return [{"key": key, **summary(samples), "samples": samples} for key, samples in self._points]

    def samples(self, key: Record) -> list[Record]:
        return next((samples for known, samples in self._points if known == key), [])

    def missing(self, key: Record, count: int, batch_size: int) -> Iterator[range]:
        """The numbers of the samples that a point still lacks, a batch at a time."""
        for first in range(len(self.samples(key)), count, batch_size):
            yield range(first, min(first + batch_size, count))

    def journaling(self) -> contextlib.AbstractContextManager[None]:
        """Within this, samples are on disk when `add` returns."""
        return self.recording(lambda: {"points": self.points})

    def add(self, key: Record, samples: list[Record]) -> None:
        if not self.samples(key):
            summary(samples)  # Refuses a point with nothing to score, which could never be saved.
        self._extend(key, samples)
        self.append({"key": key, "samples": samples})

    def _extend(self, key: Record, samples: list[Record]) -> None:
        if known := self.samples(key):
            known.extend(samples)
        else:
            self._points.append((key, samples.copy()))


def _is_batch(batch: Record) -> bool:
    samples = batch["samples"]
    names = ("kl", "model_calls") if "kl" in samples[0] else _NUMBERS
    is_signed_right = all(sample[name] >= 0 for sample in samples for name in names if name != "kl")
    return isinstance(batch["key"], dict) and is_signed_right and all(are_numbers(one, names) for one in samples)
