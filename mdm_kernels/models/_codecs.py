"""Text to ids and back, for each kind of tokenizer that a model may come with."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from mdm_kernels import _files
from mdm_kernels.models._checkpoint import PIECES, TOKENIZER, Source, as_damage, check_version, read_json
from mdm_kernels.models._pieces import Pieces

STANDARD_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
_GPT2 = "openai-community/gpt2"
_GPT2_WITH_MASK = 50258
_PIECES_VERSION = 1


class Codec(NamedTuple):
    """Neither function adds special tokens, and text that spells one stays text."""

    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    #: What `decode` drops between two parts of a sequence that are decoded apart.
    separator: str = ""
    #: Writes the tokenizer's files into a folder.
    save: Callable[[Path], object] = lambda folder: None
    #: What `mk.Constraint` reads.
    tokenizer: Any = None
    #: For an MDM, what a training run keeps of it: the pieces, or the text of tokenizer.json.
    stored: Any = None
    #: SentencePiece puts a space before any text. It goes before this instead, which joins no other character.
    anchor: str = ""


def of_pieces(stored: Any, vocab_size: int | None = None) -> Codec:
    if not isinstance(stored, list) or not all(isinstance(piece, str) and piece for piece in stored):
        raise ValueError("its pieces are not a list of strings")
    pieces = Pieces(stored)
    if vocab_size and len(pieces.spellings) != vocab_size - 1:
        raise ValueError(f"it has {len(pieces.spellings)} ids, and the config implies {vocab_size - 1}")

    def save(folder: Path) -> None:
        _files.write_json(folder / PIECES, {"version": _PIECES_VERSION, "pieces": stored})

    return Codec(pieces.encode, pieces.decode, "", save, pieces.spellings, stored)


def of_tokenizer_file(content: str, vocab_size: int) -> Codec:
    data = str.encode(content)
    tokenizer = tokenizers.Tokenizer.from_buffer(data)
    if tokenizer.get_vocab_size() > vocab_size:
        raise ValueError(f"it has {tokenizer.get_vocab_size()} ids, and the model {vocab_size}")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return Codec(
        lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        functools.partial(tokenizer.decode, skip_special_tokens=False),
        save=lambda folder: (folder / TOKENIZER).write_bytes(data),
        tokenizer=tokenizer,
        stored=content,
        anchor=_anchor(tokenizer),
    )


def for_mdm(source: Source, vocab_size: int) -> Codec:
    if path := source.find(PIECES):
        stored = read_json(path)
        check_version(path, stored.get("version"), _PIECES_VERSION)
        with as_damage(path):
            return of_pieces(stored.get("pieces"), vocab_size)
    path = source.find(TOKENIZER)
    if path is None and vocab_size == _GPT2_WITH_MASK:
        path = Source(_GPT2).find(TOKENIZER)
        if path is None:
            raise OSError(f"{source.name} uses GPT-2's tokenizer: go online, or copy in {_GPT2}'s {TOKENIZER}")
    if path is None:
        return _numbers(vocab_size - 1)
    with as_damage(path):
        return of_tokenizer_file(path.read_bytes().decode(), vocab_size)


def for_transformers(tokenizer: Any, control_ids: Iterable[int] = ()) -> Codec:
    """`control_ids`, such as the mask's, are kept out of text too, even if the tokenizer does not call them special."""
    encode = text_encoder(tokenizer, special_tokens(tokenizer, control_ids))
    codec = Codec(encode, tokenizer.decode, " ", tokenizer.save_pretrained, tokenizer, anchor=_anchor(tokenizer))
    if type(tokenizer).__name__.startswith("Esm"):  # Its own decoding puts a space between residues.
        return codec._replace(
            encode=functools.partial(_residues, tokenizer),
            decode=lambda ids: "".join(tokenizer.convert_ids_to_tokens(ids)),
            separator="",
        )
    verbatim = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    if verbatim(encode(" a")) == " a":
        return codec._replace(decode=verbatim, separator="")
    return codec._replace(decode=verbatim) if codec.anchor else codec


def _anchor(tokenizer: Any) -> str:
    return "\U000f0000" if "▁a" in tokenizer.get_vocab() else ""


def is_for_proteins(tokenizer: Any) -> bool:
    """DNA models, such as the Nucleotide Transformer, have ESM's tokenizer too."""
    return type(tokenizer).__name__.startswith("Esm") and tokenizer.get_vocab().keys() >= set(STANDARD_RESIDUES)


def special_tokens(tokenizer: Any, control_ids: Iterable[int] = ()) -> dict[str, int]:
    """By spelling. An ordinary word is none, even if it is among `control_ids`."""
    wanted = {*tokenizer.all_special_ids, *control_ids}
    added = tokenizer.added_tokens_decoder.items()
    return {token.content: index for index, token in added if token.content and (token.special or index in wanted)}


def special_ids(tokenizer: Any) -> set[int]:
    return {*tokenizer.all_special_ids, *special_tokens(tokenizer).values()}


def any_of(spellings: Collection[str]) -> str:
    """A pattern for the longest that matches."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def tokenize(tokenizer: Any, text: str, *, specials_are_text: bool = True) -> list[int]:
    return tokenizer(text, add_special_tokens=False, split_special_tokens=specials_are_text, verbose=False)["input_ids"]


def text_encoder(tokenizer: Any, reserved: dict[str, int]) -> Callable[[str], list[int]]:
    """An encoder for which the spelling of a `reserved` token is text."""
    reserved_ids = set(reserved.values())

    def encode(text: str) -> list[int]:
        ids = tokenize(tokenizer, text)
        if reserved_ids.isdisjoint(ids):
            return ids
        # An added token that is not marked special is matched whatever we ask, as SDAR's mask is. So it is cut in two.
        found = {spelling for spelling, index in reserved.items() if index in ids}
        cuts = [0, *(match.start() + 1 for match in re.finditer(f"(?={any_of(found)})", text)), len(text)]
        return [token for start, end in itertools.pairwise(cuts) for token in tokenize(tokenizer, text[start:end])]

    return encode


def _residues(tokenizer: Any, text: str) -> list[int]:
    # ESM's residues are registered as special tokens would be, and must still be split apart.
    ids = tokenize(tokenizer, text, specials_are_text=False)
    if not set(ids).isdisjoint(tokenizer.all_special_ids):
        raise ValueError("this is a protein model: write residues as capital letters, such as MKTAYIAK")
    return ids


def _numbers(count: int) -> Codec:
    """For a checkpoint with no tokenizer: its text is the ids themselves."""

    def encode(text: str) -> list[int]:
        if not all(word.isdecimal() and int(word) < count for word in text.split()):
            raise ValueError(f"this checkpoint has no tokenizer: write ids from 0 to {count - 1}, with spaces between")
        return [int(word) for word in text.split()]

    return Codec(encode, lambda ids: " ".join(map(str, ids)), " ")
