"""What every network of `transformers` needs to be a denoiser: no padding in sight, and a head on few rows."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mdm_kernels.models._layers import check_ids, check_positions, in_parts, longest, take_rows
from mdm_kernels.models._pretrained import built_in

#: The most logits that a head makes at a time, if it has to run on every row: 128 MiB in float32.
CHUNK_LOGITS = 2**25
NO_LIMIT = 2**31 - 1
#: A causal mixture of experts rounds an earlier position differently when a later token takes another expert.
_CAUSAL_SHARE = 1e-4
#: The modules that take each architecture's last hidden state to its logits, one row at a time.
#: These architectures are also known to hide padding behind the attention mask.
_HEADS = {
    "AlbertForMaskedLM": ("predictions",),
    "BertForMaskedLM": ("cls",),
    "CamembertForMaskedLM": ("lm_head",),
    "DistilBertForMaskedLM": ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
    "ElectraForMaskedLM": ("generator_predictions", "generator_lm_head"),
    "EsmForMaskedLM": ("lm_head",),
    "MPNetForMaskedLM": ("lm_head",),
    "ModernBertForMaskedLM": ("head", "decoder"),
    "RobertaForMaskedLM": ("lm_head",),
    "XLMRobertaForMaskedLM": ("lm_head",),
}


class _ReachedHead(Exception):
    """Ends a forward pass whose hidden states have been taken."""


class Wrapper(nn.Module):
    """`model(x, t) -> logits`, where negative ids are padding."""

    time_conditioning = False
    vocab_size: int
    max_length: int
    _frame_length = 0  # The tokens that a subclass adds to each sequence.

    def __init__(self, model: Any, tokenizer: Any, mask_id: int) -> None:
        super().__init__()
        self.model = model
        self.tokenizer = tokenizer
        self.mask_id = mask_id
        self.eval()
        self._is_built_in = type(model).__module__.startswith("transformers.")
        self._is_encoder = type(model).__name__ in built_in("AutoModelForMaskedLM").values()
        self._head = _HEADS.get(type(model).__name__, ()) if self._is_built_in else ()
        self._separable: bool | None = None

    def forward(self, x: Tensor, t: Tensor | None = None) -> Tensor:
        """Logits [B, L, V] for ids x [B, L]. The time is ignored."""
        check_ids(x)
        return self.logits_at(x, t, torch.arange(x.shape[1], device=x.device).expand_as(x))

    def logits_at(self, x: Tensor, t: Tensor | None, positions: Tensor) -> Tensor:
        """Logits [B, count, V]. The head runs on those rows alone, unless it cannot be parted from the network."""
        check_positions(x, positions)
        if not positions.numel():
            return x.new_zeros(*positions.shape, self.vocab_size, dtype=self.model.dtype)
        return self._logits_padded(x.long(), positions.long())

    def _logits_padded(self, x: Tensor, positions: Tensor) -> Tensor:
        real = x >= 0
        lengths = real.sum(1)
        width = max(longest(lengths, x.shape[1], self.max_length + self._frame_length), 1)
        self._check_length(width - self._frame_length)
        padding_last = (~real).byte().argsort(dim=1, stable=True)
        ids = x.gather(1, padding_last[:, :width]).clamp(min=0)
        asked = (real.cumsum(1) - 1).clamp(min=0).gather(1, positions)
        # A row of padding alone joins the longest: some networks fail on a very short input.
        return self._logits_packed(ids, lengths.where(lengths > 0, width), asked)

    def _logits_packed(self, ids: Tensor, lengths: Tensor, asked: Tensor) -> Tensor:
        """Each row of `ids` has its padding last."""
        if self._head:
            attended = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
            rows = take_rows(self.model.base_model(input_ids=ids, attention_mask=attended.long())[0], asked)
            for name in self._head:
                rows = getattr(self.model, name)(rows)
            return rows

        def unpadded(rows: Tensor) -> Tensor:
            return self._logits(self._plain_inputs(ids[rows, : lengths[rows[0]]]), asked[rows])

        # Convolutions, pooling and Fourier mixing read padding despite an attention mask. This is a host sync.
        return in_parts(unpadded, [(lengths == length).nonzero()[:, 0] for length in lengths.unique()], len(ids))

    def _plain_inputs(self, ids: Tensor) -> dict[str, Any]:
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _logits(self, inputs: dict[str, Any], asked: Tensor) -> Tensor:
        """Of `model(**inputs)`. A head that is not separable runs on every row, of a few sequences at a time."""
        if self._separable is None:
            self._separable = self._is_separable(_some(inputs, slice(1)))
        if self._separable:
            layer = self.model.get_output_embeddings()
            with _inputs_of(layer, stop=True) as hidden, contextlib.suppress(_ReachedHead):
                self.model(**inputs)
            return layer(take_rows(hidden[0], asked))
        step = max(CHUNK_LOGITS // (self.vocab_size * inputs["input_ids"].shape[1]), 1)
        chunks = [slice(start, start + step) for start in range(0, len(asked), step)]
        return in_parts(
            lambda rows: take_rows(self.model(**_some(inputs, rows)).logits, asked[rows]), chunks, len(asked)
        )

    @torch.no_grad()
    def _is_separable(self, inputs: dict[str, Any]) -> bool:
        """Whether the logits are just what the output layer makes of each row, with no cap or scale after it."""
        layer = getattr(self.model, "get_output_embeddings", lambda: None)()
        if not isinstance(layer, nn.Linear):
            return False
        with _inputs_of(layer, stop=False) as hidden:
            logits = self.model(**inputs).logits
        if len(hidden) != 1 or hidden[0].shape[:-1] != inputs["input_ids"].shape:
            return False
        return torch.equal(layer(hidden[0]).to(logits.dtype), logits)

    def _check_length(self, length: int) -> None:
        if length > self.max_length:
            raise ValueError(f"x has a sequence of {length} tokens; this model takes {self.max_length}")

    def _probe(self, word: int) -> Tensor:
        """Ids [3, 4]: a word and three masks; the same with the word third too; and with it fourth."""
        choices = torch.tensor([[1, 0, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1]])
        return torch.where(choices > 0, word, self.mask_id).to(self.model.device)

    @torch.no_grad()
    def _reads_left_to_right(self, probe: Tensor) -> bool:
        """Whether a token changes the logits after it and not those before it."""
        config = self.model.config
        if any(getattr(config, flag, False) for flag in ("is_encoder_decoder", "is_decoder")):
            return True
        if self._is_built_in and self._is_encoder:  # Not run: a short input changes BigBird's attention for good.
            return any(getattr(config, flag, False) for flag in ("causal", "is_causal"))
        # A name settles nothing else, as diffusion models are often causal classes with the mask taken out.
        try:
            first, second, _ = self.model(**self._plain_inputs(probe)).logits.float().nan_to_num()
            return distance(first[:2], second[:2]) < _CAUSAL_SHARE * distance(first[3], second[3])
        except Exception:  # It may run only on a device to which it has not been moved yet.
            return self._is_built_in and getattr(config, "is_causal", True)


def distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().max())


def _some(inputs: dict[str, Any], rows: slice) -> dict[str, Any]:
    return {name: value[rows] if isinstance(value, Tensor) else value for name, value in inputs.items()}


@contextlib.contextmanager
def _inputs_of(layer: nn.Module, *, stop: bool) -> Iterator[list[Tensor]]:
    """Collect what `layer` is given. The model's own forward pass gets there, so no family's body is spelled out."""
    seen: list[Tensor] = []
    thread = threading.get_ident()

    def note(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread and arguments:  # Another thread may be running the same model.
            seen.append(arguments[0])
            if stop:
                raise _ReachedHead

    with layer.register_forward_pre_hook(note):
        yield seen
