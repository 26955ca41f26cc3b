"""The flags that say which model to load, and how."""

import argparse
import hashlib
import re

from mdm_kernels import models
from mdm_kernels.cli import _values
from mdm_kernels.models._families import FAMILIES

#: Advice in `load`'s errors, and the same in flags.
_ADVICE = {
    r"family='([\w-]+)'": r"--family \1",
    r"(?:pass|give mk\.models\.load its) mask_id": "pass --mask-id",
    r"leave out family": "leave out --family",
    r"leave out (mask|block)_(id|size)": r"leave out --\1-\2",
}


def add_arguments(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    add = parser.add_argument_group("model").add_argument
    kinds = "a diffusion LLM" if required else "an MDM, a masked LM or a diffusion LLM (default: the embedded model)"
    add("--model", required=required, metavar="NAME", help=f"folder or hub name of {kinds}")
    add("--revision", metavar="NAME", help="a branch, tag or commit of a --model on the hub (default: main)")
    add("--trust-remote-code", action="store_true", help="let a Hugging Face model run its own code")
    add("--device", type=_values.device, default="cpu", help="such as cuda (default: cpu)")
    add(
        "--dtype", choices=_values.DTYPES, default="float32", help="of the network; draws stay exact (default: float32)"
    )

    add = parser.add_argument_group("a diffusion LLM that is not recognized").add_argument
    add("--family", choices=FAMILIES, help="load it as one of these")
    add("--mask-id", type=_values.integer(0), metavar="ID", help="default: the config's, or the tokenizer's")
    add("--block-size", type=_values.integer(0), metavar="N", help="of its block-causal attention; 0 is full attention")


def load(args: argparse.Namespace) -> models.TextModel:
    try:
        return models.load(
            args.model,
            revision=args.revision,
            device=args.device,
            dtype=_values.DTYPES[args.dtype],
            trust_remote_code=args.trust_remote_code,
            family=args.family,
            mask_id=args.mask_id,
            block_size=args.block_size,
        )
    except ValueError as error:
        message = str(error)
        for keywords, flags in _ADVICE.items():
            message = re.sub(keywords, flags, message)
        raise ValueError(message) from error


def weights_digest(model: models.TextModel) -> str:
    """For the settings of stored results: a folder that was trained further keeps its name."""
    digest = hashlib.sha256()
    for weights in model.denoiser.parameters():
        digest.update(weights.reshape(-1)[:: max(1, weights.numel() // 64)].cpu().double().numpy().tobytes())
    return digest.hexdigest()[:16]
