"""A model for lm-evaluation-harness. Importing this registers it as "mdm"; running it gives the harness's command."""

import collections
import dataclasses
import itertools
import json
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mdm_kernels._core import checks
from mdm_kernels._extras import require
from mdm_kernels.analysis import _passages
from mdm_kernels.analysis._passages import Passage
from mdm_kernels.models import TextModel, load
from mdm_kernels.samplers import Confidence, Sampler

require("lm_eval.models", "lm-eval")  # The harness lists its own models only while no other is registered.

from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from tqdm.auto import tqdm  # noqa: E402

__all__ = ["MaskedDiffusionLM"]

_DEFAULT_BATCH_SIZE = 16
_HARNESS_DEVICE = "cuda:0"  # What its command line passes when it is told none.
_DRAW_KEYWORDS = ("temperature", "top_k", "top_p", "min_p")
#: A context that opens with this holds messages as JSON. Rendered as text, they could spell the template's own tokens.
_CONVERSATION = "\x00messages:"


class _Settings(NamedTuple):
    """What the requests in a batch of `generate_until` share."""

    until: tuple[str, ...]
    length: int
    draw: tuple[tuple[str, Any], ...]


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
        device, dtype, **loading: for `mk.models.load`. `dtype` may be a name, such as "bfloat16".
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
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        self._seed = checks.integer("seed", seed, 0)
        self._draws = checks.integer("draws", draws, 1)
        self._guidance = checks.number("guidance", guidance, -1)
        self._batch_size = _batch_size(batch_size, max_batch_size)
        self._max_gen_toks = checks.integer("max_gen_toks", max_gen_toks, 1)
        self.model = _loaded(pretrained, device, dtype, loading)
        self._device = self.model.device
        self._max_length = self.model.max_length
        self._window = _passages.default_window(self.model)
        if max_length is not None:
            self._max_length = self._window = checks.integer("max_length", max_length, 2, self.model.max_length)
        self._decoding = {"sampler": _sampler(self.model, sampler, steps, threshold), "guidance": self._guidance}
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
        for index, nats in enumerate(
            tqdm(self._bounds(passages, seeds), "Scoring", len(passages), disable=disable_tqdm)
        ):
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
            results.append(math.fsum(self._bounds(passages, seeds)))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Greedy, unless the task asks for a temperature. Each repeat of a request is another sample."""
        repeats: collections.Counter[str] = collections.Counter()
        groups: dict[_Settings, list[int]] = {}
        prompts = []
        for index, request in enumerate(requests):
            context, keywords = request.args
            settings = _settings(keywords, self._max_gen_toks)
            groups.setdefault(settings, []).append(index)
            seed = _passages.derived_seed(self._seed, context, repeats[context])
            prompts.append(self._prompt(context, settings.length, seed))
            repeats[context] += 1

        texts = [""] * len(requests)
        with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as bar:
            for settings, indices in groups.items():
                indices.sort(key=lambda index: -len(prompts[index].ids))  # Little padding, and the most memory first.
                for start in range(0, len(indices), self._batch_size):
                    batch = indices[start : start + self._batch_size]
                    replies = self._replies([prompts[index] for index in batch], settings)
                    for index, text in zip(batch, replies, strict=True):
                        texts[index] = text
                        self.cache_hook.add_partial("generate_until", requests[index].args, text)
                    bar.update(len(batch))
        return texts

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The messages as a context for this model, which applies the template when it encodes them."""
        return _CONVERSATION + json.dumps(chat_history, ensure_ascii=False)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's record of the run."""
        if isinstance(chat_template, str):
            raise ValueError(f"only the default chat template can be applied, not {chat_template!r}")
        tokenizer = getattr(self.model.denoiser, "tokenizer", None)
        return str(getattr(tokenizer, "chat_template", None) or "") if chat_template else None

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
        return self.model.chat_prompt(messages, 1)[:-1].tolist(), opening

    def _passage(self, context: str, continuation: str) -> Passage:
        conversation, prompt = self._split(context)
        given, scored = _passages.answer(self.model, prompt, continuation)
        if len(scored) > self._max_length:
            raise ValueError(
                f"the continuation that starts {continuation[:40]!r} has {len(scored):,} tokens, "
                f"and the model takes {self._max_length:,}"
            )
        return _passages.opened(self.model, Passage(self._fitted(conversation + given, len(scored)), scored))

    def _prompt(self, context: str, length: int, seed: int) -> _Prompt:
        """If the context and the reply are both too long, each gets half of the input."""
        conversation, prompt = self._split(context)
        ids = conversation + self.model.encode(prompt.rstrip(" "))
        room = max(self._max_length - len(ids), self._max_length // 2)
        if length > room:
            warnings.warn(f"some replies are cut short, to fit in {self._max_length:,} tokens", stacklevel=1)
        length = min(length, room)
        return _Prompt(tuple(self._fitted(ids, length)), length, seed)

    def _fitted(self, context: list[int], following: int) -> list[int]:
        excess = len(context) + following - self._max_length
        if excess > 0:
            warnings.warn(f"some contexts lose their start, to fit in {self._max_length:,} tokens", stacklevel=1)
        return context[max(excess, 0) :]

    def _bounds(self, passages: list[Passage], seeds: list[int]) -> Iterator[float]:
        options: dict[str, Any] = {"draws": self._draws, "batch_size": self._batch_size, "guidance": self._guidance}
        return (bound.nats for bound in _passages.bounds(self.model, passages, seeds, **options))

    def _decoded(self, prompts: list[_Prompt], **options: Any) -> list[list[int]]:
        """The new ids of each prompt."""
        device = self.model.device
        masked = [[*prompt.ids, *[self.model.mask_id] * prompt.length] for prompt in prompts]
        x = [torch.tensor(ids, dtype=torch.int64, device=device) for ids in masked]
        seeds = torch.tensor([prompt.seed for prompt in prompts], device=device)
        rows = self.model.generate(x, seed=seeds, **self._decoding, **options).tokens.tolist()
        return [row[len(prompt.ids) :][: prompt.length] for row, prompt in zip(rows, prompts, strict=True)]

    def _replies(self, prompts: list[_Prompt], settings: _Settings) -> Iterator[str]:
        ends = set(self.model.defaults.get("stop", ()))
        stop = ends | {token for text in settings.until for token in self._token_of(text)}  # Only to save calls.
        for row in self._decoded(prompts, stop=sorted(stop), **dict(settings.draw)):
            text = self.model.decode(itertools.takewhile(lambda token: token not in ends, row))
            yield text[: min((text.find(until) for until in settings.until if until in text), default=None)]

    def _token_of(self, text: str) -> list[int]:
        """The one id that spells `text`, if there is one."""
        try:
            ids = self.model.encode(text)
        except ValueError:  # A protein model, say, cannot spell it at all.
            return []
        return ids if len(ids) == 1 and self.model.decode(ids) == text else []


def _settings(keywords: dict[str, Any], default_length: int) -> _Settings:
    given = dict(normalize_gen_kwargs(keywords, default_length))
    until = tuple(filter(None, given.pop("until")))
    length = checks.integer("max_gen_toks", given.pop("max_gen_toks"), 1)
    given.setdefault("temperature", 1.0 if given["do_sample"] else 0.0)
    del given["do_sample"]
    if unknown := [name for name in given if name not in _DRAW_KEYWORDS]:
        warnings.warn(f"these generation settings are ignored: {', '.join(unknown)}", stacklevel=1)
    return _Settings(until, length, tuple((name, given[name]) for name in _DRAW_KEYWORDS if name in given))


def _batch_size(size: int | str, most: int | None) -> int:
    if isinstance(size, str) and size.startswith("auto"):
        return (
            _DEFAULT_BATCH_SIZE if most is None else min(_DEFAULT_BATCH_SIZE, checks.integer("max_batch_size", most, 1))
        )
    return checks.integer("batch_size", int(size) if isinstance(size, str) and size.isdecimal() else size, 1)


def _loaded(pretrained: Any, device: torch.device | str | None, dtype: Any, loading: dict[str, Any]) -> TextModel:
    if device == _HARNESS_DEVICE and not torch.cuda.is_available():
        warnings.warn("there is no CUDA device, so the model runs on the CPU", stacklevel=1)
        device = None
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, dtype)
    options = {
        name: value for name, value in {"device": device, "dtype": dtype, **loading}.items() if value is not None
    }
    if not isinstance(pretrained, TextModel):
        return load(pretrained, **options)
    if options:
        raise ValueError(f"{next(iter(options))} is for loading a model, and this one is loaded: leave it out")
    return pretrained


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
