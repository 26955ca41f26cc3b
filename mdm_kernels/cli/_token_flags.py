"""The flags that name tokens: which may be drawn, which are favoured, and which end a sequence."""

import argparse
import math
from typing import Any

import torch

from mdm_kernels.cli import _proteins
from mdm_kernels.models import TextModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tokens (each is an id, or one token's text; the flags repeat)").add_argument
    add("--exclude", action="append", metavar="TOKEN", help="never draw this")
    add("--allow", action="extend", nargs="+", metavar="TOKEN", help="draw only these, and the model's own stop tokens")
    add("--standard-residues", action="store_true", help="for a protein model: --allow the 20 standard amino acids")
    add("--bias", action="extend", nargs="+", type=_bias, metavar="TOKEN=NUMBER", help="add the number to its logit")
    add(
        "--stop", action="extend", nargs="+", metavar="TOKEN", help="end a sequence here, as well as at the model's own"
    )
    add("--no-default-stop", action="store_true", help="go on past the model's own stop tokens")


def options(args: argparse.Namespace, model: TextModel) -> dict[str, Any]:
    """The keywords `exclude`, `allowed`, `bias` and `stop`."""
    excluded = [token_id(model, "--exclude", word) for word in args.exclude or ()]
    chooser = _Chooser(model, excluded)
    chosen: dict[str, Any] = {"exclude": excluded}
    if args.allow or args.standard_residues:
        allowed = [chooser.drawable_id("--allow", word) for word in args.allow or ()]
        if args.standard_residues:
            allowed += _proteins.standard_ids(model)
        chosen["allowed"] = chooser.allow_only(allowed, default_stop(args, model)).to(model.device)
    if not chooser.drawable.any():
        raise ValueError("--exclude leaves no token to draw")
    if args.bias:
        chosen["bias"] = _bias_row(args.bias, chooser).to(model.device)
    chosen["stop"] = [*default_stop(args, model), *(chooser.drawable_id("--stop", word) for word in args.stop or ())]
    return chosen


def default_stop(args: argparse.Namespace, model: TextModel) -> tuple[int, ...]:
    """The model's own stop ids that are in force. They mark the end, and are no part of the text."""
    return () if args.no_default_stop else tuple(model.defaults.get("stop", ()))


def text_of(
    args: argparse.Namespace, model: TextModel, ids: list[int], order: list[int] | None = None, mask: str = "[MASK]"
) -> str:
    """Without the model's own stop tokens, but for those that `order` shows were given."""
    marks = default_stop(args, model)
    steps = zip(ids, order or [0] * len(ids), strict=True)
    return model.decode((token for token, step in steps if step < 0 or token not in marks), mask=mask)


def token_id(model: TextModel, flag: str, word: str) -> int:
    if word.isdecimal():
        if int(word) >= model.vocab_size:
            raise ValueError(f"{flag} {word} is past the model's last id, {model.vocab_size - 1}")
        return int(word)
    tokenizer = getattr(model.denoiser, "tokenizer", None)
    try:
        ids = model.encode(word)
        problem = f"{word!r} is {len(ids)} tokens: {ids}"
    except ValueError as error:
        ids = []
        problem = f"{word!r} is neither: {error}"
    if len(ids) != 1 and tokenizer is not None and word in tokenizer.get_added_vocab():
        ids = [tokenizer.get_added_vocab()[word]]  # In a prompt, its spelling would stay text.
    if len(ids) != 1:
        raise ValueError(f"{flag} takes an id or one token's text, and {problem}")
    if ids[0] >= model.vocab_size:
        raise ValueError(f"{flag} {word} is past the model's last id, {model.vocab_size - 1}")
    return ids[0]


class _Chooser:
    """Refuses a token that a flag could have no effect on, and says what rules it out."""

    def __init__(self, model: TextModel, excluded: list[int]) -> None:
        self._model = model
        self._excluded = set(excluded)
        self._never = {model.mask_id, *model.exclude}
        self.drawable = torch.ones(model.vocab_size, dtype=torch.bool)
        self.drawable[[token for token in self._never | self._excluded if token < model.vocab_size]] = False

    def allow_only(self, ids: list[int], stop: tuple[int, ...]) -> torch.Tensor:
        if not self.drawable[ids].any():
            raise ValueError("--exclude takes away every allowed token, which leaves none to draw")
        allowed = torch.zeros_like(self.drawable)
        allowed[[*ids, *stop]] = True
        self.drawable &= allowed
        return allowed

    def drawable_id(self, flag: str, word: str) -> int:
        token = token_id(self._model, flag, word)
        tokenizer = getattr(self._model.denoiser, "tokenizer", None)
        if tokenizer is not None and token == tokenizer.unk_token_id and word not in (str(token), tokenizer.unk_token):
            raise ValueError(f"{flag} {word!r} is not in the vocabulary of {self._model.name}")
        if token in self._never:
            raise ValueError(f"{flag} {word!r} is id {token}, which {self._model.name} never draws")
        if token in self._excluded:
            raise ValueError(f"{flag} {word!r} contradicts --exclude, which has the same token")
        if not self.drawable[token]:
            raise ValueError(f"{flag} {word!r} is not among the allowed tokens: add it with --allow")
        return token


def _bias_row(pairs: list[tuple[str, float]], chooser: _Chooser) -> torch.Tensor:
    amounts: dict[int, float] = {}
    for word, amount in pairs:
        earlier = amounts.setdefault(chooser.drawable_id("--bias", word), amount)
        if earlier != amount:
            raise ValueError(f"--bias gives {word!r} both {earlier:g} and {amount:g}")
    row = torch.zeros(len(chooser.drawable), dtype=torch.float32)  # MPS has no float64.
    row[list(amounts)] = torch.tensor(list(amounts.values()), dtype=row.dtype)
    return row


def _bias(word: str) -> tuple[str, float]:
    token, _, number = word.rpartition("=")
    try:
        amount = float(number)
    except ValueError:
        amount = math.nan
    if not token or not abs(amount) <= torch.finfo(torch.float32).max:
        raise argparse.ArgumentTypeError(f"expected a token, = and a finite number, such as A=-2.5, got {word!r}")
    return token, amount
