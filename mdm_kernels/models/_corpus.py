"""A text as training and validation windows of tokens."""

import torch
from torch import Tensor

from mdm_kernels.models._codecs import Codec


def split_text(text: str, validation_fraction: float) -> tuple[str, str]:
    """Hold out the end of the text, from a line start if one is near."""
    cut = round(len(text) * (1 - validation_fraction))
    line_start = text.rfind("\n", max(0, 2 * cut - len(text)), cut) + 1
    return text[: line_start or cut], text[line_start or cut :]


class Corpus:
    def __init__(
        self, training: str, validation: str, codec: Codec, mask_id: int, length: int, align_lines: bool
    ) -> None:
        self._length = length
        self.tokens, held_out = (torch.tensor(codec.encode(text), dtype=torch.int32) for text in (training, validation))
        if mask_id in self.tokens or mask_id in held_out:
            spelling = codec.decode([mask_id])
            raise ValueError(f"the text holds {spelling!r}, which the tokenizer reads as the model's mask: take it out")
        if len(self.tokens) < length:
            raise ValueError(
                f"the text gives {len(self.tokens)} training tokens, fewer than --length {length}: "
                "give more text or a shorter length"
            )
        self._line_starts = None
        if align_lines:
            starts = _line_starts(self.tokens, codec)
            self._line_starts = starts[starts <= len(self.tokens) - length]
            if len(self._line_starts) < 2:
                raise ValueError("--align-lines needs a text of many lines")
        if not len(held_out):
            raise ValueError("no text is left for validation: give more text or a larger --validation-fraction")
        windows, end = [], 0
        for start in _line_starts(held_out, codec).tolist() if align_lines else range(0, len(held_out), length):
            if start >= end:
                end = start + length
                windows.append(held_out[start:end])
        self.validation = torch.nn.utils.rnn.pad_sequence(windows, batch_first=True, padding_value=-1).long()
        counts = torch.bincount(self.tokens, minlength=mask_id).double() + 1
        self.unigram_logprobs = (counts / counts.sum()).log()
        #: Cross-entropy per validation token under the training tokens' add-one frequencies.
        self.unigram_nats = -float(self.unigram_logprobs[self.validation[self.validation >= 0]].mean())

    def batch(self, size: int, generator: torch.Generator) -> Tensor:
        if self._line_starts is None:
            starts = torch.randint(len(self.tokens) - self._length + 1, (size,), generator=generator)
        else:
            starts = self._line_starts[torch.randint(len(self._line_starts), (size,), generator=generator)]
        return self.tokens[starts[:, None] + torch.arange(self._length)].long()


def _line_starts(tokens: Tensor, codec: Codec) -> Tensor:
    """A tokenizer that is not ours may have several tokens that end a line."""
    ends = [token for token in tokens.unique().tolist() if codec.decode([token]).endswith("\n")]
    ends_line = torch.isin(tokens[:-1], tokens.new_tensor(ends))
    return torch.nn.functional.pad(ends_line, (1, 0), value=True).nonzero()[:, 0]
