"""A diffusion language model in `transformers`, such as LLaDA, Dream or SDAR, as a denoiser.

Copies of one family's code differ in the attention mask and the cache that they obey, and a mask in the wrong form is
misread with no error. So each network is first run on four tokens, to find out.
"""

import contextlib
import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from mdm_kernels import Facts
from mdm_kernels._extras import require
from mdm_kernels.models._codecs import special_tokens
from mdm_kernels.models._families import FAMILIES, Traits
from mdm_kernels.models._kv_cache import KeyValueCache, Stretch
from mdm_kernels.models._layers import WithStored, longest
from mdm_kernels.models._wrapper import NO_LIMIT, Wrapper, distance

#: Rounding, as a share of what changing a visible token does. It is generous, for bfloat16 and mixtures of experts.
_ROUNDING_SHARE = 0.25
#: A model writes these, though some tokenizers call them special. Only a template writes the others.
_IN_REPLIES = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class DiffusionLM(Wrapper):
    """`model(x, t) -> logits`, raw and not shifted. Negative ids are padding, and no special token is added."""

    def __init__(self, model: Any, tokenizer: Any, traits: Traits, ends: Collection[int]) -> None:
        """`ends` are the ids with which the model itself ends a text, whichever the user stops at."""
        super().__init__(model, tokenizer, traits.mask_id)
        self.traits = traits
        family = FAMILIES[traits.family]
        self.template_keywords = family.template_keywords
        self._cache_keywords = {} if self._is_built_in else family.cache_keywords
        self._no_cache = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
        self._examine(self._probe(2 if self.mask_id == 1 else 1))
        #: What a model that shifts its logits is given before a text, so that it has some for the first token.
        self.start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        # The columns that round the vocabulary up and spell nothing.
        exclude = tuple(sorted(set(range(self.vocab_size)) - set(tokenizer.get_vocab().values())))
        written = {*ends, *traits.stop}
        special = {token for text, token in special_tokens(tokenizer).items() if text not in _IN_REPLIES}
        # A pad id that also begins or ends a text, as LLaDA's and Dream's do, is a token like any other.
        pad_is_text = tokenizer.pad_token_id in (self.start_id, self.mask_id, *written)
        self.facts = Facts(
            shift_logits=traits.shift_logits,
            block_size=traits.block_size or None,
            exclude=exclude,
            avoid=tuple(token for token in sorted(special - written - {self.mask_id}) if token < self.vocab_size),
            pad_id=-1,
            tokenizer_pad_id=None if pad_is_text else tokenizer.pad_token_id,
        )
        limits = (getattr(model.config, key, None) for key in ("max_sequence_length", "max_position_embeddings"))
        self.max_length = next(filter(None, limits), NO_LIMIT)

    def new_cache(self, kind: str | None, rows: int, length: int) -> KeyValueCache | None:
        """What `mk.generate` calls in place of `logits_at`, for one run on `rows` sequences of `length` positions.

        With no `kind` it is exact, which takes block-causal attention, or None. A model with full attention has
        Fast-dLLM's "prefix" and "dual", which are approximate.
        """
        size = self.traits.block_size
        if kind is None and not (size and self._takes_cache and not self.model.training):
            return None
        cache = KeyValueCache(self._logits_of_stretch, kind, rows, length, size)
        if not self._takes_cache:
            raise ValueError(
                f"{type(self.model).__name__} has no {kind!r} cache, as its code cannot run on stored keys: "
                "leave cache out, or load the model without trust_remote_code if it does not need it"
            )
        return cache

    @torch.no_grad()
    def _examine(self, probe: Tensor) -> None:
        places = torch.arange(4, device=probe.device)
        # For an encoder, ours would replace what four tokens do not show: ModernBERT's windows, or RoBERTa's positions.
        for form in () if self._is_encoder else ("additive", "bool"):
            self.mask_form: str | None = form
            inputs = self._inputs(probe, places, (places < 3) | (places[:, None] == 3))
            # It may take no such mask. If it cannot run at all, the plain call below says why.
            with contextlib.suppress(Exception):
                plain, shown, hidden = self.model(**inputs).logits[:, :2].float()
                if distance(plain, hidden) < _ROUNDING_SHARE * distance(plain, shown):
                    break
        else:
            self.mask_form = None
            inputs = self._plain_inputs(probe)
        self.vocab_size = self.model(**inputs).logits.shape[-1]
        self.is_causal = not self.mask_form and self._reads_left_to_right(probe)
        self._separable = self._is_separable(inputs)
        self._takes_cache = self.mask_form and self._separable and self._runs_on_stored_keys(probe, places)

    def _runs_on_stored_keys(self, probe: Tensor, places: Tensor) -> bool:
        """Whether the last token, run alone on the stored keys of all four, gets the logits that it got with them."""
        stored: dict[int, Any] = {}

        def last_logits(start: int) -> Tensor:
            inputs = self._inputs(
                probe[:, start:], places[start:], places >= 0, lambda layer, *pair: stored.setdefault(layer, pair)
            )
            return self.model(**inputs).logits[:, -1].float()

        try:
            together = last_logits(0)
            alone = last_logits(3)
        except Exception:
            return False
        return bool(stored) and distance(alone, together) < _ROUNDING_SHARE * distance(together[0], together[1])

    def _plain_inputs(self, ids: Tensor) -> dict[str, Any]:
        return {"input_ids": ids, **self._no_cache}

    def _inputs(
        self, ids: Tensor, places: Tensor, mask: Tensor, with_stored: WithStored | None = None
    ) -> dict[str, Any]:
        """The network's keywords. `mask` is true at the keys that a query sees, and broadcasts to [B, 1, W, K]."""
        if self.mask_form == "additive":
            dtype = self.model.dtype
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
        inputs = self._plain_inputs(ids)
        inputs |= {"attention_mask": mask.expand(len(ids), 1, ids.shape[1], -1), "position_ids": places.expand_as(ids)}
        if with_stored:
            cache = require("transformers", "hf").DynamicCache()
            cache.update = lambda key, value, layer_idx, *_, **__: with_stored(layer_idx, key, value)
            # Recent releases of transformers have renamed it.
            keyword = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
            inputs |= {keyword: cache, "use_cache": True, **self._cache_keywords}
        return inputs

    def _logits_packed(self, ids: Tensor, lengths: Tensor, asked: Tensor) -> Tensor:
        if not self.mask_form:
            return super()._logits_packed(ids, lengths, asked)
        size = self.traits.block_size
        if size:  # Nothing that is asked for sees a later block.
            lengths = lengths.minimum((asked.amax(1) // size + 1) * size)
        places = torch.arange(longest(lengths, ids.shape[1], self.max_length), device=ids.device)
        visible = places < lengths[:, None, None, None]
        if size:
            visible = visible & (places // size <= places[:, None] // size)
        return self._logits(self._inputs(ids[:, : len(places)], places, visible), asked)

    def _logits_of_stretch(self, stretch: Stretch) -> Tensor:
        self._check_length(stretch.key_count)
        visible = stretch.visible
        if visible is None:  # Without a mask, most code is causal.
            visible = stretch.tokens.new_ones(stretch.key_count, dtype=torch.bool)
        return self._logits(self._inputs(stretch.tokens, stretch.places, visible, stretch.with_stored), stretch.asked)
