"""Turns annotated arguments, records among them, into the flat ones that PyTorch's dispatcher takes, and back."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_type_hints

from torch import Tensor

from mdm_kernels._core.keywords import PerRow

_SCHEMA_TYPES = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[int]: "SymInt[]",
}
_PER_ROW = {int | PerRow: "SymInt", float | PerRow: "float"}


class Field(NamedTuple):
    """An argument, or a field of one."""

    name: str
    kind: str  # A schema's type, or "enum", "per row" or "record".
    detail: Any = None  # The enum, the type of a per-row number, or the record's class.
    fields: tuple["Field", ...] = ()


def describe(name: str, hint: Any) -> Field:
    if hint in _SCHEMA_TYPES:
        return Field(name, _SCHEMA_TYPES[hint])
    if hint in _PER_ROW:
        return Field(name, "per row", _PER_ROW[hint])
    if issubclass(hint, enum.IntEnum):
        return Field(name, "enum", hint)
    fields = tuple(describe(f"{name}_{field}", inner) for field, inner in get_type_hints(hint).items())
    return Field(name, "record", hint, fields)


def declarations(fields: Sequence[Field]) -> Iterator[str]:
    for name, kind, detail, inner in fields:
        if kind == "record":
            yield from declarations(inner)
        elif kind == "per row":
            yield f"{detail} {name}, Tensor? {name}_values, SymInt {name}_rows_per_value"
        else:
            yield f"{'int' if kind == 'enum' else kind} {name}"


def flatten(fields: Sequence[Field], values: Sequence[Any]) -> list[Any]:
    flat: list[Any] = []
    for field, value in zip(fields, values, strict=True):
        if field.kind == "record":
            flat += flatten(field.fields, value)
        elif field.kind == "per row":
            flat += [0, value.values, value.rows_per_value] if isinstance(value, PerRow) else [value, None, 0]
        elif field.kind == "enum":
            flat.append(int(value))
        elif field.kind == "SymInt[]":
            flat.append(list(value))
        else:
            flat.append(value)
    return flat


def unflatten(fields: Sequence[Field], flat: Iterator[Any]) -> Iterator[Any]:
    for field in fields:
        if field.kind == "record":
            yield field.detail(*unflatten(field.fields, flat))
        elif field.kind == "per row":
            number, values, rows_per_value = next(flat), next(flat), next(flat)
            yield number if values is None else PerRow(values.contiguous(), rows_per_value)
        elif field.kind == "enum":
            yield field.detail(next(flat))
        else:
            yield tuple(next(flat)) if field.kind == "SymInt[]" else next(flat)
