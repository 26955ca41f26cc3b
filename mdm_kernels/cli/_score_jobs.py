"""The three things that `score` scores. Each checks all of its text at once, and makes `items` of it.

An item's bounds give its `result`, whose `lines` are printed as soon as it is known. The results so far give the
`totals` for the results file, and those give the `summary` that is printed last.
"""

import argparse
import json
import math
import sys
from typing import NamedTuple

from mdm_kernels.analysis import _passages
from mdm_kernels.analysis._passages import Passage
from mdm_kernels.analysis._store import Record
from mdm_kernels.cli import _score_formats, _text_files, printable
from mdm_kernels.cli._text_files import located
from mdm_kernels.models import TextModel, _codecs

_Z95 = 1.96


class Item(NamedTuple):
    """What gets one result: a window of a text, a FASTA record, or a question."""

    place: str  # The words that locate it in an error.
    about: Record
    passages: list[Passage]
    seeds: list[int]


class Text:
    def __init__(self, args: argparse.Namespace, model: TextModel, text: str) -> None:
        name = _text_files.name_of(args.file)
        try:
            ids = _scorable(model, model.encode(text))
        except ValueError as error:
            for number, line in _text_files.lines(text):  # Only to find where the trouble is.
                with located(f"{name}, line {number}"):
                    _scorable(model, model.encode(line))
            raise ValueError(f"{name}: {error}") from None
        self._bytes = len(text.encode())
        self.items = [
            Item(f"{name}, window {index + 1}", {}, [passage], [_passages.derived_seed(args.seed, index)])
            for index, passage in enumerate(_windows(args, model, ids))
        ]

    def result(self, item: Item, bounds: list[Record]) -> Record:
        return item.about | _measured(item.passages, bounds)

    def lines(self, result: Record) -> list[str]:
        return []

    def totals(self, results: list[Record]) -> Record:
        tokens = sum(result["tokens"] for result in results)
        loss = -math.fsum(result["nats"]["value"] for result in results)
        margin = math.hypot(*(_margin(result["nats"]) for result in results))  # Each has masks of its own.
        units = {"nats_per_token": tokens, "bits_per_token": tokens * math.log(2)}
        if len(results) == len(self.items):
            units["bits_per_byte"] = self._bytes * math.log(2)
        return {"tokens": tokens, **{name: _interval(loss / size, margin / size) for name, size in units.items()}}

    def summary(self, totals: Record) -> list[str]:
        whole = sum(len(passage.scored) for item in self.items for passage in item.passages)
        part = f"{whole:,}" if totals["tokens"] == whole else f"the first {totals['tokens']:,} of {whole:,}"
        perplexity = {end: math.exp(nats) if nats < 700 else math.inf for end, nats in totals["nats_per_token"].items()}
        return [
            f"upper bounds for {part} tokens, with 95% intervals",
            *(f"{name.replace('_', ' '):16}{_shown(totals[name], 3)}" for name in totals if "_per_" in name),
            f"{'perplexity':16}{_shown(perplexity, 1)}",
        ]


class Fasta(Text):
    def __init__(self, args: argparse.Namespace, model: TextModel, text: str) -> None:
        name = _text_files.name_of(args.file)
        is_protein = _codecs.is_for_proteins(model.tokenizer)
        self._bytes = 0
        self.items = []
        for number, header, sequence in _score_formats.fasta(text, name):
            if is_protein:  # Lower case only marks a region, and a last * is the stop codon.
                sequence = sequence.upper().removesuffix("*")
            place = f"{name}, line {number}"
            with located(place):
                ids = _scorable(model, model.encode(sequence))
            passages = _windows(args, model, ids)
            seeds = [_passages.derived_seed(args.seed, header, index) for index in range(len(passages))]
            self.items.append(Item(place, {"line": number, "name": header}, passages, seeds))
            self._bytes += len(sequence.encode())

    def lines(self, result: Record) -> list[str]:
        return [f"log p >= {_shown(result['nats'], 2):30} {result['tokens']:5,} tokens  {_quoted(result['name'])}"]

    def totals(self, results: list[Record]) -> Record:
        return super().totals(results) | {"records": results}


class Answers:
    def __init__(self, args: argparse.Namespace, model: TextModel, text: str) -> None:
        name = _text_files.name_of(args.file)
        self._unit = "nats_per_token" if args.per_token else "nats"
        self.items = []
        joined = []
        for number, line in _text_files.lines(text):
            place = f"{name}, line {number}"
            with located(place):
                question = _score_formats.question(line)
            prompt, answers = question["prompt"], question["answers"]
            separator = args.separator if prompt and args.separator else ""
            passages = []
            for index, answer in enumerate(answers):
                with located(f"{place}, answer {index}"):
                    passages.append(_answer(model, prompt, separator + answer))
            # Answers of one length get the same masks, so equal answers tie.
            seed = _passages.derived_seed(args.seed, prompt, sorted(answers))
            self.items.append(Item(place, {"line": number, **question}, passages, [seed] * len(answers)))
            # A prompt with no space at all is a protein, say, or Chinese.
            if " " in prompt and not prompt[-1].isspace() and any(answer[0].isalnum() for answer in answers):
                joined.append(printable(place))
        if joined and args.separator is None:
            warning = f"{joined[0]}: no space parts the prompt from an answer; --separator ' ' adds one"
            print(f"mdm-kernels: warning: {warning}", file=sys.stderr)

    def result(self, item: Item, bounds: list[Record]) -> Record:
        answers = [
            {"text": text, **_measured([passage], [bound])}
            for text, passage, bound in zip(item.about["answers"], item.passages, bounds, strict=True)
        ]
        scores = [answer[self._unit] for answer in answers]
        top, *rivals = sorted(scores, key=lambda score: -score["value"])
        close = any(top["value"] - rival["value"] <= math.hypot(_margin(top), _margin(rival)) for rival in rivals)
        return item.about | {"answers": answers, "best": scores.index(top), "close": close}

    def lines(self, result: Record) -> list[str]:
        lines = [f"line {result['line']}: {_quoted(result['prompt'])}"]
        marks = {result["best"]: "?" if result["close"] else "*"}
        for index, answer in enumerate(result["answers"]):
            label = "  (the label)" if index == result["label"] else ""
            lines.append(
                f"  {marks.get(index, ' ')} {_shown(answer[self._unit], 2):26}  {_quoted(answer['text'])}{label}"
            )
        return lines

    def totals(self, results: list[Record]) -> Record:
        hits = [result["best"] == result["label"] for result in results if result["label"] is not None]
        return {"ranked_by": self._unit, "labelled": len(hits), "right": sum(hits), "questions": results}

    def summary(self, totals: Record) -> list[str]:
        done = f"{len(totals['questions']):,} of {len(self.items):,} questions"
        unit = self._unit.replace("_", " ")
        lines = [f"{done}: lower bounds on log p(answer | prompt) in {unit}, with 95% intervals; * is the best"]
        if close := sum(result["close"] for result in totals["questions"]):
            lines.append(f"{close:,} too close to call, marked ?: more --draws may settle that")
        if labelled := totals["labelled"]:
            lines.append(f"accuracy {totals['right'] / labelled:.1%}: {totals['right']:,} of {labelled:,} with a label")
        return lines


Job = Text | Answers


def _windows(args: argparse.Namespace, model: TextModel, ids: list[int]) -> list[Passage]:
    length = args.length or _passages.default_window(model)
    context = args.context or 0
    if length > model.max_length:
        raise ValueError(f"--length {length} is more than the {model.max_length} tokens that {model.name} takes")
    if context >= length:
        raise ValueError(f"--context {context} leaves nothing to score in a window of {length} tokens")
    return _passages.windows(ids, length, context)


def _answer(model: TextModel, prompt: str, text: str) -> Passage:
    given, scored = passage = _passages.answer(model, prompt, text)
    _scorable(model, scored)
    if model.mask_id in given:
        raise ValueError("the tokenizer reads a part of the prompt as the model's mask: take it out")
    if len(given) + len(scored) > model.max_length:
        raise ValueError(
            f"the prompt's {len(given):,} tokens and the answer's {len(scored):,} are more than the "
            f"{model.max_length:,} that {model.name} takes"
        )
    return passage


def _scorable(model: TextModel, ids: list[int]) -> list[int]:
    """Some ids have no probability, such as a masked LM's [UNK]."""
    if not ids:
        raise ValueError("the tokenizer finds no token in it")
    if never := set(ids).intersection([model.mask_id, *model.exclude]):
        spelling = model.decode([min(never)])
        raise ValueError(f"the tokenizer reads a part of it as {spelling!r}, which {model.name} never writes")
    return ids


def _measured(passages: list[Passage], bounds: list[Record]) -> Record:
    tokens = sum(len(passage.scored) for passage in passages)
    nats = math.fsum(bound["nats"] for bound in bounds)
    margin = _Z95 * math.hypot(*(bound["stderr"] for bound in bounds))
    each = _interval(nats / tokens, margin / tokens)
    return {"tokens": tokens, "nats": _interval(nats, margin), "nats_per_token": each}


def _interval(value: float, margin: float) -> Record:
    return {"value": value, "low": value - margin, "high": value + margin}


def _margin(interval: Record) -> float:
    return interval["high"] - interval["value"]


def _shown(interval: Record, decimals: int) -> str:
    value, low, high = (f"{end:.{decimals}f}" for end in interval.values())
    # With few enough tokens, every mask is tried.
    return f"{value} (exact)" if interval["low"] == interval["high"] else f"{value} ({low} to {high})"


def _quoted(text: str) -> str:
    """On one line, with all that changes a score in sight: outer spaces, and such characters as a no-break space."""
    return printable(json.dumps(text, ensure_ascii=False))
