"""`mdm-kernels train`: text in, checkpoint out."""

import argparse
import dataclasses
import math
import sys
from pathlib import Path
from typing import Any

import torch

from mdm_kernels._extras import require
from mdm_kernels.cli import _values
from mdm_kernels.models._losses import LOSSES
from mdm_kernels.models._pieces import BYTES
from mdm_kernels.models._settings import Settings
from mdm_kernels.models._text_files import read_joined
from mdm_kernels.models._training import Training
from mdm_kernels.models._training_state import exclusive

_SAVE_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class _Noted(argparse.Action):
    """Stores a value, and notes that it was typed: --init-from replaces defaults, and never a user's choice."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, True if self.nargs == 0 else values)
        namespace.given = {*namespace.given, self.dest}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    parser.epilog = "To resume a run that was stopped or killed, repeat its command."
    parser.set_defaults(given=())
    count, fraction = _values.integer(1), _values.number(0, 1, exclusive=True)
    positive = _values.number(0, exclusive=True)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="text files, joined in order; - is standard input")
    add("--out", type=Path, required=True, default=argparse.SUPPRESS, metavar="FOLDER", help="for the checkpoint")

    add = parser.add_argument_group("text").add_argument
    add("--encoding", help="of files that are neither UTF-8 nor UTF-16, such as cp1252")
    add(
        "--vocab-size",
        type=_values.integer(BYTES + 1, 2**20),
        default=4096,
        action=_Noted,
        help="at most, with 256 bytes and the mask",
    )
    add("--length", type=count, default=64, action=_Noted, help="tokens per sequence")
    add("--align-lines", action="store_true", help="start each sequence at the start of a line")
    add("--validation-fraction", type=fraction, default=0.02, help="the share of the text, at its end, to hold out")

    add = parser.add_argument_group("model").add_argument
    add(
        "--init-from",
        metavar="MODEL",
        help="a folder or hub name of an MDM, whose weights, shape and tokenizer to take",
    )
    add("--block-size", type=count, action=_Noted, metavar="TOKENS", help="be block-causal, with blocks of this size")
    add("--hidden-dim", type=count, default=160, action=_Noted, help="width")
    add("--blocks", type=count, default=4, action=_Noted, help="transformer blocks")
    add(
        "--heads",
        type=count,
        default=5,
        action=_Noted,
        help="attention heads (n_heads); twice this must divide --hidden-dim",
    )
    add("--cond-dim", type=count, default=16, action=_Noted, help="width of the time embedding")
    add("--dropout", type=_values.number(0, 1), default=0.0, action=_Noted, help="on each block's two outputs")
    add("--time-conditioning", nargs=0, default=False, action=_Noted, help="give the network the time")

    add = parser.add_argument_group("optimization").add_argument
    add("--steps", type=count, default=2000, help="optimizer steps")
    add("--batch-size", type=count, default=64, help="sequences per step")
    add("--loss", choices=LOSSES, default="time_free", help="mask a count of positions, or each by chance")
    add("--max-weight", type=positive, default=4.0, help="limit on a training token's weight; validation has none")
    optimizer = "muon" if hasattr(torch.optim, "Muon") else "adamw"
    add("--optimizer", choices=("muon", "adamw"), default=optimizer, help="for the blocks' matrices")
    add("--learning-rate", type=positive, default=4e-3, help="the peak, after warm-up; it then falls linearly")
    add("--weight-decay", type=_values.number(0), default=0.1, help="on the blocks' matrices")
    add("--bf16", action="store_true", help="bfloat16 autocast, for hardware that has it")
    add("--seed", type=_values.seed, default=0, help="for the weights, batches and masks")

    add = parser.add_argument_group("running (these may change on resuming)").add_argument
    add("--device", type=_values.device, default="cpu", help="such as cuda")
    add("--save-every", type=count, default=250, metavar="STEPS", help="validate and save this often")
    add("--save-dtype", choices=_SAVE_DTYPES, default="float32", help="of model.safetensors")
    add("--quiet", action="store_true", help="print the result alone")


def run(args: argparse.Namespace) -> None:
    settings = Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)})
    if args.init_from == "":
        raise ValueError("--init-from is empty: name a folder, or a model on the hub")
    if args.init_from and args.out.exists() and Path(args.init_from).exists() and args.out.samefile(args.init_from):
        raise ValueError(f"--init-from and --out are both {args.out}: choose another --out, so that nothing is lost")
    text = read_joined(args.files, args.encoding)
    with exclusive(args.out):
        _train(Training(text, args.out, settings, args.device, args.given), args)


def _train(training: Training, args: argparse.Namespace) -> None:
    tqdm = require("tqdm", "models").tqdm
    settings, record, baseline = training.settings, training.record, training.corpus.unigram_nats()

    def tell(message: str) -> None:
        if not args.quiet:
            tqdm.write(message, file=sys.stderr)

    parameters = sum(parameter.numel() for parameter in training.model.parameters())
    tell(
        f"{len(training.corpus.tokens):,} training tokens, vocabulary {training.model.config.vocab_size:,}, "
        f"{parameters:,} parameters; unigram baseline {baseline:.3f} nats per token"
    )
    if record.step:
        tell(f"resuming from step {record.step} of {settings.steps}")
    elif settings.init_from and not args.quiet:
        tell(f"starting from {settings.init_from}: validation bound {training.validation_bound():.3f}")
    # With disable=None the bar shows on a terminal alone; a log gets the line at each save.
    with tqdm(total=settings.steps, initial=record.step, unit="step", disable=args.quiet or None, leave=False) as bar:
        while record.step < settings.steps:
            bar.set_postfix_str(f"loss {training.step():.3f}", refresh=False)
            bar.update()
            if record.step % args.save_every == 0 and record.step < settings.steps:
                bound = training.save(_SAVE_DTYPES[args.save_dtype])
                tell(f"step {record.step} of {settings.steps}: validation bound {bound:.3f}, saved")
    bound = training.save(_SAVE_DTYPES[args.save_dtype])
    print(f"validation bound {_with_perplexity(bound)}, unigram baseline {_with_perplexity(baseline)}")


def _with_perplexity(nats: float) -> str:
    return f"{nats:.3f} nats per token (perplexity {math.exp(nats) if nats < 700 else math.inf:.1f})"
