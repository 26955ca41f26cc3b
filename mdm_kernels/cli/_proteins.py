"""Protein models' residues, and FASTA."""

import re
from collections.abc import Iterable

from mdm_kernels.models import TextModel

_STANDARD = "ACDEFGHIKLMNPQRSTVWY"
_FASTA_WIDTH = 60


def is_protein_model(model: TextModel) -> bool:
    tokenizer = getattr(model.denoiser, "tokenizer", None)
    if tokenizer is None or not type(tokenizer).__name__.startswith("Esm"):
        return False
    return set(_STANDARD) <= tokenizer.get_vocab().keys()  # Some DNA models use the same class.


def standard_ids(model: TextModel) -> list[int]:
    if not is_protein_model(model):
        raise ValueError(
            f"--standard-residues needs a protein model such as ESM-2, and {model.name} is none: use --allow"
        )
    return model.encode(_STANDARD)


class ResidueWatch:
    """Counts the samples in which a protein model drew something other than a standard residue."""

    def __init__(self, model: TextModel, allowed_by_name: bool) -> None:
        self._model = model
        self._standard = set(standard_ids(model)) if is_protein_model(model) and not allowed_by_name else None
        self._found: set[int] = set()
        self._affected = 0

    def see(self, generated: Iterable[int]) -> None:
        if self._standard is not None and (others := set(generated) - self._standard):
            self._found |= others
            self._affected += 1

    def warning(self, samples: int) -> str | None:
        if not self._affected:
            return None
        letters = " ".join(sorted(self._model.decode([token]) for token in self._found))
        return (
            f"non-standard residues ({letters}) were drawn in {self._affected:,} of {samples:,} samples: "
            "pass --standard-residues to draw only the 20 standard ones"
        )


def fasta_record(index: int, seed: int, text: str) -> str:
    sequence = text.replace("\n", "")
    if stray := re.search(r"[^A-Za-z*.-]", sequence):
        raise ValueError(
            f"--format fasta is for sequences of residues or bases, and sample {index} holds {stray[0]!r}: "
            "limit the tokens with --allow, or choose another format"
        )
    lines = (sequence[start : start + _FASTA_WIDTH] for start in range(0, len(sequence), _FASTA_WIDTH))
    return "\n".join([f">sample_{index} seed={seed}", *lines])
