"""The reference masked diffusion model."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mdm_kernels import Facts, Generation, _files, generate, loss
from mdm_kernels._core import checks, devices
from mdm_kernels.models import _adapters, _checkpoint, _layers, _saving
from mdm_kernels.models._checkpoint import CONFIG, Source, damaged
from mdm_kernels.models._config import MDMConfig, config_from_json, config_to_json
from mdm_kernels.models._kv_cache import KeyValueCache, Stretch
from mdm_kernels.schedules import Linear, Schedule

_ROTARY_KEY = "backbone.rotary_emb.inv_freq"
_SCHEDULE_SEARCH_KEYS = ("sampling_eps_min", "sampling_eps_max")  # BD3-LM stores them, and only its training uses them.
#: No weight depends on model_length, so a config can claim any. Past this, a user must ask for the length.
_LONGEST_DEFAULT = 2**17


def default_length(room: int) -> int:
    """How many tokens an MDM writes when it is not told: all that it has room for."""
    if room > _LONGEST_DEFAULT:
        raise ValueError(
            f"the model's model_length leaves room for {room:,} tokens, too many to write by default: "
            "say how many, with --length (length= in Python)"
        )
    return room


def _warn_of_length(limit: int) -> None:
    warnings.warn(
        f"x has a sequence longer than the model's length of {limit:,} tokens. "
        "It runs, but a model is not trained for such lengths and its results may be poor",
        stacklevel=4,
    )


class MDM(nn.Module):
    """MDLM's architecture on PyTorch's own attention: a denoiser, `model(x, t) -> logits`.

    Negative ids are padding: the other positions get the logits that they would get without it. With the
    config's `block_size` it is BD3-LM: a position sees its own block and those before it, padding not counted.
    A sequence longer than `model_length`, padding aside, runs with a warning and no sliding window.
    """

    schedule: Schedule = Linear(1e-3)

    def __init__(self, config: MDMConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = _layers.Backbone(config)
        self.mask_id = config.vocab_size - 1
        self.vocab_size = config.vocab_size
        self.time_conditioning = config.time_conditioning

    @property
    def facts(self) -> Facts:
        return Facts(block_size=self.config.block_size, schedule=self.schedule, pad_id=-1)

    def forward(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        """Raw logits [B, L, V], the mask's column included, for ids x [B, L] at times t [B] in [0, 1].

        Without `time_conditioning`, t is ignored.
        """
        _layers.check_ids(x)
        self._warn_if_long(x)
        return self.backbone(x, self._sigma(x, t))

    def logits_at(self, x: Tensor, t: Tensor | None, positions: Tensor) -> Tensor:
        """Logits [B, count, V]. The last block's queries and MLP, and the output head, run on those rows alone."""
        _layers.check_positions(x, positions)
        self._warn_if_long(x)
        return self.backbone(x, self._sigma(x, t), positions.long())

    def new_cache(self, kind: str | None, rows: int, length: int) -> KeyValueCache | None:
        """What `mk.generate` calls in place of `logits_at`, for one run on `rows` sequences of `length` positions.

        With no `kind` it is exact, or None: a stored block must see no later token, no time and no dropout.
        A bidirectional model has Fast-dLLM's "prefix" and "dual", which are approximate.
        A cache holds 2 * `n_blocks` * `hidden_dim` numbers for each position, and twice that under guidance.
        """
        size = self.config.block_size
        if kind is None and (size is None or self.time_conditioning or (self.training and self.config.dropout)):
            return None
        return KeyValueCache(self._logits_of_stretch, kind, rows, length, size)

    def loss(self, x: Tensor, **options: Any) -> Tensor:
        """`mk.loss` with this model's mask. As in MDLM, the "continuous" loss stops at a mask rate of 0.999.

        A block-causal model scores all its blocks in one pass over a noisy and a clean copy. Each block has its own
        noise level, unless the model is time-conditioned. Unlike in BD3-LM, there is no search for a clipped schedule,
        and the first token is scored like any other.
        """
        _layers.check_ids(x)
        if bool((x >= self.mask_id).any()):
            raise ValueError(f"x must be clean text, with ids below the mask's ({self.mask_id}), got {int(x.max())}")
        return loss(self, x, mask_id=self.mask_id, **options)

    def generate(
        self, x: Tensor | list[Tensor] | None = None, *, samples: int = 1, length: int | None = None, **options: Any
    ) -> Generation:
        """Fill the masks in `x`, or write `samples` sequences of `length` tokens. `options` go to `mk.generate`.

        A block-causal model decodes in its own blocks, unless `options` say otherwise.
        """
        if x is None:
            length = default_length(self.config.model_length) if length is None else length
            samples = checks.integer("samples", samples, 0)
            length = checks.integer("length", length, 0)
            x = torch.full((samples, length), self.mask_id, device=self.backbone.vocab_embed.embedding.device)
        elif samples != 1 or length is not None:
            raise ValueError("pass either x, or samples and length")
        return generate(self, x, mask_id=self.mask_id, **options)

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *, revision: str | None = None) -> "MDM":
        """Load a folder or a hub name in MDLM's or BD3-LM's format, as float32 and in eval mode. No code is run.

        `revision` is a branch, a tag or a commit on the hub. The weights may be in shards. A key that config.json
        leaves out has its default, as in MDLM or BD3-LM.
        """
        return read(cls, Source.locate(name, revision))

    def save_pretrained(self, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> None:
        """Write config.json and model.safetensors. `dtype` is that of the stored weights.

        The format is BD3-LM's for a block-causal model, and otherwise MDLM's. An MDM that is already there is replaced
        only once the new one is whole, and its tokenizer stays. Any other config or weights are never replaced.
        """
        with _saving.replacing_checkpoint(folder, mdm_alone=True) as staging:
            write(self, staging, dtype)

    def logits_of_masked(self, x: Tensor, masked: Tensor, t: Tensor) -> Tensor:
        """For `mk.loss`: logits [N, V] at the N true places of `masked`, with the clean tokens of x hidden there."""
        self._warn_if_long(x)
        sigma = self._sigma(x, t)
        noisy = x.masked_fill(masked, self.mask_id)
        if self.config.block_size is None:
            return self.backbone(noisy, sigma, where=masked)[:, 0]
        context = _layers.attention_context(x, self.backbone.head_dim, self.config.block_size, copies=2)
        in_noisy_copy = torch.arange(x.shape[1], device=x.device).expand_as(x)
        return self.backbone(torch.cat([noisy, x], 1), sigma, in_noisy_copy, masked, context)[:, 0]

    def _logits_of_stretch(self, stretch: Stretch) -> Tensor:
        if stretch.key_count > self.config.model_length:
            _warn_of_length(self.config.model_length)
        cos, sin = _layers.rotations(stretch.places, self.backbone.head_dim)
        context = _layers.Context(cos, sin, stretch.visible, stretch.with_stored)
        return self.backbone(stretch.tokens, self._sigma(stretch.tokens, stretch.t), stretch.asked, context=context)

    def _warn_if_long(self, x: Tensor) -> None:
        limit = self.config.model_length
        may_be_long = x.shape[1] > limit and not (torch.compiler.is_compiling() or devices.is_capturing(x.device))
        if may_be_long and bool(((x >= 0).sum(1) > limit).any()):
            _warn_of_length(limit)

    def _sigma(self, x: Tensor, t: Tensor | None) -> Tensor:
        if not self.time_conditioning:
            return torch.zeros(1, device=x.device)
        if not isinstance(t, Tensor) or t.shape != x.shape[:1]:
            got = list(t.shape) if isinstance(t, Tensor) else t
            raise ValueError(f"this model is time-conditioned: t must be a tensor of shape [{len(x)}], got {got}")
        return -torch.log1p(-self.schedule.mask_rate(t)).float().to(x.device)


def read(cls: type[MDM], source: Source) -> MDM:
    config = config_from_json(Path(source.name, CONFIG), source.config)
    path, weights = _checkpoint.read_weights(source)
    rotary = weights.pop(_ROTARY_KEY, None)
    for key in _SCHEDULE_SEARCH_KEYS:
        weights.pop(key, None)
    if config.n_blocks > len(weights):
        raise damaged(path, f"it has too few tensors for {config.n_blocks} blocks")
    try:
        with torch.device("meta"):  # Nothing is allocated on the config's word, and torch's seed is left alone.
            model = cls(config)
    except RuntimeError:  # Too large for torch even to describe.
        raise damaged(path, "it is far smaller than the config implies") from None
    _checkpoint.check_weights(path, weights, model.state_dict())
    # No weight shows n_heads.
    if rotary is not None and rotary.shape != _layers.stored_rotary_frequencies(config).shape:
        raise damaged(path, f"{_ROTARY_KEY} does not fit the config's n_heads, {config.n_heads}")
    model.load_state_dict({key: value.to(torch.float32, copy=True) for key, value in weights.items()}, assign=True)
    _adapters.merge(model, source.adapter)
    return model.eval().requires_grad_()


def write(model: MDM, folder: Path, dtype: torch.dtype | None = None) -> None:
    weights = {key: value.to("cpu", dtype) for key, value in model.state_dict().items()}
    _saving.check_finite(weights.items())
    weights[_ROTARY_KEY] = _layers.stored_rotary_frequencies(model.config)
    _checkpoint.write_tensors(folder / _checkpoint.WEIGHTS, weights, {"format": "pt"})
    _files.write_json(folder / CONFIG, config_to_json(model.config))
