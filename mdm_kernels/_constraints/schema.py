"""From a JSON schema to a regex. All that it matches is valid, and a keyword that it cannot enforce is refused.

outlines-core's own conversion is not used: it fixes the order of keys, and passes over keywords such as `minimum`.
"""

import functools
import json
import math
import re
from typing import Any, NoReturn

from mdm_kernels._constraints.tables import TooLarge, check_groups, group_depths

_NOTES = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples"}
_NOTES |= {"deprecated", "readOnly", "writeOnly"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": {"minimum", "maximum"},
    "number": {"minimum", "maximum"},
    "boolean": set(),
    "null": set(),
}
_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
_MOST_INTEGERS = 1000
_MOST_CHARACTERS = 2**20

_PLAIN = r'[^"\\\x00-\x1F]'
_CHARACTER = rf'(?:{_PLAIN}|\\["\\/bfnrt])'
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = rf"[12]\d(?:\d\d-(?:{_DAY})|(?:0[48]|[2468][048]|[13579][26])-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_MINUTE})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[\w+-]+(?:\.[\w+-]+)*@(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}",
}
#: In a regex: an anchor at an end of an alternative, or else what could match a character that JSON must escape.
_ANCHOR_OR_ATOM = (
    r'(?:^|(?<=[|(]))\^|\$(?=[|)]|\Z)|(\\[pPxu]\{.*?\}|\\(?:x..|u....|[pP]?.)|\[\^?\]?(?:\\.|[^]\\])*\]|[."\0-\37])'
)


def escaped(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def any_of(patterns: Any) -> str:
    return f"(?:{'|'.join(patterns)})"


def _literal(value: Any) -> str:
    return escaped(json.dumps(value, ensure_ascii=False))


def _refuse(path: str, what: str) -> NoReturn:
    raise ValueError(f"a constraint cannot enforce {what}, at {path} of the schema")


class Translator:
    def __init__(self, root: Any, whitespace: str, budget: int) -> None:
        """An object's keys may come in any order if its regex then has at most `budget` characters."""
        self._root = root
        self._space = f"(?:{whitespace})" if whitespace != " ?" else whitespace
        self._comma = f",{self._space}"
        self._budget = budget
        #: The objects whose keys must come in the schema's order.
        self.fixed: list[str] = []

    def regex(self, schema: Any, path: str = "#", references: tuple[str, ...] = ()) -> str:
        pattern = self._translated(schema, path, references)
        if len(pattern) > _MOST_CHARACTERS:  # Each level of a schema can double it.
            raise TooLarge(f"a regex of {_MOST_CHARACTERS:,} characters")
        return pattern

    def _translated(self, schema: Any, path: str, references: tuple[str, ...]) -> str:
        if not isinstance(schema, dict) or schema.keys() <= _NOTES or schema.get("type") == []:
            _refuse(path, f"{schema!r:.60}, which gives no type")
        keywords = schema.keys() - _NOTES
        if keywords == {"$ref"}:
            return self._referred(schema["$ref"], path, references)
        if (keywords == {"anyOf"} and schema["anyOf"]) or (keywords == {"allOf"} and len(schema["allOf"]) == 1):
            (name,) = keywords
            return any_of(self.regex(one, f"{path}/{name}/{n}", references) for n, one in enumerate(schema[name]))

        types = schema.get("type", "object" if "properties" in schema else [])
        types = [types] if isinstance(types, str) else types
        if unknown := set(types) - _KEYWORDS.keys():
            _refuse(path, f"the type {min(unknown)!r}")
        listing = "const" if "const" in schema else "enum" if "enum" in schema else None
        known = {listing} if listing else {name for kind in types for name in _KEYWORDS[kind]}
        if unknown := keywords - known - {"type"}:
            _refuse(path, f"{min(unknown)!r} beside {', '.join(sorted(keywords - {min(unknown)})) or 'no type'}")
        if not listing:
            return any_of(self._typed(kind, schema, path, references) for kind in types)
        allowed = {*types, "integer"} if "number" in types else types
        values = [schema["const"]] if listing == "const" else schema["enum"]
        values = [value for value in values if not types or _TYPES.get(type(value), "null") in allowed]
        return any_of(map(_literal, values)) if values else _refuse(path, f"an {listing} with no value of its type")

    def _referred(self, reference: str, path: str, references: tuple[str, ...]) -> str:
        if reference in references or reference == "#":
            _refuse(path, f"the recursive $ref {reference!r}")
        start, *steps = (step.replace("~1", "/").replace("~0", "~") for step in reference.split("/"))
        try:
            target = functools.reduce(lambda node, step: node[step], steps, {"#": self._root}[start])
        except (KeyError, TypeError):
            _refuse(path, f"the $ref {reference!r}, which is not in this schema")
        return self.regex(target, reference, (*references, reference))

    def _typed(self, kind: str, schema: dict[str, Any], path: str, references: tuple[str, ...]) -> str:
        if kind == "object":
            return rf"\{{{self._space}{self._members(schema, path, references)}{self._space}\}}"
        if kind == "array":
            item = self.regex(schema.get("items", {}), f"{path}/items", references)
            least, most = _bounds(schema, "Items", path)
            items = f"{item}(?:{self._comma}{item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
            return rf"\[{'' if most == 0 else items if least else f'(?:{items})?'}\]"
        if kind == "string":
            return f'"(?:{_string(schema, path)})"'
        if kind in ("integer", "number"):
            return _number(kind, schema.get("minimum"), schema.get("maximum"), path)
        return "(?:true|false)" if kind == "boolean" else "null"

    def _members(self, schema: dict[str, Any], path: str, references: tuple[str, ...]) -> str:
        """Only the listed keys are written, unless there are none."""
        properties, required = schema.get("properties", {}), schema.get("required", ())
        if missing := set(required) - properties.keys():
            _refuse(path, f"the required key {min(missing)!r}, which is not among the properties")
        others = schema.get("additionalProperties", {})
        if "properties" not in schema and others is not False:
            member = f'"{_CHARACTER}*":{self._space}{self.regex(others, f"{path}/additionalProperties", references)}'
            return f"(?:{member}(?:{self._comma}{member})*)?"
        members = {
            key: f"{_literal(key)}:{self._space}{self.regex(value, f'{path}/properties/{key}', references)}"
            for key, value in properties.items()
        }

        def in_any_order(keys: list[str], comma: str) -> str:
            orders = [comma + members[key] + in_any_order([k for k in keys if k != key], self._comma) for key in keys]
            return any_of(orders) + ("?" if set(required).isdisjoint(keys) else "") if keys else ""

        copies = sum(math.perm(len(members) - 1, before) for before in range(len(members)))
        if len(members) < 2 or copies * sum(map(len, members.values())) <= self._budget:
            return in_any_order(list(members), "")
        self.fixed.append(path)
        first, later = "", ""  # The rest of the members, if none has been written yet, and if some have.
        for key, member in reversed(members.items()):
            first = member + later if key in required else any_of([member + later, first])
            later = f"(?:{self._comma}{member}){'' if key in required else '?'}{later}"
        return first


def _bounds(schema: dict[str, Any], unit: str, path: str) -> tuple[int, int | None]:
    least, most = schema.get(f"min{unit}", 0), schema.get(f"max{unit}")
    if type(least) is not int or least < 0 or not (most is None or (type(most) is int and least <= most)):
        _refuse(path, f"min{unit} {least!r} with max{unit} {most!r}")
    return least, most


def _string(schema: dict[str, Any], path: str) -> str:
    named = sorted(schema.keys() & _KEYWORDS["string"])
    if "pattern" not in schema and "format" not in schema:
        least, most = _bounds(schema, "Length", path)
        return f"{_CHARACTER}{{{least},{'' if most is None else most}}}"
    if len(named) > 1:
        _refuse(path, " together with ".join(map(repr, named)))
    if "format" in schema:
        return _FORMATS.get(schema["format"]) or _refuse(path, f"the format {schema['format']!r}")

    def plain(found: re.Match[str]) -> str:
        atom = r"^\u2028\u2029" if found[1] == "." else found[1]  # JSON Schema's dot leaves these two out.
        if not atom:
            is_in_group = group_depths(found.string[: found.start()])[-1] > 0
            return _refuse(path, "an anchor inside a group") if is_in_group else ""
        # Validators disagree on which other characters are digits, letters and spaces.
        is_disputed = re.search(r"\\[DWS]|^\[\^.*\\[dws]", atom)
        return f"[[{atom}]&&{_PLAIN}{'&&[[:ascii:]]' if is_disputed else ''}]"

    check_groups(schema["pattern"])
    return re.sub(_ANCHOR_OR_ATOM, plain, schema["pattern"])


def _number(kind: str, least: float | None, most: float | None, path: str) -> str:
    if kind == "integer" and least is not None and most is not None and most - least <= _MOST_INTEGERS:
        values = range(math.ceil(least), math.floor(most) + 1)
        return any_of(map(str, values)) if values else _refuse(path, "a range that holds no integer")
    if most is not None or least not in (None, 0, 1):
        _refuse(path, f"these bounds: only a minimum of 0 or 1, or a range of up to {_MOST_INTEGERS:,} integers")
    whole = {None: r"-?(?:0|[1-9]\d*)", 0: r"(?:0|[1-9]\d*)", 1: r"[1-9]\d*"}[least]  # type: ignore[index]
    return whole if kind == "integer" else rf"{whole}(?:\.\d+)?" + ("" if least else r"(?:[eE][+-]?\d\d?)?")
