"""What truncated Gumbel noise does to a draw, and measures of generated text. docs/guides/analysis.md has examples."""

from mdm_kernels.analysis._closed_forms import (
    CapEffect,
    cap_effect,
    expected_model_calls,
    gumbel_cap,
    truncated_gumbel_probs,
)
from mdm_kernels.analysis._estimates import Estimate
from mdm_kernels.analysis._text_quality import Scorer, generative_perplexity, sentence_entropy

__all__ = [
    "CapEffect",
    "Estimate",
    "Scorer",
    "cap_effect",
    "expected_model_calls",
    "generative_perplexity",
    "gumbel_cap",
    "sentence_entropy",
    "truncated_gumbel_probs",
]
