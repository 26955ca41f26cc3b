"""Argument types that refuse a bad value by name, before any slow work."""

import argparse
import math
from collections.abc import Callable

import torch

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


def integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(word: str) -> int:
        try:
            if least <= int(word) <= most:
                return int(word)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most}, got {word!r}")

    return parse


def number(least: float, most: float = math.inf, *, exclusive: bool = False) -> Callable[[str], float]:
    def parse(word: str) -> float:
        try:
            value = float(word)
        except ValueError:
            value = math.nan
        if math.isfinite(value) and (least < value < most if exclusive else least <= value <= most):
            return value
        opening, closing = "(" if exclusive else "[", ")" if exclusive or most == math.inf else "]"
        raise argparse.ArgumentTypeError(f"expected a number in {opening}{least}, {most}{closing}, got {word!r}")

    return parse


def device(word: str) -> torch.device:
    try:
        chosen = torch.device(word)
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise argparse.ArgumentTypeError(f"cannot use device {word!r}: {cause}") from None
    return chosen


seed = integer(0, 2**63 - 1)
