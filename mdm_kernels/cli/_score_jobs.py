"""The two things that `score` scores: a text, and questions. Each becomes passages, and reports on their bounds."""

import bisect
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any, Protocol

from mdm_kernels.analysis import _passages
from mdm_kernels.analysis._passages import Bound, Passage
from mdm_kernels.cli._questions import Question
from mdm_kernels.models import TextModel

Record = dict[str, Any]

_Z95 = 1.96


class Job(Protocol):
    """Methods take the bounds that are known so far, which are those of the first passages."""

    passages: list[Passage]
    places: list[str]  # The words that locate each passage in an error.
    seeds: list[int]

    def news(self, bounds: Sequence[Bound], count: int) -> list[str]:
        """The lines to print once the first `count` bounds are known."""

    def results(self, bounds: Sequence[Bound]) -> Record:
        """For the results file."""

    def summary(self, bounds: Sequence[Bound]) -> list[str]:
        """The last lines to print."""


class TextJob:
    def __init__(self, model: TextModel, text: str, name: str, *, length: int, context: int, seed: int) -> None:
        self._ids = _encoded_text(model, text, name)
        self._bytes = len(text.encode())
        self.passages = _passages.windows(self._ids, length, context)
        self.places = [f"{name}, window {index + 1}" for index in range(len(self.passages))]
        self.seeds = [_passages.derived_seed(seed, index) for index in range(len(self.passages))]

    def news(self, bounds: Sequence[Bound], count: int) -> list[str]:
        return []

    def results(self, bounds: Sequence[Bound]) -> Record:
        tokens = sum(len(passage.scored) for passage in self.passages[: len(bounds)])
        loss = -math.fsum(bound.nats for bound in bounds)
        stderr = math.sqrt(math.fsum(bound.stderr**2 for bound in bounds))  # Each window has masks of its own.
        units = {"nats_per_token": tokens, "bits_per_token": tokens * math.log(2)}
        if tokens == len(self._ids):
            units["bits_per_byte"] = self._bytes * math.log(2)
        return {"tokens": tokens, **{name: _interval(loss / size, stderr / size) for name, size in units.items()}}

    def summary(self, bounds: Sequence[Bound]) -> list[str]:
        results = self.results(bounds)
        tokens = results.pop("tokens")
        part = f"{tokens:,}" if tokens == len(self._ids) else f"the first {tokens:,} of {len(self._ids):,}"
        rows = [(name.replace("_", " "), _shown(interval, ".3f")) for name, interval in results.items()]
        perplexity = {
            end: math.exp(nats) if nats < 700 else math.inf for end, nats in results["nats_per_token"].items()
        }
        rows.append(("perplexity", _shown(perplexity, ".1f")))
        return [f"upper bounds for {part} tokens, with 95% intervals", *(f"{name:16}{value}" for name, value in rows)]


class QuestionsJob:
    def __init__(
        self, model: TextModel, questions: list[Question], name: str, *, separator: str, per_token: bool, seed: int
    ) -> None:
        self._questions = questions
        self._per_token = per_token
        self._ends = list(itertools.accumulate(len(question.answers) for question in questions))
        self.passages: list[Passage] = []
        self.places: list[str] = []
        self.seeds: list[int] = []
        never_drawn = _never_drawn(model)
        for question in questions:
            # Answers of one length get the same masks, so equal answers tie.
            shared_seed = _passages.derived_seed(seed, question.prompt, sorted(question.answers))
            for index, answer in enumerate(question.answers):
                place = f"{name}, line {question.line}, answer {index}"
                text = separator + answer if question.prompt else answer
                try:
                    self.passages.append(_encoded_answer(model, question.prompt, text, never_drawn))
                except ValueError as error:
                    raise ValueError(f"{place}: {error}") from None
                self.places.append(place)
                self.seeds.append(shared_seed)

    def news(self, bounds: Sequence[Bound], count: int) -> list[str]:
        number = bisect.bisect_left(self._ends, count)
        if self._ends[number] != count:
            return []
        result = self._result(bounds, number)
        lines = [f"line {result['line']}: {_quoted(result['prompt'])}"]
        for index, answer in enumerate(result["answers"]):
            mark = " " if index != result["best"] else "?" if result["close"] else "*"
            score = _shown(answer["nats_per_token" if self._per_token else "nats"], ".2f")
            label = "  (the label)" if index == result["label"] else ""
            lines.append(f"  {mark} {score:26}  {_quoted(answer['text'])}{label}")
        return lines

    def results(self, bounds: Sequence[Bound]) -> Record:
        finished = [self._result(bounds, number) for number in range(bisect.bisect_right(self._ends, len(bounds)))]
        hits = [result["best"] == result["label"] for result in finished if result["label"] is not None]
        ranked_by = "nats_per_token" if self._per_token else "nats"
        return {"ranked_by": ranked_by, "labelled": len(hits), "right": sum(hits), "questions": finished}

    def summary(self, bounds: Sequence[Bound]) -> list[str]:
        results = self.results(bounds)
        unit = results["ranked_by"].replace("_", " ")
        done = f"{len(results['questions']):,} of {len(self._questions):,} questions"
        lines = [f"{done}: lower bounds on log p(answer | prompt) in {unit}, with 95% intervals; * is the best"]
        if close := sum(result["close"] for result in results["questions"]):
            lines.append(f"{close:,} too close to call, marked ?: more --draws may settle that")
        if results["labelled"]:
            right, labelled = results["right"], results["labelled"]
            lines.append(f"accuracy {right / labelled:.1%}: {right:,} of {labelled:,} with a label")
        return lines

    def _result(self, bounds: Sequence[Bound], number: int) -> Record:
        question = self._questions[number]
        own = slice(self._ends[number] - len(question.answers), self._ends[number])
        answers = []
        scores = []
        for text, passage, bound in zip(question.answers, self.passages[own], bounds[own], strict=True):
            tokens = len(passage.scored)
            each = Bound(bound.nats / tokens, bound.stderr / tokens)
            answers.append(
                {"text": text, "tokens": tokens, "nats": _interval(*bound), "nats_per_token": _interval(*each)}
            )
            scores.append(each if self._per_token else bound)
        best = max(range(len(scores)), key=lambda index: scores[index].nats)
        close = any(_is_close(scores[best], other) for index, other in enumerate(scores) if index != best)
        return {**question._asdict(), "answers": answers, "best": best, "close": close}


def _encoded_text(model: TextModel, text: str, name: str) -> list[int]:
    never_drawn = _never_drawn(model)
    try:
        return _scorable(model, model.encode(text), never_drawn)
    except ValueError as error:
        for number, line in enumerate(text.split("\n"), 1):  # Only to find where the trouble is.
            try:
                if ids := model.encode(line):
                    _scorable(model, ids, never_drawn)
            except ValueError as own_error:
                raise ValueError(f"{name}, line {number}: {own_error}") from None
        raise ValueError(f"{name}: {error}") from None


def _encoded_answer(model: TextModel, prompt: str, text: str, never_drawn: frozenset[int]) -> Passage:
    passage = _passages.answer(model, prompt, text)
    _scorable(model, passage.scored, never_drawn)
    if model.mask_id in passage.given:
        raise ValueError("the tokenizer reads a part of the prompt as the model's mask: take it out")
    if len(passage.given) + len(passage.scored) > model.max_length:
        raise ValueError(
            f"the prompt's {len(passage.given):,} tokens and the answer's {len(passage.scored):,} are more than the "
            f"{model.max_length:,} that {model.name} takes"
        )
    return passage


def _never_drawn(model: TextModel) -> frozenset[int]:
    """The ids that have no probability, such as a masked LM's [UNK]."""
    return frozenset([model.mask_id, *model.exclude])


def _scorable(model: TextModel, ids: list[int], never_drawn: frozenset[int]) -> list[int]:
    if not ids:
        raise ValueError("the tokenizer finds no token in it")
    if not never_drawn.isdisjoint(ids):
        spelling = model.decode([next(token for token in ids if token in never_drawn)])
        raise ValueError(f"the tokenizer reads a part of it as {spelling!r}, which {model.name} never writes")
    return ids


def _is_close(best: Bound, other: Bound) -> bool:
    return best.nats - other.nats <= _Z95 * math.hypot(best.stderr, other.stderr)


def _interval(value: float, stderr: float) -> Record:
    return {"value": value, "low": value - _Z95 * stderr, "high": value + _Z95 * stderr}


def _shown(interval: Record, form: str) -> str:
    if interval["low"] == interval["high"]:  # Few enough tokens for every mask to be tried.
        return f"{interval['value']:{form}} (exact)"
    return f"{interval['value']:{form}} ({interval['low']:{form}} to {interval['high']:{form}})"


def _quoted(text: str) -> str:
    """On one line, with all that changes a score in sight: outer spaces, and such characters as a no-break space."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in quoted)
