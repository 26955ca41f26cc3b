"""dllm's `MDLMSampler`. Nothing here imports dllm: its configs and schedulers are read by their attributes."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mdm_kernels._core import checks, devices
from mdm_kernels._core.devices import CPU
from mdm_kernels._decode.inputs import Sequences, as_batch
from mdm_kernels.compat import _arguments
from mdm_kernels.compat._llada_rule import guided
from mdm_kernels.compat.fast_dllm import get_transfer_index

__all__ = ["MDLMSampler"]

_PADDING = -1


@dataclass
class _Config:
    """The fields of `MDLMSamplerConfig`, with its defaults."""

    max_new_tokens: int | None = 128
    max_length: int | None = None
    block_size: int | None = 128
    steps: int = 128
    temperature: float = 0.0
    remasking: str = "low_confidence"
    stochastic_transfer: bool = False
    cfg_scale: float = 0.0
    cfg_keep_tokens: Sequence[int] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    right_shift_logits: bool = False
    return_dict: bool = False

    def __post_init__(self) -> None:
        self.steps = checks.integer("steps", self.steps, 1)
        if self.block_size is not None:
            self.block_size = checks.integer("block_size", self.block_size, 1)
        self.temperature = _arguments.gumbel_temperature(self.temperature)
        checks.one_of("remasking", self.remasking, "low_confidence", "random")
        self.cfg_scale = _arguments.finite_or_off("cfg_scale", self.cfg_scale)
        for name in ("cfg_keep_tokens", "suppress_tokens", "begin_suppress_tokens"):
            setattr(self, name, checks.token_ids(name, getattr(self, name)))


@dataclass
class _Output:
    """The fields of `BaseSamplerOutput`."""

    sequences: Tensor
    histories: list[Tensor]


@dataclass
class MDLMSampler:
    """In place of `dllm.core.samplers.MDLMSampler`. It reads only the current block's masks, and takes no softmax.

    Args:
        model: called as `model(x, attention_mask=...).logits`.
        tokenizer: names the mask, EOS, which pads, and BOS.
        scheduler: one of dllm's alpha schedulers, which says how many tokens each step reveals. None is linear.
    """

    model: Any
    tokenizer: Any
    scheduler: Any = None

    @torch.no_grad()
    def sample(self, inputs: Sequences, config: Any = None, **overrides: Any) -> Any:
        """Continue each prompt, in blocks that start at its end.

        `config` is an `MDLMSamplerConfig`, and keywords override its fields. The result is the tokens [B, L], padded on
        the right with EOS. With `return_dict`, it has them as `sequences`, and every state as `histories`.
        """
        settings = _merged(config, overrides)
        prompts = self._padded(inputs, settings)
        if (prompts == self._mask_id).any():
            raise ValueError(f"a prompt holds the mask, {self._mask_id}: use infill to fill in gaps")
        if settings.max_new_tokens:
            new = checks.integer("max_new_tokens", settings.max_new_tokens, 1)
        else:
            new = checks.integer("max_length", settings.max_length, prompts.shape[1] + 1) - prompts.shape[1]
        x = torch.nn.functional.pad(prompts, (0, new), value=_PADDING)
        offsets = torch.arange(x.shape[1], device=CPU) - (prompts != _PADDING).sum(1, keepdim=True)
        x[(offsets >= 0) & (offsets < new)] = self._mask_id
        return self._decode(x, offsets, new, settings)

    @torch.no_grad()
    def infill(self, inputs: Sequences, config: Any = None, **overrides: Any) -> Any:
        """Fill in each sequence's masks, in blocks that start at position 0. The rest is as for `sample`."""
        settings = _merged(config, overrides)
        x = self._padded(inputs, settings)
        return self._decode(x, torch.arange(x.shape[1], device=CPU).expand_as(x), max(x.shape[1], 1), settings)

    @property
    def _mask_id(self) -> int:
        return checks.integer("the tokenizer's mask_token_id", self.tokenizer.mask_token_id, 0)

    def _padded(self, inputs: Sequences, settings: _Config) -> Tensor:
        """[B, L] on the CPU, where the blocks and their counts are planned."""
        if settings.right_shift_logits and isinstance(inputs, list | tuple):  # The first mask needs a row before it.
            inputs = [one if len(one) else [self.tokenizer.bos_token_id] for one in inputs]  # type: ignore[assignment]
        return torch.from_numpy(devices.download(as_batch(inputs, _PADDING)))

    def _decode(self, start: Tensor, offsets: Tensor, span: int, settings: _Config) -> Tensor | _Output:
        """Blocks divide `span` positions, among which each position of `start` has its place in `offsets`."""
        block_size = settings.block_size or span
        blocks = math.ceil(span / block_size)
        steps = math.ceil(settings.steps / blocks)
        shares = [_revealed_share(self.scheduler, left, steps) for left in range(steps, 0, -1)]
        is_mask = start == self._mask_id
        is_padding = start == _PADDING
        given = ~is_mask & ~is_padding & ~_among(start, settings.cfg_keep_tokens)

        device = self.model.device
        x = start.masked_fill(is_padding, self.tokenizer.eos_token_id or 0).to(device)
        attention_mask = (~is_padding).long().to(device)
        given = given.to(device)
        histories = [x.clone()] if settings.return_dict else []
        for block in range(blocks):
            in_block = is_mask & (offsets // block_size == block)
            if not in_block.any():
                continue
            used = in_block.any(0).nonzero()
            columns = slice(int(used[0]), int(used[-1]) + 1)
            waiting = in_block[:, columns].to(device)
            for counts in _counts(in_block.sum(1), shares, settings.stochastic_transfer).to(device):
                logits = self._logits(x, attention_mask, given, columns, settings)
                drawn, kept = self._step(logits, x[:, columns], waiting, counts, settings)
                del logits  # Or they would live through the next model call.
                x[:, columns] = torch.where(kept, drawn, x[:, columns])
                waiting = waiting & ~kept
                if settings.return_dict:
                    histories.append(x.clone())
        return _Output(x, histories) if settings.return_dict else x

    def _logits(self, x: Tensor, attention_mask: Tensor, given: Tensor, columns: slice, settings: _Config) -> Tensor:
        """Those of `columns`."""
        if settings.cfg_scale:
            x = torch.cat([x, x.masked_fill(given, self._mask_id)])
            attention_mask = attention_mask.repeat(2, 1)
        logits = checks.rows("the model's logits", self.model(x, attention_mask=attention_mask).logits).to(x.device)
        if not settings.right_shift_logits:
            logits = logits[:, columns]
        elif columns.start:
            logits = logits[:, columns.start - 1 : columns.stop - 1]
        else:
            logits = torch.cat([logits[:, :1], logits[:, : columns.stop - 1]], 1)
        if not settings.cfg_scale:
            return logits
        conditional, unconditional = logits.chunk(2)
        return guided(conditional, unconditional, settings.cfg_scale)

    def _step(
        self, logits: Tensor, x: Tensor, waiting: Tensor, counts: Tensor, settings: _Config
    ) -> tuple[Tensor, Tensor]:
        """A draw for each waiting position, and which of them to keep."""

        def draw(among: Tensor, exclude: Sequence[int]) -> tuple[Tensor, Tensor]:
            rule = (settings.temperature, settings.remasking)
            return get_transfer_index(logits, *rule, among, x, counts, mask_id=self._mask_id, exclude=exclude)

        drawn, kept = draw(waiting, settings.suppress_tokens)
        if not settings.begin_suppress_tokens or settings.remasking == "random":
            return drawn, kept
        # Upstream may draw these ids, and then ranks by a softmax without them, which puts them last. A draw that is
        # none of them is distributed as one that excludes them. The others are drawn again and ranked so.
        late = waiting & _among(drawn, settings.begin_suppress_tokens)
        redrawn, kept = draw(waiting & ~late, (*settings.suppress_tokens, *settings.begin_suppress_tokens))
        shortfall = counts - kept.sum(1)
        return torch.where(late, drawn, redrawn), kept | (late & (late.cumsum(1) <= shortfall[:, None]))


def _merged(config: Any, overrides: dict[str, Any]) -> _Config:
    names = [field.name for field in dataclasses.fields(_Config)]
    if unknown := [name for name in overrides if name not in names]:
        raise TypeError(f"{unknown[0]} is not a field of MDLMSamplerConfig, which has {', '.join(names)}")
    if config is None:
        return _Config(**overrides)
    if missing := [name for name in names if not hasattr(config, name)]:
        raise TypeError(f"config must be an MDLMSamplerConfig, got a {type(config).__name__} with no {missing[0]}")
    return _Config(**{name: getattr(config, name) for name in names} | overrides)


def _among(tokens: Tensor, ids: Sequence[int]) -> Tensor:
    return torch.isin(tokens, devices.listed("the ids", list(ids), torch.int64, tokens.device))


def _revealed_share(scheduler: Any, steps_left: int, steps: int) -> float:
    """Of the masks that are left."""
    s, t = (steps_left - 1) / steps, steps_left / steps
    if scheduler is not None:
        return 1 - float(scheduler.reverse_mask_prob(s=s, t=t))
    # Upstream gets s / t by way of alpha in float32, and that error decides which way a count of k + 1/2 rounds.
    mask_rates = 1 - (1 - torch.tensor([s, t], dtype=torch.float32, device=CPU))
    return 1 - float(mask_rates[0] / mask_rates[1])


def _counts(masks: Tensor, shares: Sequence[float], stochastic: bool) -> Tensor:
    """[calls, B]: how many of its `masks` each sequence reveals in each call. It skips the steps that reveal none."""
    left = masks.double()
    by_step = []
    for share in shares[:-1]:
        count = torch.binomial(left, torch.full_like(left, share)) if stochastic else (left * share).round()
        by_step.append(count)
        left = left - count
    counts = torch.stack([*by_step, left]).long()
    empty_last = (counts == 0).byte().argsort(dim=0, stable=True)
    return counts.gather(0, empty_last)[: int((counts > 0).sum(0).max())]
