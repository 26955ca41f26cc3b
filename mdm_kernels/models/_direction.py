"""Telling a causal `transformers` model from one whose positions see the text on both sides."""

from typing import Any

import torch

from mdm_kernels._extras import require

_PROBE_LENGTH = 4
#: A causal mixture of experts rounds an earlier position differently when a later token takes another expert.
_ROUNDING_SHARE = 1e-4


def reads_left_to_right(model: Any, first_id: int, second_id: int) -> bool:
    """`model` is in eval mode, and the two ids are any that differ."""
    if any(getattr(model.config, flag, False) for flag in ("is_encoder_decoder", "is_decoder")):
        return True
    names = require("transformers.models.auto.modeling_auto", "hf")
    built_in = type(model).__module__.startswith("transformers.")
    if built_in and type(model).__name__ in names.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values():
        # These are not run: a short input changes BigBird's attention for good.
        return any(getattr(model.config, flag, False) for flag in ("causal", "is_causal"))
    # A name settles nothing else, as diffusion models are often causal classes with the mask taken out.
    try:
        return _ignores_later_tokens(model, first_id, second_id)
    except Exception:  # It may run only on a device to which it has not been moved yet.
        causal_class = built_in and type(model).__name__ in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        return causal_class and getattr(model.config, "is_causal", True)


@torch.no_grad()
def _ignores_later_tokens(model: Any, first_id: int, second_id: int) -> bool:
    """Whether a token changes the logits after it and not those before it."""
    middle = _PROBE_LENGTH // 2
    logits = []
    for token in (first_id, second_id):
        x = torch.full((1, _PROBE_LENGTH), first_id, device=model.device)
        x[0, middle] = token
        logits.append(model(input_ids=x, attention_mask=torch.ones_like(x)).logits[0].float())
    change = (logits[0] - logits[1]).nan_to_num().abs().amax(-1)
    return bool(change[:middle].max() < _ROUNDING_SHARE * change[middle + 1 :].max())
