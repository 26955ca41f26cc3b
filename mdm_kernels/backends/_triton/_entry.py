"""Writes a kernel's entry point from the records that it takes, so that each argument is declared once.

Triton takes a tuple as an argument, but then chooses each field's type by its value: it would narrow floats to float32,
and compile again for an integer that is 1, a multiple of 16, or large. Only plain parameters can be typed. So the entry
point has a parameter for each field, puts the records together again, and calls the kernel.

The host finds each field by its name. So where a record of `_core` has the same names, it is passed as it is. A
kernel may take single fields too, with their types in quotes, since Triton refuses an alias that it does not know.
"""

import functools
import linecache
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

import triton
import triton.language as tl

from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import MAX_ROWS

# The type of a field is a record, or one of these: Triton's type, and the expressions by which the host makes a plain
# number of it and the device takes it back. Spelling those out is several times faster than walking the record.
Int32 = Annotated[Any, "int32", "int({})", "{}"]
# The interpreter types a number by its value, and cannot combine the result of a scalar comparison with a vector.
Int64 = Annotated[Any, "int64", "{}", "{}.to(tl.int64)"]
Float64 = Annotated[Any, "float64", "float({})", "tl.full((), {}, tl.float64)"]  # fault: float64-arguments
Switch = Annotated[Any, "int32", "int({})", "tl.where({} != 0, True, False)"]

# On the host a tensor, its address, or None. Arrays come as numbers, so that an absent one needs no other kernel.
_ADDRESS = "0 if (field := {}) is None else field if type(field) is int else field.data_ptr()"
Address = Annotated[Any, "int64", _ADDRESS, "{}"]
Flags = Annotated[Any, "int64", _ADDRESS, "{}.to(tl.int64).to(tl.pointer_type(tl.uint8))"]
Int32s = Annotated[Any, "int64", _ADDRESS, "{}.to(tl.int64).to(tl.pointer_type(tl.int32))"]
Int64s = Annotated[Any, "int64", _ADDRESS, "{}.to(tl.int64).to(tl.pointer_type(tl.int64))"]
Float64s = Annotated[Any, "int64", _ADDRESS, "{}.to(tl.int64).to(tl.pointer_type(tl.float64))"]


class Reals(NamedTuple):
    """On the host a number or a `PerRow`."""

    constant: Float64
    array: Float64s
    rows_per_value: Int32


class Integers(NamedTuple):
    constant: Int64
    array: Int64s
    rows_per_value: Int32


def _per_row(value: float | PerRow) -> tuple[float, int, int]:
    if isinstance(value, PerRow):
        return 0, value.values.data_ptr(), min(value.rows_per_value, MAX_ROWS)
    return value, 0, 1


def _spell(kind: Any, path: str, parameters: dict[str, str], names: dict[str, Any]) -> tuple[str, str]:
    """The source that flattens a field on the host, and that which builds it on the device. The dicts are added to."""
    if kind is tl.constexpr:
        return "*()", "PLAN"
    if hasattr(kind, "__metadata__"):
        name = path.replace(".", "__")
        parameters[name], on_host, on_device = kind.__metadata__
        return on_host.format(path), on_device.format(name)
    names[kind.__name__] = kind
    before = len(parameters)
    fields = [_spell(inner, f"{path}.{field}", parameters, names) for field, inner in kind.__annotations__.items()]
    on_host, on_device = map(", ".join, zip(*fields, strict=True))
    zeros = (0,) * (len(parameters) - before)
    on_host = f"*per_row({path})" if kind in (Reals, Integers) else f"*({zeros} if {path} is None else ({on_host},))"
    return on_host, f"{kind.__name__}({on_device})"


@functools.cache
def flattener(kind: type) -> Callable[[Any], list[float]]:
    """Turns a record into arguments, and an absent part into zeros. The record must outlive the launch."""
    return eval(f"lambda record: [{_spell(kind, 'record', {}, {})[0]}]", {"per_row": _per_row})


@functools.cache
def entry_point(kernel: Any) -> Any:
    """It takes the kernel's records, flattened, and then the plan, which alone decides what is compiled."""
    parameters: dict[str, str] = {}
    names = {"__name__": kernel.__module__, "tl": tl, "kernel": kernel}
    kinds = get_type_hints(getattr(kernel, "fn", kernel), include_extras=True)
    records = [_spell(kind, name, parameters, names)[1] for name, kind in kinds.items() if name != "return"]
    name = f"mdm_kernels_{kernel.__name__}"
    declared = ", ".join(f"{parameter}: tl.{kind}" for parameter, kind in parameters.items())
    source = f"def {name}({declared}, PLAN: tl.constexpr):\n    kernel({', '.join(records)})\n"
    file = f"{kernel.__module__}.{name}"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads a kernel's source.
    exec(compile(source, file, "exec"), names)
    return triton.jit(names[name], do_not_specialize=list(parameters))
