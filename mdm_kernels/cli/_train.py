"""`mdm-kernels train`: text in, checkpoint out."""

import argparse
import math
import sys
from pathlib import Path

from mdm_kernels import _files
from mdm_kernels._scoring.corruption import LOSSES
from mdm_kernels.cli import _text_files, _values
from mdm_kernels.cli._live_text import progress_bar
from mdm_kernels.cli._values import count, integer, number
from mdm_kernels.models._pieces import BYTES
from mdm_kernels.models._training import REPORT, SAVE_DTYPES, Training
from mdm_kernels.models._training_state import STATE, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "To resume a run that was stopped or killed, repeat its command."
    positive = number(0, exclusive=True)
    add = _values.group(parser, "text", defaults=Settings)
    add("files FILE", str, "text files, joined in order; - is standard input", nargs="+")
    add("--encoding NAME", _values.encoding, _text_files.ENCODING_HELP)
    add("--vocab-size N", integer(BYTES + 1, 2**20), "at most, with 256 bytes and the mask")
    add("--length N", count, "tokens per sequence")
    add("--align-lines", bool, "start each sequence at the start of a line")
    add("--validation-fraction SHARE", number(0, 1, exclusive=True), "the share of the text, at its end, to hold out")

    add = _values.group(parser, "model", defaults=Settings)
    add("--init-from MODEL", str, "a folder or hub name of an MDM, whose weights, shape and tokenizer to take")
    add("--block-size TOKENS", count, "be block-causal, with blocks of this size")
    add("--hidden-dim N", integer(1, 2**14), "width")
    add("--blocks N", integer(1, 256), "transformer blocks")
    add("--heads N", count, "attention heads (n_heads); twice this must divide --hidden-dim")
    add("--cond-dim N", integer(1, 2**14), "width of the time embedding")
    add("--dropout P", number(0, 1), "on each block's two outputs")
    add("--time-conditioning", bool, "give the network the time")

    add = _values.group(parser, "optimization", defaults=Settings)
    add("--steps N", count, "optimizer steps")
    add("--batch-size N", _values.batch_size, "sequences per step")
    add("--loss", LOSSES, "mask a count of positions, or each by chance")
    add("--max-weight W", positive, "limit on a training token's weight; validation has none")
    add("--optimizer", ("muon", "adamw"), "for the blocks' matrices")
    add("--learning-rate RATE", positive, "the peak, after warm-up; it then falls linearly")
    add("--weight-decay RATE", number(0), "on the blocks' matrices")
    add("--bf16", bool, "bfloat16 autocast, for hardware that has it")
    add("--seed N", _values.seed, "for the weights, batches and masks")

    add = _values.group(parser, "running (all but --out may change on resuming)")
    add("--out FOLDER", Path, "for the checkpoint", required=True)
    add("--device NAME", _values.device, "such as cuda", "cpu")
    add("--save-every STEPS", count, "validate and save this often", 250)
    add("--save-dtype", SAVE_DTYPES, "of model.safetensors", "float32")
    add("--quiet", bool, "print the result alone")


def run(args: argparse.Namespace) -> None:
    if args.init_from == "":
        raise ValueError("--init-from is empty: name a folder, or a model on the hub")
    if args.init_from and Path(args.init_from).resolve() == args.out.resolve():
        raise ValueError(f"--init-from and --out are both {args.out}: choose another --out, so that nothing is lost")
    if args.out.is_file():
        raise NotADirectoryError(f"{args.out} is a file: --out names a folder")
    text = _text_files.read(args.files, args.encoding) + "\n"  # The last line ends as the others do.
    with _files.exclusive(args.out / STATE, "--out"), _files.exclusive(args.out / REPORT, "--out"):
        _train(Training(text, args.out, _values.given(args, vars(Settings())), args.device), args)


def _train(training: Training, args: argparse.Namespace) -> None:
    settings, record, baseline = training.settings, training.record, training.corpus.unigram_nats
    dtype = SAVE_DTYPES[args.save_dtype]
    with progress_bar(settings.steps, record.step, "step", args.quiet) as bar:

        def tell(message: str) -> None:
            if not args.quiet:
                bar.write(message, file=sys.stderr)

        parameters = sum(parameter.numel() for parameter in training.model.parameters())
        tell(
            f"{len(training.corpus.tokens):,} training tokens, vocabulary {training.model.config.vocab_size:,}, "
            f"{parameters:,} parameters; unigram baseline {baseline:.3f} nats per token"
        )
        if record.step:
            tell(f"resuming from step {record.step} of {settings.steps}")
        elif settings.init_from and not args.quiet:
            tell(f"starting from {settings.init_from}: validation bound {training.validation_bound():.3f}")
        while record.step < settings.steps:
            bar.set_postfix_str(f"loss {training.step():.3f}", refresh=False)
            bar.update()
            if record.step % args.save_every == 0 and record.step < settings.steps:
                tell(f"step {record.step} of {settings.steps}: validation bound {training.save(dtype):.3f}, saved")
    print(f"validation bound {_with_perplexity(training.save(dtype))}, unigram baseline {_with_perplexity(baseline)}")


def _with_perplexity(nats: float) -> str:
    return f"{nats:.3f} nats per token (perplexity {math.exp(nats) if nats < 700 else math.inf:.1f})"
