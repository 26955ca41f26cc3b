"""Turns a record of arguments into a kernel's entry point, so that each argument is declared once.

Triton takes a tuple as an argument, but then chooses each field's type by its value: it would narrow floats to float32,
and compile again for an integer that is 1, a multiple of 16, or large. Only plain parameters can be typed. So the entry
point is written out here, with a parameter for each field. It puts the record together again and calls a *stage*.
"""

import functools
import linecache
from typing import Annotated, Any

import triton
import triton.language as tl
from torch import Tensor

# The types of a record's fields. A field may also be another record.
Int32 = Annotated[Any, "int32"]
Int64 = Annotated[Any, "int64"]
Float64 = Annotated[Any, "float64"]  # fault: float64-arguments
Switch = Annotated[Any, "int32"]  # A bool on the host.
Address = Annotated[Any, "int64"]  # On the host also a tensor, or None for 0.

_SOURCE = """\
def {name}({parameters}, STAGE: tl.constexpr, PLAN: tl.constexpr):
    STAGE({record}, PLAN)
"""


def _spell(record: type, prefix: str, parameters: dict[str, str], names: dict[str, Any]) -> str:
    """The expression that builds a record. Its parameters, with their types, and the names that it needs are added."""
    names[record.__name__] = record
    fields = []
    for field, kind in record.__annotations__.items():
        name = prefix + field
        if not hasattr(kind, "__metadata__"):
            fields.append(_spell(kind, f"{name}__", parameters, names))
            continue
        parameters[name] = kind.__metadata__[0]
        # The interpreter leaves a float as Python's, and an operation may then narrow it.
        fields.append(f"tl.full((), {name}, tl.float64)" if kind is Float64 else name)
    return f"{record.__name__}({', '.join(fields)})"


def _kernel_name(specialization: Any) -> str:
    return f"mdm_kernels_{specialization.constants['STAGE'].__name__}"


@functools.cache
def entry_point(record: type) -> Any:
    """The kernel `(*flattened(call), stage, plan)` that runs `stage(call, plan)`. Only the last two recompile it."""
    parameters: dict[str, str] = {}
    names: dict[str, Any] = {"__name__": record.__module__, "tl": tl}
    expression = _spell(record, "", parameters, names)
    name = f"enter_{record.__name__.lower()}"
    declared = ", ".join(f"{parameter}: tl.{kind}" for parameter, kind in parameters.items())
    source = _SOURCE.format(name=name, parameters=declared, record=expression)
    file = f"{record.__module__}.{name}"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads a kernel's source.
    exec(compile(source, file, "exec"), names)
    return triton.jit(names[name], do_not_specialize=list(parameters), repr=_kernel_name)


def flattened(record: tuple[Any, ...]) -> list[float]:
    """A record's fields as plain numbers. The record keeps its tensors alive."""
    numbers: list[float] = []
    for field in record:
        if type(field) is int or type(field) is float:
            numbers.append(field)
        elif field is None:
            numbers.append(0)
        elif isinstance(field, tuple):
            numbers += flattened(field)
        else:
            numbers.append(field.data_ptr() if isinstance(field, Tensor) else int(field))
    return numbers
