"""Drop-in replacements for the samplers of existing codebases. docs/codebases.md has the line to change in each."""

from mdm_kernels.compat import dream, fast_dllm, llada, mdlm, radd
from mdm_kernels.compat._categorical import sample_categorical

__all__ = ["dream", "fast_dllm", "llada", "mdlm", "radd", "sample_categorical"]
