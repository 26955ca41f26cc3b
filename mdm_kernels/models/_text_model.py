"""A denoiser of either kind, together with its tokenizer."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._generate import Generation, generate
from mdm_kernels.models import _checkpoint, _codecs, _memory
from mdm_kernels.models._config import MODEL_TYPE
from mdm_kernels.models._masked_lm import MaskedLM
from mdm_kernels.models._mdm import MDM, default_length
from mdm_kernels.schedules import Linear, Schedule

EMBEDDED = Path(__file__).with_name("embedded")
_DEFAULT_LENGTH = 64
_GAP = re.compile(r"\[MASK(?:\*(\d{1,10}))?\]|<mask>")


class TextModel:
    """What `load` returns: all that it takes to go from text to text with a denoiser."""

    def __init__(self, name: str, denoiser: MDM | MaskedLM, codec: _codecs.Codec) -> None:
        self.name, self.denoiser, self._codec = name, denoiser, codec
        self.mask_id: int = denoiser.mask_id
        self.exclude: tuple[int, ...] = () if isinstance(denoiser, MDM) else denoiser.exclude
        self.schedule: Schedule = denoiser.schedule if isinstance(denoiser, MDM) else Linear()
        self.max_length: int = denoiser.config.model_length if isinstance(denoiser, MDM) else denoiser.max_length
        self.vocab_size: int = (denoiser.config if isinstance(denoiser, MDM) else denoiser.model.config).vocab_size

    @property
    def device(self) -> torch.device:
        return next(self.denoiser.parameters()).device

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:  # What Python makes of an argument in another encoding than the locale's.
            raise ValueError(f"the text is not valid Unicode at character {error.start + 1}") from None
        return self._codec.encode(text)

    def decode(self, ids: Iterable[int] | Tensor, *, mask: str = "[MASK]") -> str:
        """The text of one sequence. Padding is dropped, and each mask is shown as `mask`."""
        real = [token for token in (ids.tolist() if isinstance(ids, Tensor) else ids) if token >= 0]
        runs = itertools.groupby(real, key=lambda token: token == self.mask_id)
        return self._codec.separator.join(
            mask * len(list(run)) if masked else self._codec.decode(list(run)) for masked, run in runs
        )

    def prompt(self, text: str = "", length: int | None = None) -> Tensor:
        """Ids [L]: the text, then `length` masks. By default, as many as an MDM has room for, or up to 64."""
        if length is not None and length < 1:
            raise ValueError(f"length must be at least 1, got {length}")
        # A word's token carries the space before it, so a space before a mask would split the next word.
        ids = self.encode(text.rstrip(" "))
        if length is None:
            room = max(self.max_length - len(ids), 1)
            length = default_length(room) if isinstance(self.denoiser, MDM) else min(room, _DEFAULT_LENGTH)
        self._check_fit(len(ids), length, "shorten the prompt, or ask for fewer new tokens")
        return torch.tensor(ids + [self.mask_id] * length, device=self.device)

    def infill(self, template: str) -> Tensor:
        """Ids [L] of a text with gaps: `[MASK]` or `<mask>` is one token, and `[MASK*5]` is five."""
        parts = _GAP.split(template)
        counts = [int(count or 1) for count in parts[1::2]]
        if not counts or not all(counts) or any("[MASK*" in text for text in parts[::2]):
            raise ValueError("write each gap in the template as [MASK] for one token, or as [MASK*5] for five")
        texts = [self.encode(text.rstrip(" ")) for text in parts[:-1:2]] + [self.encode(parts[-1])]
        self._check_fit(sum(map(len, texts)), sum(counts), "shorten the template")
        pairs = zip(texts, [*counts, 0], strict=True)
        return torch.tensor(
            [token for ids, count in pairs for token in ids + [self.mask_id] * count], device=self.device
        )

    def generate(self, x: Tensor | list[Tensor], **options: Any) -> Generation:
        """`mk.generate` with this model's mask, schedule and excluded ids, to which `exclude` adds.

        One sequence [L], as `prompt` and `infill` make it, is a batch of one.
        """
        if isinstance(x, Tensor) and x.dim() == 1:
            x = x[None]
        options["exclude"] = sorted({*self.exclude, *checks.token_ids("exclude", options.get("exclude"))})
        return generate(self.denoiser, x, mask_id=self.mask_id, **{"schedule": self.schedule, **options})

    def _check_fit(self, given: int, masks: int, advice: str) -> None:
        if given + masks > self.max_length:
            raise ValueError(
                f"{given} given and {masks} new tokens are more than the {self.max_length} "
                f"that {self.name} takes: {advice}"
            )
        _memory.check_generation(self.denoiser, 1, given + masks, advice)


def load(
    name: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
) -> TextModel:
    """The embedded model; or a folder or hub name that holds an MDLM-format checkpoint or a masked language model.

    `revision` is a branch, a tag or a commit on the hub.
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating torch.dtype, got {dtype!r}")
    if name is None and revision is not None:
        raise ValueError(f"the embedded model has no revision {revision!r}: name a model on the hub")
    source = EMBEDDED if name is None else name
    denoiser: MDM | MaskedLM
    if _checkpoint.read_config(_checkpoint.locate(source, revision)).get("model_type") == MODEL_TYPE:
        denoiser = MDM.from_pretrained(source, revision=revision)
        codec = _codecs.for_mdm(source, revision, denoiser.config.vocab_size)
    else:
        denoiser = MaskedLM.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
        codec = _codecs.for_masked_lm(denoiser.tokenizer)
    denoiser.requires_grad_(False).to(device)
    for parameter in denoiser.parameters():  # Not the buffers: rounded rotary frequencies would shift every position.
        parameter.data = parameter.data.to(dtype)
    return TextModel("the embedded model" if name is None else os.fspath(name), denoiser, codec)
