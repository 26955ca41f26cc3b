"""`python -m benchmarks.reproduce`. Run it again after a kill, and it goes on from the last batch."""

import argparse
import json
import math
import platform
import sys
from pathlib import Path

import torch

import mdm_kernels as mk
from benchmarks import _parts
from benchmarks.reproduce import arms, figures, single_step
from mdm_kernels import _files
from mdm_kernels.analysis._sweep import Record, Sweep
from mdm_kernels.cli import _values
from mdm_kernels.models import TextModel

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT / "benchmarks" / "results" / "reproduction.json"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "runs" / "reproduce", help="folder for samples, results and figures")
    add("--model", default="FacebookAI/roberta-base", help="a masked LM")
    add("--scorer", default="openai-community/gpt2", help="a causal LM")
    add("--length", type=_values.integer(2), default=32, help="tokens in a sample")
    add("--scale", type=_values.number(0, exclusive=True), default=1.0, help="multiplies the number of samples")
    add("--seed", type=_values.integer(0), default=0)
    add("--body", choices=("float32", "bfloat16"), help="the model's matrix products (default: bfloat16 if native)")
    add("--overwrite", action="store_true", help="start afresh")
    add("--publish", action="store_true", help="write the results and figures that the docs show")
    args = parser.parse_args(argv)
    path, folder = (PUBLISHED, ROOT / "docs" / "figures") if args.publish else (args.out / "results.json", args.out)
    try:
        with _files.exclusive(args.out / "samples.json", "--out"), _files.exclusive(path, "--out, without --publish"):
            results = _measure(args)
            _parts.write_json(path, results)
            figures.draw_all(results, folder)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"reproduce: error: {error}")
    print(figures.table(results))
    print(f"{results['cpu_seconds'] / 60:.1f} minutes of CPU in all. Results: {path}. Figures: {folder}")


def _measure(args: argparse.Namespace) -> Record:
    settings = {name: getattr(args, name) for name in ("model", "scorer", "length", "seed")}
    settings["body"] = args.body or ("bfloat16" if _has_native_bfloat16() else "float32")
    sweep = Sweep(args.out / "samples.json", settings, overwrite=args.overwrite)
    model, scorer = mk.models.load(args.model), mk.analysis.Scorer.from_pretrained(args.scorer)
    if not isinstance(model.denoiser, mk.models.MaskedLM):
        raise ValueError(f"{args.model} is not a masked LM: measure it with `mdm-kernels evaluate`")
    model.prompt(length=args.length)  # Refuses a length that does not fit.
    if settings["body"] == "bfloat16":
        _lower_the_body(model)
    plan = {arm: max(2, math.ceil(count * args.scale)) for arm, count in arms.PLAN.items()}
    with sweep.journaling():
        arms.run(sweep, plan, model, scorer, args.length, args.seed)

    path, wanted = args.out / "single_step.json", {**settings, "scale": args.scale}
    if args.overwrite or not path.exists() or json.loads(path.read_bytes())["settings"] != wanted:
        print("Repeating one ancestral step on fixed rows", file=sys.stderr)
        _files.write_json(path, {"settings": wanted, **single_step.run(model, args.scale, args.seed)})
    step, points = json.loads(path.read_bytes()), [arms.summary(point) for point in sweep.points]
    return {
        "version": 1,
        "settings": step.pop("settings"),
        "machine": {
            "architecture": platform.machine(),
            "vectors": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "backend": mk.backends.available("cpu")[0],
        },
        "cpu_seconds": step["cpu_seconds"] + sum(point["cpu_seconds"] for point in points),
        "points": points,
        "first_hitting_pairs": arms.unchanged_by_cap(sweep),
        "single_step": step,
    }


def _has_native_bfloat16() -> bool:
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())


def _lower_the_body(model: TextModel) -> None:
    """bfloat16 products make the body over three times faster. The head and its logits stay in float32."""
    body = model.denoiser.model.base_model
    for module in body.modules():
        if isinstance(module, torch.nn.Linear):
            module.bfloat16()
    body.forward = torch.autocast("cpu", torch.bfloat16)(body.forward)


if __name__ == "__main__":
    main()
