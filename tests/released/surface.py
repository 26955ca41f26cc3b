"""The public names, signatures and flags as plain data, and the ways in which a later release can break them."""

import argparse
import ast
import contextlib
import dataclasses
import importlib
import inspect
import textwrap
import typing
from unittest import mock

import mdm_kernels
from mdm_kernels import cli
from scripts import gpu_check

SUBPACKAGES = ("analysis", "cli", "compat", "distributed", "models", "testing")
NEVER_CONSTRUCTED = ("mdm_kernels.samplers.Run", "mdm_kernels.samplers.Prediction")
#: Ordinary values. A flag that took one of them must go on taking it.
WORDS = ("0", "1", "2", "300", "0.5", "2,4", "polynomial:2", "name=1", "cpu")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe():
    return {**describe_names(), **describe_commands()}


def describe_names():
    entries = {}
    _add_module(entries, "mdm_kernels", mdm_kernels)
    for name in SUBPACKAGES:
        _add_module(entries, f"mdm_kernels.{name}", importlib.import_module(f"mdm_kernels.{name}"))
    return entries


def _add_module(entries, path, module):
    entries[path] = {"kind": "module"}
    for name in module.__all__:
        value = getattr(module, name, None)
        if inspect.ismodule(value):
            _add_module(entries, f"{path}.{name}", importlib.import_module(f"{path}.{name}"))
        elif inspect.isclass(value):
            _add_class(entries, f"{path}.{name}", value)
        elif inspect.isroutine(value):
            entries[f"{path}.{name}"] = {"kind": "function", "parameters": _parameters(value)}
        elif value is not None:
            entries[f"{path}.{name}"] = {"kind": "value"}


def _add_class(entries, path, cls):
    if typing.is_typeddict(cls):
        entries[path] = {"kind": "keywords", "required": sorted(cls.__required_keys__)}
        for name, hint in typing.get_type_hints(cls).items():
            entries[f"{path}.{name}"] = {"kind": "keyword", **_choices(hint)}
        return
    bases = [base for base in cls.__mro__[1:-1] if base.__name__ in ("Module", "Sampler", "Schedule", "tuple")]
    entry = entries[path] = {"kind": "class", "bases": [base.__name__ for base in bases]}
    entry["required"] = sorted(getattr(cls, "__abstractmethods__", ()))
    entry["hashable"] = cls.__hash__ is not None
    if issubclass(cls, tuple):
        entry["fields"] = list(cls._fields)
    if path not in NEVER_CONSTRUCTED and not getattr(cls, "_is_protocol", False):
        entry["parameters"] = _parameters(cls.__new__ if issubclass(cls, tuple) else cls.__init__, bound=True)
    for name in _members(cls):
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, classmethod | staticmethod):
            entries[f"{path}.{name}"] = {"kind": "class method", "parameters": _parameters(getattr(cls, name))}
        elif inspect.isfunction(member):
            entries[f"{path}.{name}"] = {"kind": "method", "parameters": _parameters(member, bound=True)}
        else:  # A field and a property are the same to their reader.
            entries[f"{path}.{name}"] = {"kind": "attribute"}


def _members(cls):
    names = set()
    for owner in cls.__mro__:
        if owner.__module__.partition(".")[0] not in ("abc", "builtins", "torch", "typing"):
            names.update(vars(owner), inspect.get_annotations(owner), _set_by_constructor(owner))
    return sorted(name for name in names if not name.startswith("_") or name in ("__call__", "__bool__"))


def _set_by_constructor(cls):
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(vars(cls)["__init__"])))
    except (KeyError, OSError, TypeError):  # It has none, or a generated one.
        return []
    stores = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stores if getattr(node.value, "id", None) == "self"]


def _parameters(function, *, bound=False):
    if function is object.__init__:
        return []
    described = []
    for parameter in list(inspect.signature(function).parameters.values())[bound:]:
        entry = {"name": parameter.name, "kind": parameter.kind.name, **_choices(parameter.annotation)}
        if parameter.default is not parameter.empty:
            entry["default"] = _shown(parameter.default)
        described.append(entry)
    return described


def _choices(hint):
    parts = [part for part in (hint, *typing.get_args(hint)) if typing.get_origin(part) is typing.Literal]
    return {"choices": [value for part in parts for value in typing.get_args(part)]} if parts else {}


def _shown(value):
    """A dataclass shows only what differs from its own defaults, so that it may gain a field."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    changed = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
    return f"{type(value).__name__}({', '.join(f'{name}={_shown(getattr(value, name))}' for name in changed)})"


def describe_commands():
    entries = {}
    _add_command(entries, "gpu-check", _parser_of(gpu_check.main, []))
    top = _parser_of(cli.main, [])
    _add_command(entries, "mdm-kernels", top)
    for name in _subcommands(top):
        _add_command(entries, f"mdm-kernels {name}", _subcommands(_parser_of(cli.main, [name]))[name])
    return entries


def _parser_of(main, words):
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, contextlib.suppress(SystemExit):
        main(words)
    return parse.call_args.args[0]


def _subcommands(parser):
    return next(action.choices for action in parser._actions if action.nargs == argparse.PARSER)


def _add_command(entries, path, parser):
    required, position = [], 0
    for action in parser._actions:
        position += not action.option_strings
        names = action.option_strings or [f"argument {position}"]
        required += names[:1] * action.required
        entry = {"kind": "flag", "repeats": isinstance(action, argparse._AppendAction), "nargs": action.nargs}
        entry["default"] = str(action.default)
        if action.choices is not None:
            entry["choices"] = list(action.choices)
        elif action.nargs != 0:
            entry["takes"] = [word for word in WORDS if _takes(action, word)]
        groups = [group._group_actions for group in parser._mutually_exclusive_groups if action in group._group_actions]
        entry["excludes"] = [other.option_strings[0] for group in groups for other in group if other is not action]
        entries.update({f"{path} {name}": entry for name in names})
    entries[path] = {"kind": "command", "required": required}


def _takes(action, word):
    try:
        (action.type or str)(word)
    except (argparse.ArgumentTypeError, ValueError):
        return False
    return True


def breaks(released, current):
    """A line for each way in which code that was written for `released` fails, or changes, under `current`."""
    found = []
    for path, old in released.items():
        problems = _entry_breaks(old, current[path], path, released) if path in current else ["is gone"]
        found += [f"{path}: {problem}" for problem in problems]
    return found


def _entry_breaks(old, new, path, released):
    if old["kind"] != new["kind"]:
        yield f"was a {old['kind']}, and is a {new['kind']}"
        return
    for name in ("fields", "default"):
        if old.get(name) != new.get(name) and name in old:
            yield f"{name} changed from {old[name]} to {new.get(name)}"
    if old.get("nargs") != new.get("nargs") and (old["nargs"], new["nargs"]) != ("+", "*"):
        yield f"nargs changed from {old['nargs']} to {new['nargs']}"
    for name in ("hashable", "repeats"):
        if old.get(name) and not new[name]:
            yield f"lost the property '{name}'"
    for name in ("bases", "takes", "choices"):
        yield from _lost(name, old, new)
    if "takes" in old and "choices" in new:
        yield "is now held to a list of choices"
    for name in sorted({*new.get("required", ())} - {*old.get("required", ())}):
        yield f"now requires {name}"
    for name in sorted({*new.get("excludes", ())} - {*old.get("excludes", ())}):
        if f"{path.rpartition(' ')[0]} {name}" in released:  # No old command line holds a new flag.
            yield f"now excludes {name}"
    if "parameters" in old:
        yield from _signature_breaks(old["parameters"], new["parameters"])


def _lost(name, old, new):
    """A list of choices that is gone altogether has become a wider type."""
    if name in old and name in new and (lost := [value for value in old[name] if value not in new[name]]):
        yield f"{name} lost {lost}"


def _signature_breaks(old, new):
    before, after = ([one["name"] for one in side if one["kind"] in POSITIONAL] for side in (old, new))
    if after[: len(before)] != before:
        yield f"the positional order changed from {before} to {after}"
    was, now = ({_label(one): one for one in side} for side in (old, new))
    for name, parameter in was.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        if now[name]["kind"] == "POSITIONAL_ONLY" != parameter["kind"]:
            yield f"{name} is no longer a keyword"
        if "default" in parameter and parameter["default"] != now[name].get("default"):
            yield f"the default of {name} changed from {parameter['default']} to {now[name].get('default', 'none')}"
        yield from (f"{name}'s {problem}" for problem in _lost("choices", parameter, now[name]))
    for name, parameter in now.items():
        if name not in was and "default" not in parameter and not name.startswith("*"):
            yield f"now requires {name}"


def _label(parameter):
    """Callers never see the names of *args and **keywords."""
    return {"VAR_POSITIONAL": "*args", "VAR_KEYWORD": "**keywords"}.get(parameter["kind"], parameter["name"])
