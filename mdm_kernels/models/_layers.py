"""MDLM's diffusion transformer. Attribute names are the keys of its checkpoints."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mdm_kernels._core import devices
from mdm_kernels.models._config import MDMConfig

_TIME_FEATURES = 256
_LONGEST_PERIOD = 10_000
_SHORT_SEQUENCE = 128

#: `(layer, key, value)`, each [b, heads, W, width] and after any rotation, to the two of [b, heads, K, width].
WithStored = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Context(NamedTuple):
    """What every block's attention shares in one call."""

    cos: Tensor  # [B or 1, L, head_dim]
    sin: Tensor  # The same, with its first half negated.
    visible: Tensor | None  # [B or 1, 1, L or 1, keys]: the keys that each query sees. None is all.
    with_stored: WithStored | None = None


def check_ids(x: Tensor) -> None:
    if x.ndim != 2 or x.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"x must be int64 or int32 ids of shape [B, L], got {x.dtype} of shape {list(x.shape)}")


def check_positions(x: Tensor, positions: Tensor) -> None:
    check_ids(x)
    if positions.ndim != 2 or len(positions) != len(x):
        raise ValueError(f"positions must have shape [{len(x)}, count], got {list(positions.shape)}")


def longest(lengths: Tensor, most: int, limit: int) -> int:
    """The columns that rows of these `lengths` need, none being above `most`. A result past `limit` is exact.

    A GPU gets `most` columns, and the host waits for it only if those are too many. A CUDA graph cannot wait, and is
    recorded after an ordinary call on the same shapes.
    """
    if len(lengths) and (devices.can_look_at(lengths) or (most > limit and not devices.is_capturing(lengths.device))):
        return int(lengths.max())
    return min(most, limit)


def take_rows(values: Tensor, positions: Tensor) -> Tensor:
    """values [B or 1, L, D] at positions [B, count] -> [B, count, D]."""
    return values.expand(len(positions), -1, -1).gather(1, positions[..., None].expand(-1, -1, values.shape[-1]))


def in_parts(run: Callable[[Any], Tensor], parts: list[Any], count: int) -> Tensor:
    """`run(rows)` for each index in `parts`, which share out `count` rows. `torch.cat` would hold the results twice."""
    whole = run(parts[0])
    if len(parts) > 1:
        first, whole = whole, whole.new_empty(count, *whole.shape[1:])
        whole[parts[0]] = first
        del first
    for rows in parts[1:]:
        whole[rows] = run(rows)
    return whole


def _frequencies(count: int, device: torch.device | None = None) -> Tensor:
    return torch.exp(-math.log(_LONGEST_PERIOD) / count * torch.arange(count, dtype=torch.float32, device=device))


def rotations(places: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """A context's `cos` and `sin`."""
    # Computed afresh in float32: a buffer would be rounded by model.half(), and the angles with it.
    angles = places[..., None] * _frequencies(head_dim // 2, places.device)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def attention_context(x: Tensor, head_dim: int, block_size: int | None, copies: int = 1) -> Context:
    """Two `copies` are a noisy one of x and then a clean one. A block sees itself, and the clean ones before it."""
    real = x >= 0
    length = x.shape[1]
    # An attention mask rules out the fastest kernels, so it is left out where a look at the ids is free.
    if devices.can_look_at(x) and real.all():
        places, visible = torch.arange(length, device=x.device).repeat(1, copies), None
    else:
        places, visible = (real.cumsum(1) - 1).repeat(1, copies), real.repeat(1, copies)[:, None, None]
    if block_size is not None:
        # Padding on the left sees the first block, and so stays finite.
        key = places.clamp(min=0)[:, None, None] // block_size
        is_clean = torch.arange(copies * length, device=x.device) >= (copies - 1) * length
        in_blocks = torch.where(key == key.mT, is_clean == is_clean[:, None], (key < key.mT) & is_clean)
        visible = in_blocks if visible is None else in_blocks & visible
    return Context(*rotations(places, head_dim), visible)


def stored_rotary_frequencies(config: MDMConfig) -> Tensor:
    """The constant that MDLM's checkpoints carry, and that its own loader expects."""
    return _frequencies(config.hidden_dim // config.n_heads // 2)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos[:, :, None].to(heads.dtype), sin[:, :, None].to(heads.dtype)
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


def _attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    if query.requires_grad and query.is_cpu and visible is None and key.shape[2] <= _SHORT_SEQUENCE:
        # On short sequences the fused CPU kernel's backward pass costs several times these two products'.
        return (query * query.shape[-1] ** -0.5 @ key.contiguous().mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, visible)


class _ModulatedNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        gain, shift = self.weight * (1 + scale.to(self.weight.dtype)), shift.to(self.weight.dtype)
        if len(shift) == 1:  # One condition for the whole batch folds into the norm, which saves a pass.
            return F.layer_norm(hidden, self.weight.shape, gain.flatten(), shift.flatten())
        return torch.addcmul(shift, F.layer_norm(hidden, self.weight.shape), gain)


class _Embedding(nn.Module):
    def __init__(self, config: MDMConfig) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(config.vocab_size, config.hidden_dim))

    def forward(self, x: Tensor) -> Tensor:
        return F.embedding(x.clamp(min=0), self.embedding)


class _SigmaMap(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(_TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())

    def forward(self, sigma: Tensor, dtype: torch.dtype) -> Tensor:
        angles = sigma[:, None, None] * _frequencies(_TIME_FEATURES // 2, sigma.device)
        return self.mlp(torch.cat([angles.cos(), angles.sin()], -1).to(dtype))


class Block(nn.Module):
    """Its halves are separate, so that the last block can drop unwanted rows between them."""

    def __init__(self, config: MDMConfig, layer: int) -> None:
        super().__init__()
        width = config.hidden_dim
        self.layer = layer
        self.n_heads = config.n_heads
        self.norm1, self.norm2 = _ModulatedNorm(width), _ModulatedNorm(width)
        self.attn_qkv = nn.Linear(width, 3 * width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        expand, contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(expand, nn.GELU(approximate="tanh"), contract)
        self.dropout = nn.Dropout(config.dropout)
        self.adaLN_modulation = nn.Linear(config.cond_dim, 6 * width)
        # A new block is the identity. Its gates start open and its outputs at zero, so it learns from the first step.
        for zeroed in (self.attn_out.weight, *contract.parameters(), *self.adaLN_modulation.parameters()):
            nn.init.zeros_(zeroed)
        nn.init.ones_(self.adaLN_modulation.bias.view(2, 3, width)[:, 2])
        if not self.norm1.weight.is_meta:
            self._favor_neighbors()

    @torch.no_grad()
    def _favor_neighbors(self) -> None:
        """Start each head looking at a nearby position: -1, +1, -2, +2 and so on.

        A masked position knows nothing until it finds its neighbors, and training idles at the unigram loss until then.
        The shift gives every row a common direction; queries and keys map it to vectors that align at the offset.
        """
        width = len(self.norm1.weight)
        frequencies = _frequencies(width // self.n_heads // 2)
        head = torch.arange(self.n_heads)[:, None]
        angles = (head // 2 % 2 + 1) * (1 - 2 * (head % 2)) * frequencies
        size = (1.5 * (width // self.n_heads) ** 0.5) ** 0.5 * (frequencies > 0.05)
        query = torch.cat([size, 0 * size]).repeat(self.n_heads)
        key = torch.cat([size * angles.cos(), size * angles.sin()], -1).flatten()
        common = torch.randn(width).sign() / 2
        self.adaLN_modulation.bias[:width] = common
        self.attn_qkv.weight[: 2 * width] += torch.outer(torch.cat([query, key]), common / common.square().sum())

    def attend(self, hidden: Tensor, modulation: Tensor, context: Context, positions: Tensor | None = None) -> Tensor:
        """The attention half. With `positions`, only those rows ask queries and only they are returned."""
        shift, scale, gate = modulation.chunk(6, -1)[:3]
        normed = self.norm1(hidden, shift, scale)
        cos, sin, visible = context.cos, context.sin, context.visible
        if positions is None:
            query, key, value = self.attn_qkv(normed).chunk(3, -1)
        else:
            width = hidden.shape[-1]
            query = F.linear(take_rows(normed, positions), self.attn_qkv.weight[:width])
            key, value = F.linear(normed, self.attn_qkv.weight[width:]).chunk(2, -1)
            hidden, cos, sin = (take_rows(rows, positions) for rows in (hidden, cos, sin))
            if visible is not None and visible.shape[2] > 1:
                visible = take_rows(visible[:, 0], positions)[:, None]
        query, key, value = (part.unflatten(-1, (self.n_heads, -1)) for part in (query, key, value))
        query, key = _rotate(query, cos, sin), _rotate(key, context.cos, context.sin)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        if context.with_stored is not None:
            key, value = context.with_stored(self.layer, key, value)
        mixed = _attention(query, key, value, visible)
        return hidden + gate * self.dropout(self.attn_out(mixed.transpose(1, 2).flatten(2)))

    def feed_forward(self, hidden: Tensor, modulation: Tensor) -> Tensor:
        shift, scale, gate = modulation.chunk(6, -1)[3:]
        return hidden + gate * self.dropout(self.mlp(self.norm2(hidden, shift, scale)))


class _OutputLayer(nn.Module):
    def __init__(self, config: MDMConfig) -> None:
        super().__init__()
        self.norm_final = _ModulatedNorm(config.hidden_dim)
        self.linear = nn.Linear(config.hidden_dim, config.vocab_size)
        self.adaLN_modulation = nn.Linear(config.cond_dim, 2 * config.hidden_dim)
        for zeroed in (*self.linear.parameters(), *self.adaLN_modulation.parameters()):
            nn.init.zeros_(zeroed)

    def forward(self, hidden: Tensor, modulation: Tensor) -> Tensor:
        return self.linear(self.norm_final(hidden, *modulation.chunk(2, -1)))


class Backbone(nn.Module):
    def __init__(self, config: MDMConfig) -> None:
        super().__init__()
        self.head_dim = config.hidden_dim // config.n_heads
        self.block_size = config.block_size
        self.vocab_embed = _Embedding(config)
        self.sigma_map = _SigmaMap(config.cond_dim)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_blocks))
        self.output_layer = _OutputLayer(config)

    def forward(
        self,
        x: Tensor,
        sigma: Tensor,
        positions: Tensor | None = None,
        where: Tensor | None = None,
        context: Context | None = None,
    ) -> Tensor:
        """Logits [B, L, V]; or [B, count, V] at `positions`; or [N, 1, V] at the N true places of `where` [B, L].

        `sigma` is [B], or [1] for the whole batch. With `positions`, `where` is [B, count] and chooses among them.
        """
        hidden = self.vocab_embed(x)
        condition = self.sigma_map(sigma, hidden.dtype)
        if context is None:
            context = attention_context(x, self.head_dim, self.block_size)
        blocks: list[Block] = list(self.blocks)  # type: ignore[arg-type]
        for block in blocks[:-1]:
            modulation = block.adaLN_modulation(condition)
            hidden = block.feed_forward(block.attend(hidden, modulation, context), modulation)
        modulation, final = blocks[-1].adaLN_modulation(condition), self.output_layer.adaLN_modulation(condition)
        hidden = blocks[-1].attend(hidden, modulation, context, positions)
        if where is not None:
            sequence, place = where.nonzero(as_tuple=True)
            hidden = hidden.flatten(0, 1).index_select(0, sequence * where.shape[1] + place)[:, None]
            if len(sigma) > 1:
                modulation, final = modulation.index_select(0, sequence), final.index_select(0, sequence)
        return self.output_layer(blocks[-1].feed_forward(hidden, modulation), final)
