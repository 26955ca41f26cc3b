"""What truncated Gumbel noise does to a law, and measures of generated text. docs/guides/analysis.md has examples."""

from mdm_kernels.analysis._estimates import Estimate
from mdm_kernels.analysis._model_calls import expected_model_calls
from mdm_kernels.analysis._text_quality import Scorer, generative_perplexity, sentence_entropy
from mdm_kernels.analysis._truncation import CapEffect, cap_effect, gumbel_cap, truncated_gumbel_probs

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
