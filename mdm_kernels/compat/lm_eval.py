"""A model for lm-evaluation-harness. Importing this registers it as "mdm"; running it gives the harness's command."""

import collections
import copy
import dataclasses
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mdm_kernels._core import checks
from mdm_kernels._extras import require
from mdm_kernels.analysis import _passages
from mdm_kernels.analysis._passages import Passage
from mdm_kernels.models import TextModel, _gaps, load
from mdm_kernels.models._checkpoint import Source
from mdm_kernels.samplers import Confidence, Sampler

require("lm_eval.models", "lm-eval")  # The harness lists its own models only while no other is registered.

from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import Collator, normalize_gen_kwargs  # noqa: E402
from tqdm.auto import tqdm  # noqa: E402

__all__ = ["MaskedDiffusionLM"]

_DEFAULT_BATCH_SIZE = 16
_HARNESS_DEVICE = "cuda:0"  # What its command line passes when it is told none.
_DRAW_KEYWORDS = ("temperature", "top_k", "top_p", "min_p")
#: A context that opens with this holds messages as JSON. Rendered as text, they could spell the template's own tokens.
_CONVERSATION = "\x00messages:"


class _Prompt(NamedTuple):
    ids: tuple[int, ...]
    length: int  # The masks after them.
    seed: int


@register_model("mdm")
class MaskedDiffusionLM(LM):
    """Any model that `mk.models.load` takes. Its log-likelihoods are estimates of `mk.elbo`'s lower bound.

    Args:
        pretrained: a folder, a hub name or a loaded `TextModel`. None is the embedded model.
        draws: the masked copies behind each log-likelihood.
        seed: with a request's text, it sets that request's masks and samples.
        guidance: classifier-free, for scores and for generation.
        batch_size: the sequences in a model call. "auto" is 16, or `max_batch_size` if that is less.
        max_length: the tokens in an input. By default the model's limit, and at most 1,024 in a rolling window.
        max_gen_toks: the masks after a prompt, for a task that does not say.
        sampler: by default the model's own, or else `Confidence()`.
        steps, threshold: in place of those of that `Confidence`.
        block_length: in place of the model's own.
        add_bos_token: put a diffusion LLM's BOS, or else its EOS, before each input, as Dream's scripts do.
        stop_strings: texts that end a reply, as well as the task's and the model's own.
        device, dtype, **loading: for `mk.models.load`. `dtype` may be a name, such as "bfloat16", or "auto" for the
            checkpoint's.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | TextModel | None = None,
        *,
        draws: int = 128,
        seed: int = 0,
        guidance: float = 0.0,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        sampler: Sampler | None = None,
        steps: int | None = None,
        threshold: float | None = None,
        block_length: int | None = None,
        add_bos_token: bool = False,
        stop_strings: str | Sequence[str] = (),
        **loading: Any,
    ) -> None:
        super().__init__()
        self._seed = checks.integer("seed", seed, 0)
        if str(batch_size).startswith("auto"):
            batch_size = min(_DEFAULT_BATCH_SIZE, max_batch_size or _DEFAULT_BATCH_SIZE)
        self._batch_size = checks.integer(
            "batch_size", int(batch_size) if str(batch_size).isdecimal() else batch_size, 1
        )
        self._max_gen_toks = checks.integer("max_gen_toks", max_gen_toks, 1)
        self._stop_strings = _gaps.checked_stop_strings(stop_strings)
        guidance = checks.number("guidance", guidance, -1)
        self._scoring = {
            "draws": checks.integer("draws", draws, 1),
            "batch_size": self._batch_size,
            "guidance": guidance,
        }
        self.model = model = _loaded(pretrained, {name: value for name, value in loading.items() if value is not None})
        self._device = model.device
        self._unlimited = copy.copy(model)  # A conversation that is too long is cut here, and must not be refused.
        self._unlimited.max_length = sys.maxsize
        start_id = getattr(model.denoiser, "start_id", None)  # A masked LM adds its own, and an MDM has none.
        self._start = [] if start_id is None else [start_id]
        self._adds_start = bool(add_bos_token and self._start)
        limit = checks.integer("max_length", max_length or model.max_length, 2, model.max_length)
        self._max_length = limit - self._adds_start
        self._window = min(self._max_length, max_length or _passages.default_window(model))
        self._decoding: dict[str, Any] = {"sampler": _sampler(model, sampler, steps, threshold), "guidance": guidance}
        if block_length is not None:
            self._decoding["block_length"] = checks.integer("block_length", block_length, 1)

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """`is_greedy` is found by decoding as many masks as the continuation has tokens, at temperature 0."""
        passages = [self._passage(*request.args) for request in requests]  # A bad one fails before any model call.
        seeds = [_passages.derived_seed(self._seed, request.args[0]) for request in requests]
        # Answers of one length to one context share a decoding.
        prompts = [
            _Prompt(tuple(given), len(scored), seed) for (given, scored), seed in zip(passages, seeds, strict=True)
        ]
        greedy: dict[_Prompt, list[int]] = {}
        results = []
        bounds = _passages.bounds(self.model, passages, seeds, **self._scoring)
        for index, (nats, _) in enumerate(tqdm(bounds, "Scoring", len(passages), disable=disable_tqdm)):
            if prompts[index] not in greedy:
                batch = list(dict.fromkeys(prompts[index : index + self._batch_size]))
                greedy = dict(zip(batch, self._decoded(batch, temperature=0, stop=()), strict=True))
            results.append((nats, greedy[prompts[index]] == passages[index].scored))
            self.cache_hook.add_partial("loglikelihood", requests[index].args, results[-1])
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """The sum over windows that score each token once. The last is filled up with earlier tokens, as context."""
        results = []
        for request in tqdm(requests, "Scoring", disable=disable_tqdm):
            (text,) = request.args
            passages = _passages.windows(self.model.encode(text), self._window)
            seeds = [_passages.derived_seed(self._seed, passage) for passage in passages]
            passages = [Passage(self._input(given, len(scored)), scored) for given, scored in passages]
            bounds = _passages.bounds(self.model, passages, seeds, **self._scoring)
            results.append(math.fsum(nats for nats, _ in bounds))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Greedy, unless the task asks for a temperature. Each repeat of a request is another sample."""
        repeats: collections.Counter[str] = collections.Counter()
        prompts = []
        for request in requests:
            context, keywords = request.args
            seed = _passages.derived_seed(self._seed, context, repeats[context])
            prompts.append(self._prompt(context, keywords, seed))
            repeats[context] += 1
        # Requests with equal settings share batches. The longest come first: little padding, and the most memory.
        order = Collator(
            range(len(requests)),
            sort_fn=lambda index: -len(prompts[index].ids),
            group_fn=lambda index: {"settings": repr(requests[index].args[1])},
            group_by="gen_kwargs",
        )
        texts = [""] * len(requests)
        with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as bar:
            for batch in order.get_batched(self._batch_size):
                options, until = self._settings(requests[batch[0]].args[1])
                for index, ids in zip(
                    batch, self._decoded([prompts[index] for index in batch], **options), strict=True
                ):
                    texts[index] = self._reply(requests[index].args[0], ids, until)
                    self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
                bar.update(len(batch))
        return texts

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The messages as a context for this model, which applies the template when it encodes them."""
        return _CONVERSATION + json.dumps(chat_history, ensure_ascii=False)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's record of the run."""
        if isinstance(chat_template, str):
            raise ValueError(f"only the default chat template can be applied, not {chat_template!r}")
        return str(getattr(self.model.tokenizer, "chat_template", None) or "") if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """It names the harness's cache of requests. Our contexts are the same for every tokenizer."""
        return "mdm_kernels"

    def _split(self, context: str) -> tuple[list[int], str]:
        """The ids of the context's conversation, if it has one, and the text that follows them."""
        if not context.startswith(_CONVERSATION):
            return [], context
        messages = json.loads(context.removeprefix(_CONVERSATION))
        opening = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        return self._unlimited.chat_prompt(messages, 1)[:-1].tolist(), opening

    def _passage(self, context: str, continuation: str) -> Passage:
        conversation, prompt = self._split(context)
        given, scored = _passages.answer(self.model, prompt, continuation)
        if len(scored) > self._max_length:
            raise ValueError(
                f"the continuation that starts {continuation[:40]!r} has {len(scored):,} tokens, "
                f"and the model takes {self._max_length:,}"
            )
        return Passage(self._input(conversation + given, len(scored)), scored)

    def _prompt(self, context: str, keywords: dict[str, Any], seed: int) -> _Prompt:
        """If the context and the reply are both too long, each gets half of the input."""
        conversation, prompt = self._split(context)
        ids = conversation + self.model.encode(_gaps.before_gap(prompt))
        length = checks.integer("max_gen_toks", normalize_gen_kwargs(keywords, self._max_gen_toks)["max_gen_toks"], 1)
        room = max(self._max_length - len(ids), self._max_length // 2)
        if length > room:
            warnings.warn(f"some replies are cut short, to fit in {self._max_length:,} tokens", stacklevel=1)
        length = min(length, room)
        return _Prompt(tuple(self._input(ids, length)), length, seed)

    def _input(self, context: list[int], following: int) -> list[int]:
        """As much of the end of `context` as leaves room for `following` tokens."""
        excess = len(context) + following - self._max_length
        if excess > 0:
            warnings.warn(f"some contexts lose their start, to fit in {self._max_length:,} tokens", stacklevel=1)
            context = context[excess:]
        needs_start = self._adds_start or (not context and self.model.denoiser.facts.shift_logits)
        return self._start + context if needs_start and context[:1] != self._start else context

    def _decoded(self, prompts: list[_Prompt], **options: Any) -> list[list[int]]:
        """The new ids of each prompt."""
        masked = [[*prompt.ids, *[self.model.mask_id] * prompt.length] for prompt in prompts]
        x = [torch.tensor(ids, dtype=torch.int64, device=self.device) for ids in masked]
        seeds = [prompt.seed for prompt in prompts]
        rows = self.model.generate(x, seed=seeds, **self._decoding, **options).tokens.tolist()
        return [row[len(prompt.ids) :][: prompt.length] for row, prompt in zip(rows, prompts, strict=True)]

    def _settings(self, keywords: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """A task's settings as keywords of `generate`, and the strings that end a reply."""
        given = normalize_gen_kwargs(keywords)
        if unknown := sorted(given.keys() - {"until", "max_gen_toks", "do_sample", *_DRAW_KEYWORDS}):
            warnings.warn(f"these generation settings are ignored: {', '.join(unknown)}", stacklevel=1)
        until = [*filter(None, given["until"]), *self._stop_strings]
        # They only save calls. A space that opens a reply may belong to the context, so it must not stop one.
        stop = [token for text in until if not text.startswith(" ") for token in self._token_of(text)]
        draw = {name: given[name] for name in _DRAW_KEYWORDS if name in given}
        return {"temperature": float(given["do_sample"]), "stop": stop or None, **draw}, until

    def _reply(self, context: str, ids: list[int], until: list[str]) -> str:
        """The model was not given the spaces at the end of the context, so it writes them again."""
        prompt = self._split(context)[1]
        # After a line end, SentencePiece must keep a first space, which is indentation.
        stem = _gaps.before_gap(prompt) if prompt[-1:].isspace() else ""
        text = self.model.decode(self.model.encode(stem) + ids, prompt=stem).removeprefix(stem)
        spaces = len(prompt) - len(_gaps.before_gap(prompt))
        return _gaps.before_stop(re.sub(f"^ {{0,{spaces}}}", "", text), until)

    def _token_of(self, text: str) -> list[int]:
        """The one id that spells `text`, if there is one."""
        try:
            ids = self.model.encode(text)
        except ValueError:  # A protein model, say, cannot spell it at all.
            return []
        return ids if len(ids) == 1 and self.model.decode(ids) == text else []


def _loaded(pretrained: Any, options: dict[str, Any]) -> TextModel:
    if options.get("device") == _HARNESS_DEVICE and not torch.cuda.is_available():
        warnings.warn("there is no CUDA device, so the model runs on the CPU", stacklevel=1)
        del options["device"]
    if isinstance(pretrained, TextModel):
        if options:
            raise ValueError(f"{next(iter(options))} is for loading a model, and this one is loaded: leave it out")
        return pretrained
    dtype = options.pop("dtype", "float32")
    if dtype == "auto":
        config = Source.locate(pretrained, options.get("revision")).config if pretrained else {}
        dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    return load(pretrained, dtype=getattr(torch, str(dtype), dtype), **options)


def _sampler(model: TextModel, given: Sampler | None, steps: int | None, threshold: float | None) -> Sampler:
    sampler = given or model.defaults.get("sampler") or Confidence()
    changes: dict[str, Any] = {} if steps is None else {"steps": steps}
    if threshold is not None:  # The sampler's own rule may contradict it.
        changes |= {"threshold": threshold, "rank": None, "factor": None, "entropy_bound": None}
    if not changes:
        return sampler
    if not isinstance(sampler, Confidence):
        raise ValueError(f"{next(iter(changes))} changes a Confidence sampler, and the sampler is {sampler!r}")
    return dataclasses.replace(sampler, **changes)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
