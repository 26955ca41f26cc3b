"""Any Hugging Face masked language model as a denoiser with no time conditioning."""

import os
import re
from typing import Any

import torch
from torch import Tensor, nn

from mdm_kernels import Facts
from mdm_kernels.models import _codecs, _pretrained
from mdm_kernels.models._checkpoint import Source
from mdm_kernels.models._wrapper import NO_LIMIT, Wrapper

_TEXT_ROLES = ("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id", "unk_token_id")
_PLACEHOLDER = re.compile(r"\[unused\d+\]|<null_\d+>|madeupword\d+")


class MaskedLM(Wrapper):
    """A `transformers` masked LM and its tokenizer as a denoiser, `model(x, t) -> logits`.

    x needs no [CLS] or [SEP]: they are added for the network, unless a sequence already starts with its own.
    Negative ids are padding. So is the tokenizer's pad id, but if that is also a token of the text, such as EOS, it is
    padding only outside a sequence's own [CLS] and [SEP]. `exclude` lists special tokens, placeholders and columns that
    spell nothing. They get a logit too low to be drawn: -1e30, or in float16 half the lowest number.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        if tokenizer.mask_token_id is None:
            raise ValueError("the tokenizer has no mask token, so this is not a masked language model")
        super().__init__(model, tokenizer, tokenizer.mask_token_id)
        self.vocab_size = model.config.vocab_size
        vocabulary = tokenizer.get_vocab()
        words = {index for token, index in vocabulary.items() if not _PLACEHOLDER.fullmatch(token)}
        words -= _codecs.special_ids(tokenizer)
        self.exclude = tuple(sorted(set(range(self.vocab_size)) - words))
        rare: set[int] = set()
        if _codecs.is_for_proteins(tokenizer):  # Left to itself, ESM-2 writes mostly X, the unknown residue.
            rare = words.difference(map(vocabulary.get, _codecs.STANDARD_RESIDUES))
        framed = tokenizer(tokenizer.mask_token)["input_ids"]
        if self.mask_id not in framed or self.mask_id >= self.vocab_size:
            raise ValueError(f"the tokenizer's mask token {tokenizer.mask_token!r} does not belong to this model")
        specials = set(tokenizer.all_special_ids)
        self._prefix = [token for token in framed[: framed.index(self.mask_id)] if token in specials]
        self._suffix = [token for token in framed[framed.index(self.mask_id) + 1 :] if token in specials]
        self._pad_is_text = tokenizer.pad_token_id in (*framed, *(getattr(tokenizer, role) for role in _TEXT_ROLES))
        self.facts = Facts(
            exclude=self.exclude,
            avoid=tuple(sorted(rare)),
            pad_id=-1,
            tokenizer_pad_id=None if self._pad_is_text else tokenizer.pad_token_id,
            delimiters=(*self._prefix, *self._suffix),
        )
        positions = getattr(model.config, "max_position_embeddings", None) or NO_LIMIT
        padding_index = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
        if padding_index is not None:  # RoBERTa and its kin number their positions from just after the pad id.
            positions -= padding_index + 1
        self._frame_length = len(self.facts.delimiters)
        self.max_length = int(min(tokenizer.model_max_length, positions)) - self._frame_length
        self._blocked: Tensor = nn.Buffer(torch.tensor(self.exclude, device=model.device).long(), persistent=False)
        if self._reads_left_to_right(self._probe(min(words, default=0))):
            raise ValueError(
                f"{type(model).__name__} has a left-to-right decoder (it is causal), so a mask cannot see the text "
                "after it: use an encoder, such as RoBERTa"
            )

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], *, revision: str | None = None, trust_remote_code: bool = False
    ) -> "MaskedLM":
        """Load a folder or a hub name as float32. The model's own code runs only with `trust_remote_code`.

        `revision` is a branch, a tag or a commit on the hub.
        """
        return cls(*read(Source.locate(name, revision, trust_remote_code)))

    def _logits_padded(self, x: Tensor, positions: Tensor) -> Tensor:
        real = self._is_text(x)
        is_bare = real.any(1, keepdim=True)
        if self._prefix:
            is_bare &= x.gather(1, real.int().argmax(1, keepdim=True)) != self._prefix[0]
        before, after = ([torch.where(is_bare, token, -1) for token in side] for side in (self._prefix, self._suffix))
        logits = super()._logits_padded(torch.cat([*before, x.where(real, -1), *after], 1), positions + len(before))
        # Finite, because guidance subtracts one output from another.
        return logits.index_fill_(-1, self._blocked, max(torch.finfo(logits.dtype).min / 2, -1e30))

    def _is_text(self, x: Tensor) -> Tensor:
        """bool [B, L]: false at padding."""
        pad_id = self.tokenizer.pad_token_id
        if pad_id is None:
            return x >= 0
        other = (x >= 0) & (x != pad_id)
        if not self._pad_is_text:
            return other
        if not self._prefix:
            return x >= 0
        # The tokenizer pads outside its frame, so there the id can be nothing but padding.
        opening = self._prefix[0]
        unpadded = x >= 0 if opening == pad_id else other
        framed = x.gather(1, unpadded.int().argmax(1, keepdim=True)) == opening
        outside = unpadded.cumsum(1) == 0
        if self._suffix:
            trailing = (other.cumsum(1) == other.sum(1, keepdim=True)) & (x == pad_id)
            outside |= trailing & (trailing.cumsum(1) > self._suffix.count(pad_id))
        return (x >= 0) & ~(framed & outside)


def read(source: Source) -> tuple[Any, Any]:
    """The network and its tokenizer."""
    if _pretrained.class_for(source, "AutoModelForMaskedLM") is None:
        raise ValueError(
            f"{source.name} (model_type {source.config.get('model_type')!r}) is not a masked language model that "
            f"transformers knows: use one such as FacebookAI/roberta-base"
            f"{_pretrained.newer_release_advice(source.config)}. "
            "If it is a diffusion model of another family, pass mask_id and shift_logits"
        )
    model, tokenizer = _pretrained.load("AutoModelForMaskedLM", source, torch.float32)
    return model.requires_grad_(), tokenizer
