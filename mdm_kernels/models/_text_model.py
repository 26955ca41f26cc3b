"""A denoiser of any kind, together with its tokenizer."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mdm_kernels import Elbo, Generation, Run, elbo, generate, replay
from mdm_kernels._core import checks
from mdm_kernels._decode.inputs import Sequences, as_batch, read_inputs
from mdm_kernels._decode.stopping import checked_stop
from mdm_kernels._scoring.scorer import scored_positions
from mdm_kernels.models import _chat, _codecs, _gaps, _saving
from mdm_kernels.models._mdm import MDM, default_length

EMBEDDED = Path(__file__).with_name("embedded")


class Reply(NamedTuple):
    """What `TextModel.chat` returns."""

    text: str
    """Up to the first stop id or stop string."""
    stopped: bool
    """False if the reply ran out of room before the model ended it."""
    generation: Generation
    """Of the reply's positions alone, [1, length]."""


class TextModel:
    """What `load` returns: all that it takes to go from text to text with a denoiser.

    From `load`, the `denoiser` is in eval mode, with gradients off. You may change these:

    Attributes:
        defaults: the keywords that `generate` starts from.
        stop_strings: texts that end a reply, as the ids in `defaults["stop"]` do.
        exclude: ids that are never drawn and have no likelihood. The denoiser's own always count.
        schedule: the default of `generate` and `elbo`.
        max_length: given and new tokens together. `prompt`, `infill` and `chat` refuse to go past it.
        prompt_length: the default `length` of `prompt`. None is all that there is room for.
        reply_length: the default `length` of `chat`.
    """

    def __init__(
        self, name: str, denoiser: Any, codec: _codecs.Codec, max_length: int, save_network: Callable[[Path], object]
    ) -> None:
        self.name = name
        self.denoiser = denoiser
        self.mask_id: int = denoiser.mask_id
        self.vocab_size: int = denoiser.vocab_size
        self.exclude: tuple[int, ...] = denoiser.facts.exclude
        self.schedule = denoiser.facts.schedule
        self.tokenizer = codec.tokenizer
        """What `mk.Constraint` reads: a tokenizer, or the bytes of each id. None if the checkpoint has neither."""
        self.defaults: dict[str, Any] = {}
        self.stop_strings: tuple[str, ...] = ()
        self.max_length = max_length
        self.prompt_length = None if isinstance(denoiser, MDM) else 64
        self.reply_length = 128
        self._codec = codec
        self._save_network = save_network

    @property
    def device(self) -> torch.device:
        return next(self.denoiser.parameters()).device

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """The ids of a text, with no special tokens added.

        If it `continues` other tokens, it does not get the space that SentencePiece puts at the start of a text.
        """
        _chat.check_unicode("the text", text)
        anchor = self._codec.anchor if continues else ""
        return self._codec.encode(anchor + text)[len(self._codec.encode(anchor)) :]

    def decode(
        self,
        ids: Iterable[int] | Tensor,
        *,
        mask: str = "[MASK]",
        prompt: str | None = None,
        template: str | None = None,
    ) -> str:
        """The text of one sequence. Padding is dropped, and each mask is shown as `mask`.

        Give the `prompt` or the `template` that the sequence came from to get that text back as you wrote it. Many
        tokenizers would change it: "José" to "jose", say. Each gap then ends before the model's stop id or stop string.
        """
        ids = ids.tolist() if isinstance(ids, Tensor) else list(ids)
        if prompt is not None:
            return self._filled([_gaps.before_gap(prompt)], [len(ids)], ids, mask)
        if template is not None:
            return self._filled(*_gaps.split(template), ids, mask)
        runs = itertools.groupby((token for token in ids if token >= 0), key=lambda token: token == self.mask_id)
        return self._codec.separator.join(
            mask * len(list(run)) if masked else self._codec.decode(list(run)) for masked, run in runs
        )

    def prompt(self, text: str = "", length: int | None = None) -> Tensor:
        """Ids [L]: the text, then `length` masks.

        By default there are as many as an MDM has room for, if that is at most 131,072. Any other model gets the
        `max_new_tokens` of its generation config, or 64.
        """
        ids = self.encode(_gaps.before_gap(text))
        if length is None and self.prompt_length is None:
            length = default_length(max(self.max_length - len(ids), 1))
        return self._with_masks(ids, length, self.prompt_length or 1, "shorten the prompt, or ask for fewer new tokens")

    def infill(self, template: str) -> Tensor:
        """Ids [L] of a text with gaps: `[MASK]` or `<mask>` is one token, and `[MASK*5]` is five."""
        texts, counts = _gaps.split(template)
        given = [self.encode(text, continues=number > 0) for number, text in enumerate(texts)]
        self._check_fit(sum(map(len, given)), sum(counts), "shorten the template")
        parts = (ids + [self.mask_id] * count for ids, count in zip(given, counts, strict=True))
        return torch.tensor([token for part in parts for token in part], device=self.device)

    def generate(self, x: Sequences, *, stop_strings: str | Iterable[str] = (), **options: Any) -> Generation:
        """`mk.generate` with this model's mask and `defaults`. One sequence [L] is a batch of one.

        Args:
            stop_strings: a gap ends with the token that completes one of these, or of the model's own. The rest of it
                becomes padding. Under a `constraint` there are none.
            **options: each replaces a default, but `stop` adds to the model's. `stop=[]` is no stop id.
        """
        strings = self._stop_strings(stop_strings, options)
        options = self.options(**options)
        if not strings:
            return generate(self.denoiser, _batched(x), mask_id=self.mask_id, **options)
        run = Run(self.denoiser, _batched(x), mask_id=self.mask_id, **options)
        return _gaps.finish_at(strings, run, self.decode, self.mask_id, options.get("pad_id", -1))

    def options(self, **options: Any) -> dict[str, Any]:
        """These keywords on top of `defaults`, as `generate` passes them on. Use it for `mk.Run` and `mk.steer`."""
        return self._with_own(self.defaults | options) | {"stop": self._stop_ids(options.get("stop"))}

    def elbo(self, x: Sequences, **options: Any) -> Elbo:
        """`mk.elbo` with this model's mask. One sequence [L], with its `where`, is a batch of one.

        A block-causal model is scored in its blocks. Any other is scored whole, even if it generates in blocks.
        A model that shifts its logits has none for a first token. So if that is scored, the model's BOS goes before
        it, or else its EOS. If the first token is that id already, it is taken as given.
        """
        x = _batched(x)
        where = _batched(options.pop("where", None))
        pad_id = options.get("pad_id", -1)
        ids = as_batch(x, pad_id)
        if ids.numel() and int(ids.max()) >= self.vocab_size:
            raise ValueError(f"x holds id {int(ids.max())}, but those of {self.name} are below {self.vocab_size}")
        facts = self.denoiser.facts
        start_id = getattr(self.denoiser, "start_id", None)
        if options.get("shift_logits", facts.shift_logits) and start_id is not None:
            inputs = read_inputs(x, ids, pad_id, facts)
            scored = torch.from_numpy(scored_positions(where, x, inputs, self.mask_id))
            is_first = (~inputs.padding).cumsum(1) == 1
            if (is_first & scored).any():
                tokens = inputs.tokens.masked_fill(inputs.padding, -1)
                x, where = (part.to(ids.device) for part in _after_start(tokens, scored, is_first & scored, start_id))
                options["pad_id"] = -1
                options["allowed"] = _a_column_wider(options.get("allowed"), *ids.shape)
        return elbo(self.denoiser, x, mask_id=self.mask_id, where=where, **self._with_own(options))

    def replay(self, generation: Generation, **options: Any) -> Tensor:
        """`mk.replay` with this model's mask."""
        return replay(self.denoiser, generation, mask_id=self.mask_id, **options)

    def chat_prompt(self, messages: _chat.Messages, length: int | None = None) -> Tensor:
        """Ids [L]: the conversation in the tokenizer's template, then `length` masks.

        The default is `reply_length`, rounded up to the end of an attention block, or what is left. A message has a
        `role` ("system", "user", "assistant" or "tool") and a string as `content`. A special token in it stays text.
        So does another added token that the template uses, such as `<think>`, except in the assistant's own messages.
        A template that is missing, fails, or leaves out the last message is refused.
        """
        _chat.check_messages(messages)
        keywords = getattr(self.denoiser, "template_keywords", {})
        template = _chat.Template(self.name, self.tokenizer, [self.mask_id, *self.defaults.get("stop", ())], keywords)
        advice = "drop or shorten earlier messages, or ask for a shorter reply"
        return self._with_masks(template.encode(messages), length, self.reply_length, advice)

    def chat(self, messages: _chat.Messages, length: int | None = None, **options: Any) -> Reply:
        """The reply, of up to `length` tokens, to messages such as `[{"role": "user", "content": "Hello"}]`.

        `options` are those of `generate`. A `callback` gets the reply's tokens alone, [1, length].
        """
        x = self.chat_prompt(messages, length)
        start = int((x != self.mask_id).nonzero()[-1]) + 1
        if callable(callback := options.get("callback")):
            options["callback"] = lambda step: callback(step._replace(tokens=step.tokens[:, start:]))
        options["stop"] = self._stop_ids(options.get("stop"))
        options["stop_strings"] = self._stop_strings(options.get("stop_strings", ()), options)
        whole = self.generate(x, **options)
        reply = whole._replace(**{name: getattr(whole, name)[:, start:] for name in ("tokens", "order", "logprobs")})
        ids = _before_any(reply.tokens[0].tolist(), options["stop"])
        written = self.decode(ids)
        text = _gaps.before_stop(written, options["stop_strings"])
        return Reply(text, len(ids) < len(x) - start or text != written, reply)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the network and its tokenizer, so that `load(folder)` gives this model back.

        A checkpoint that is already there is replaced only once the new one is whole. Other files stay.
        A kill during the final renames leaves no config.json, and the old files in `.mdm-kernels-previous-*`.

        A diffusion LLM keeps its family's format. Its own code is saved if that is what runs, and must be trusted
        again. mdm_kernels.json (version 1) holds its `family`, `mask_id`, `shift_logits`, `block_size` and `stop`.
        """
        _saving.check_finite(self.denoiser.named_parameters())
        with _saving.replacing_checkpoint(folder) as staging:
            self._save_network(staging)
            self._codec.save(staging)

    def _with_own(self, options: dict[str, Any]) -> dict[str, Any]:
        exclude = (*self.exclude, *checks.token_ids("exclude", options.get("exclude")))
        return {"schedule": self.schedule, **options, "exclude": exclude}

    def _stop_strings(self, given: str | Iterable[str], options: dict[str, Any]) -> tuple[str, ...]:
        added = _gaps.checked_stop_strings(given)
        if options.get("constraint") is None:
            return (*self.stop_strings, *added)
        if added:
            raise ValueError("stop_strings would cut a match short: make them part of the constraint")
        return ()

    def _stop_ids(self, given: object) -> list[int]:
        """The model's and the caller's. An empty list turns them off."""
        added = checked_stop(given, self.mask_id)
        if given is not None and not added:
            return []
        return sorted({*self.defaults.get("stop", ()), *added})

    def _filled(self, texts: list[str], counts: list[int], ids: list[int], mask: str) -> str:
        """Each text, followed by what `ids` has in the `count` positions after it."""
        parts = []
        end = 0
        for text, count in zip(texts, counts, strict=True):
            given = self.encode(text, continues=end > 0)
            start = end + len(given)
            if ids[end:start] != given:
                raise ValueError(
                    f"these ids do not have {text!r} at position {end}: give the row as generate returned it"
                )
            end = start + count
            gap = _before_any(ids[start:end], self.defaults.get("stop", ()))
            written = _gaps.spelled_after(ids[:start], gap, functools.partial(self.decode, mask=mask))
            # WordPiece would put a space there. One from SentencePiece is the model's own.
            if not self._codec.anchor and re.search(r"[\s(\[{]\Z", text):
                written = written.removeprefix(self._codec.separator)
            parts += [text, _gaps.before_stop(written, self.stop_strings)]
        return "".join(parts)

    def _with_masks(self, ids: list[int], length: int | None, wanted: int, advice: str) -> Tensor:
        """With no `length`: `wanted` masks, or as many as fit. A block-causal model gets whole blocks."""
        if length is None:
            wanted += -(len(ids) + wanted) % (self.denoiser.facts.block_size or 1)
            length = max(min(wanted, self.max_length - len(ids)), 1)
        self._check_fit(len(ids), checks.integer("length", length, 1), advice)
        return torch.tensor(ids + [self.mask_id] * length, device=self.device)

    def _check_fit(self, given: int, masks: int, advice: str) -> None:
        if given + masks > self.max_length:
            raise ValueError(
                f"{given} given and {masks} new tokens are more than the {self.max_length} "
                f"that {self.name} takes: {advice}"
            )


def _batched(x: Any) -> Any:
    return x[None] if isinstance(x, Tensor) and x.dim() == 1 else x


def _before_any(ids: list[int], stop: Iterable[int]) -> list[int]:
    return list(itertools.takewhile(lambda token: token not in stop, ids))


def _a_column_wider(allowed: Any, batch: int, length: int) -> Any:
    """`allowed` for the tokens of `_after_start`, if it has a row for each position."""
    if not isinstance(allowed, Tensor) or allowed.dim() < 2 or allowed.shape[-2] == 1:
        return allowed
    checks.broadcast_rows("allowed", allowed, (batch, length))  # Now, while the shape is still the caller's.
    return torch.cat([allowed[..., :1, :], allowed], -2).expand(batch, -1, -1)


def _after_start(tokens: Tensor, scored: Tensor, is_first: Tensor, start_id: int) -> tuple[Tensor, Tensor]:
    """The tokens and which to score, a column wider, with `start_id` as given text at or before each `is_first`."""
    is_start = is_first & (tokens == start_id)
    wider = F.pad(tokens, (1, 0), value=-1).masked_fill(F.pad(is_first & ~is_start, (0, 1)), start_id)
    return wider, F.pad(scored & ~is_start, (1, 0))
