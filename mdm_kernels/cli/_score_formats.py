"""The records that `score` reads: FASTA, and JSON lines of a prompt and its candidate answers."""

import json
from typing import Any

from mdm_kernels.cli import _text_files

_EXAMPLE = '{"prompt": "And he", "answers": [" said", " the"]}'
_SHOWN_CHARACTERS = 40


def fasta(text: str, name: str) -> list[tuple[int, str, str]]:
    """Each record's line number, header and sequence."""
    records: list[tuple[int, str, list[str]]] = []
    for number, line in _text_files.lines(text):
        line = line.strip()
        if line.startswith(">"):
            records.append((number, line[1:].strip(), []))
        elif line.startswith((";", "#")):  # A comment.
            continue
        elif records:
            records[-1][2].extend(line.split())
        else:
            raise ValueError(f"{name}, line {number}: a FASTA record starts with a header, such as >name")
    return [(number, header, "".join(parts)) for number, header, parts in records]


def question(line: str) -> dict[str, Any]:
    """Its `prompt`, its `answers`, and its `label`, which is the right answer's index or None."""
    advice = f"write one object on each line, such as {_EXAMPLE}, or pass --format text to score the file as a text"
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"not a whole JSON object ({error.msg}, column {error.colno}): {advice}") from None
    except RecursionError:
        raise ValueError(f"nested too deeply: {advice}") from None
    if not isinstance(record, dict):
        raise ValueError(f"not an object: {advice}")
    for key in ("prompt", "answers"):
        if key not in record:
            raise ValueError(f'there is no "{key}" among the keys {_shown(list(record))}: write {_EXAMPLE}')
    prompt, answers, label = record["prompt"], record["answers"], record.get("label")
    if not isinstance(prompt, str):
        raise ValueError(f'"prompt" must be a string, which may be empty, got {_shown(prompt)}')
    if not isinstance(answers, list) or not answers:
        raise ValueError(f'"answers" must be a list of one or more strings, got {_shown(answers)}')
    for index, answer in enumerate(answers):
        if not isinstance(answer, str) or not answer:
            raise ValueError(f"answer {index} must be a string that is not empty, got {_shown(answer)}")
    if type(label) is float and label.is_integer():  # As pandas writes a column with gaps.
        label = int(label)
    if label is not None and (type(label) is not int or not 0 <= label < len(answers)):
        raise ValueError(f'"label" must be an answer\'s index, from 0 to {len(answers) - 1}, got {_shown(label)}')
    return {"prompt": prompt, "answers": answers, "label": label}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {_shown(key)} is there twice")
        record[key] = value
    return record


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
