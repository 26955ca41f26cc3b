"""The tokenizer of the checkpoints that we train: a list of pieces, applied by longest match."""

import collections
import concurrent.futures
import threading
from collections.abc import Callable, Iterable, Sequence

import tokenizers

BYTES = 256
_LONGEST_WORD = 256  # Merging is quadratic in a word's length, so a longer run, such as DNA, is cut into words.
_WORD = rf" ?\w{{1,{_LONGEST_WORD}}}| ?[^\s\w]{{1,{_LONGEST_WORD}}}|\s"
_LONGEST_PIECE = 24
_COUNTED_AT_ONCE = 2**20
_MATCHED_AT_ONCE = 2**16


class Pieces:
    """Ids 0 to 255 are UTF-8 bytes, so any text survives a round trip. The pieces follow, in order."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self.spellings = [bytes([byte]) for byte in range(BYTES)] + [piece.encode() for piece in pieces]
        # The library takes the longest of its added tokens at each place. In Latin-1, a character is a byte.
        ids = {spelling.decode("latin-1"): index for index, spelling in enumerate(self.spellings)}
        ids |= {chr(byte): byte for byte in range(BYTES)}
        self._matcher = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
        self._matcher.add_tokens([spelling for spelling in ids if len(spelling) > 1])
        self._longest = max(map(len, ids))

    def encode(self, text: str) -> list[int]:
        """A part at a time, as the library holds hundreds of bytes for each token."""
        data = text.encode().decode("latin-1")
        ids = []
        start = 0
        while start < len(data):
            end = start + _MATCHED_AT_ONCE
            for token in self._matcher.encode(data[start : end + self._longest]).ids:
                if start >= end:  # From here on, a piece may have been cut short.
                    break
                ids.append(token)
                start += len(self.spellings[token])
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.spellings[index] for index in ids).decode(errors="replace")


def learn(text: str, size: int) -> list[str]:
    """The pieces for at most `size` ids, bytes included, by byte-pair merges within words."""
    room = size - BYTES
    counts: collections.Counter[str] = collections.Counter()
    for start in range(0, len(text), _COUNTED_AT_ONCE):  # Ctrl-C is heard between the parts.
        counts.update(text[start : start + _COUNTED_AT_ONCE])
    wide = [character for character, _ in counts.most_common() if not character.isascii()][: room // 2]
    alphabet = [chr(byte) for byte in range(128)] + wide
    learner = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="\0"))
    learner.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_WORD), "isolated")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=128 + room,
        min_frequency=2,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        max_token_length=_LONGEST_PIECE,
        show_progress=False,
    )
    _run_interruptibly(lambda: learner.train_from_iterator(text.splitlines(keepends=True), trainer))
    vocabulary = learner.get_vocab()
    return [piece for piece in sorted(vocabulary, key=vocabulary.__getitem__) if len(piece.encode()) > 1][:room]


def _run_interruptibly(work: Callable[[], object]) -> None:
    """Native code does not hear Ctrl-C, so it runs in a thread that the process need not wait for."""
    outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # A Rust panic is no Exception.
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not outcome.done():
        concurrent.futures.wait([outcome], timeout=0.1)  # A signal that another thread received ends no wait.
    outcome.result()
