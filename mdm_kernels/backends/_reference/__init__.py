"""The specification: every kernel in plain float64 PyTorch on the CPU."""

from collections.abc import Callable
from typing import Any

import torch

from mdm_kernels._core.kernels import Backend
from mdm_kernels.backends._reference import by_class, choose, draw, gradient, philox, select


def _on_cpu(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A method whose new tensors are on the CPU, whatever the user's default device."""

    def method(_: Backend, *arguments: object) -> Any:
        with torch.device("cpu"):
            return kernel(*arguments)

    return method


class Reference(Backend):
    runs_on_host = True

    def problem_with(self, device: torch.device) -> str | None:
        return "meta tensors hold no data" if device.type == "meta" else None

    draw = _on_cpu(draw.draw)
    select = _on_cpu(select.select)
    gradient = _on_cpu(gradient.gradient)
    draw_by_class = _on_cpu(by_class.draw_by_class)
    walk = _on_cpu(by_class.walk)
    flip_coins = _on_cpu(choose.flip_coins)
    choose = _on_cpu(choose.choose)
    random_words = _on_cpu(lambda keys, purpose, at: philox.words(keys, purpose, torch.arange(len(at)), at))
