"""The backends, and which of them can run here. They all give the same tokens."""

from mdm_kernels.backends._registry import available

__all__ = ["available"]
