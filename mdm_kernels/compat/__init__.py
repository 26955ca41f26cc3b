"""Drop-in replacements for the samplers of existing codebases. docs/guides/codebases.md has the line to change in each.

`diffusers` and `lm_eval` are imported only by name, as they need those libraries.
"""

from mdm_kernels.compat import diffusion_gemma, dllm, dream, fast_dllm, llada, mdlm, radd, sedd
from mdm_kernels.compat._categorical import sample_categorical

__all__ = ["diffusion_gemma", "dllm", "dream", "fast_dllm", "llada", "mdlm", "radd", "sample_categorical", "sedd"]
