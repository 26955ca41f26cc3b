"""Registers the draws and steps as `torch.ops.mdm_kernels.*`, pure functions of their seeds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, cast, get_args, get_type_hints

import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.checks import readable
from mdm_kernels._core.devices import is_traced
from mdm_kernels._core.kernels import Backend
from mdm_kernels._core.options import Settings, on_host, settings_on_host
from mdm_kernels._ops import schema
from mdm_kernels.backends._registry import copies_to_host, select

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Derivative = Callable[..., tuple[Tensor | None, ...]]
"""`(gradient of the first result, the other results, settings, *tensors)` -> the gradient of each of those tensors."""

_LIBRARY = torch.library.Library("mdm_kernels", "DEF")
#: Each op has a twin for calls that wait for the device. Inductor leaves that one out of its CUDA graphs.
_OVERLOADS = {"": (), ".waiting": tuple(getattr(torch.Tag, tag) for tag in {"cudagraph_unsafe"} & {*dir(torch.Tag)})}


def _by_way_of_host(
    function: Callable[..., Any], backend: Backend, settings: Settings, first: Tensor, *rest: Any
) -> Any:
    """Logits, the only floats to come first, stay where they are: only the rows that are needed get copied."""
    result = function(
        backend, settings_on_host(settings), first if first.is_floating_point() else first.cpu(), *map(on_host, rest)
    )
    if isinstance(result, Tensor):
        return devices.delivered(result, first.device)
    return tuple(devices.delivered(part, first.device) for part in result)


def _register_derivative(name: str, fields: Sequence[schema.Field], derivative: Derivative) -> None:
    def save(ctx: Any, inputs: Sequence[object], output: Tensor | tuple[Tensor, ...]) -> None:
        ctx.inputs = [None if isinstance(value, Tensor) else value for value in inputs]
        tensors = [value if isinstance(value, Tensor) else None for value in inputs]
        ctx.save_for_backward(*tensors, *(() if isinstance(output, Tensor) else output[1:]))
        ctx.set_materialize_grads(False)  # Or autograd would fill a tensor with zeros for each of the other results.

    def backward(ctx: Any, upstream: Tensor | None, *_: object) -> tuple[object, ...]:
        if upstream is None:
            return (None,) * len(ctx.inputs)
        saved = ctx.saved_tensors
        tensors, results = saved[: len(ctx.inputs)], saved[len(ctx.inputs) :]
        flat = [value if tensor is None else tensor for value, tensor in zip(ctx.inputs, tensors, strict=True)]
        gradients = derivative(upstream, results, *schema.unflatten(fields, iter(flat)))
        return (None,) * (len(flat) - len(gradients)) + gradients

    torch.library.register_autograd(f"mdm_kernels::{name}", backward, setup_context=save, lib=_LIBRARY)


def operator(
    fake: Callable[..., Any], derivative: Derivative | None = None
) -> Callable[
    [Callable[Concatenate[Backend, Settings, Arguments], Result]], Callable[Concatenate[Settings, Arguments], Result]
]:
    """Register `function(backend, settings, first_tensor, ...)`, with a schema that follows from its annotations.

    Callers leave out the backend, and `fake` also the settings. A call goes through the dispatcher only while it is
    being traced or needs a gradient, which saves the others tens of microseconds.
    """

    def register(function: Callable[..., Result]) -> Callable[..., Result]:
        hints = get_type_hints(function)
        results = get_args(hints.pop("return"))
        returns = f"({', '.join('Tensor' for _ in results)})" if results else "Tensor"
        fields = [schema.describe(name, hint) for name, hint in hints.items() if hint is not Backend]
        first_name = fields[1].name
        tensors = [number for number, field in enumerate(fields[2:]) if field.kind.startswith("Tensor")]

        def run(settings: Settings, first: Tensor, *rest: Any) -> Result:
            readable(first_name, first)
            for number in tensors:
                if rest[number] is not None:
                    readable("an input tensor", rest[number])
            backend = select(settings.backend, first.device)
            if backend.runs_on_host and not first.is_cpu:
                return cast(Result, _by_way_of_host(function, backend, settings, first, *rest))
            return function(backend, settings, first, *rest)

        def run_flat(*flat: object) -> Result:
            for value in flat:
                if isinstance(value, Tensor):
                    readable("an input tensor", value)
            return run(*schema.unflatten(fields, iter(flat)))

        def fake_flat(*flat: object) -> Any:
            _, *arguments = schema.unflatten(fields, iter(flat))
            return fake(*arguments)

        name = function.__name__.lstrip("_")
        for overload, tags in _OVERLOADS.items():
            signature = f"{name}{overload}({', '.join(schema.declarations(fields))}) -> {returns}"
            _LIBRARY.define(signature, tags=(torch.Tag.pt2_compliant_tag, *tags))
            _LIBRARY.impl(name + overload, run_flat, "CompositeExplicitAutograd")
            torch.library.register_fake(f"mdm_kernels::{name}{overload}", fake_flat, lib=_LIBRARY)
            if derivative is not None:
                _register_derivative(name + overload, fields, derivative)
        packet = getattr(torch.ops.mdm_kernels, name)
        plain, waiting = packet.default, packet.waiting

        @functools.wraps(function)
        def call(settings: Settings, first: Tensor, *rest: object) -> Result:
            is_recorded = derivative is not None and first.requires_grad and torch.is_grad_enabled()
            if not is_traced() and type(first) is Tensor and not first.is_meta and not is_recorded:
                return run(settings, first, *rest)
            flat = schema.flatten(fields, (settings, first, *rest))
            if not is_recorded:
                flat = [value.detach() if isinstance(value, Tensor) else value for value in flat]
            waits = settings.check or copies_to_host(settings.backend, first.device)
            return cast(Result, (waiting if waits else plain)(*flat))

        return call

    return register
