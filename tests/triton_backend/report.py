"""Prints, as JSON, the facts about compiled kernels that test_compiled.py checks.

It is a process of its own because Triton either compiles or interprets, from the moment that it is imported.
"""

import collections
import json
import re
import sys
import tempfile

import torch

from mdm_kernels._core.kernels import (
    Backward,
    Canvas,
    Choice,
    Classes,
    CoinFlips,
    Guidance,
    Limit,
    Penalties,
    Rank,
    Remask,
    Request,
    Rows,
    Rule,
    Scores,
    Window,
)
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys
from tests.triton_backend.compiled import KEYS, compile_draw, compiler
from tests.triton_backend.mutants import mutant

BF16, SCAN = torch.bfloat16, {"only": ["scan"]}


def facts(kernel, name):
    ptx = kernel.compiled.asm["ptx"]
    result = {
        "spilled": sum(i.opcode.startswith(("STL", "LDL")) for i in kernel.instructions),
        "types": sorted({str(kind) for kind in kernel.compiled.src.signature.values()}),
        "float64": sum(kind == "fp64" for kind in kernel.compiled.src.signature.values()),
        "float64_parameters": len(re.findall(r"\.param \.f64", ptx[ptx.index(".entry") :].partition("{")[0])),
        "inexact": sorted(set(re.findall(r"\b[\w.]+\.(?:approx|full|ftz)[\w.]*\.f32\b", ptx))),
        "has_log2_e": "0d3FF71547652B82FE" in ptx,
        "registers": kernel.resources["REG"],
    }
    if name == "scan" and kernel.plan.loads != "single":
        result["loop"] = collections.Counter(
            i.opcode for i in kernel.hot_loop if not i.conditional or "LDG" not in i.text
        )
        result["guarded_loads"] = [i.opcode for i in kernel.hot_loop if i.conditional and "LDG" in i.text]
        result["tokens"] = kernel.tokens_per_thread
    return result


def small_kernels(architecture):
    backend, kernels = compiler(architecture)
    x = torch.zeros(2, 1024, dtype=torch.int64)
    rows = Rows(torch.zeros(2, 33), 2)
    backend.select(
        rows,
        SamplingParams(exclude=(32,)),
        KEYS,
        Request(),
        Rule(scores=Scores.NONE, rank=Rank.RANDOM),
        Window(2, 1),
        None,
    )
    classes = Classes(torch.arange(50258).int(), torch.tensor([0, 50258]).int(), 1)
    backend.draw_by_class(Rows(torch.zeros(2, 50258, dtype=BF16), 2), SamplingParams(), RngKeys(0), Request(), classes)
    backend.gradient(
        Rows(torch.zeros(2, 50258, dtype=BF16), 2), SamplingParams(), Backward(*torch.zeros(4, 2).double())
    )
    backend.choose(Choice(x, 32, 1, 1), KEYS)
    backend.flip_coins(CoinFlips(x, 32, x.double(), x.double(), Remask.NEVER, 0.0, None), KEYS)
    backend.random_words(KEYS, Purpose.COIN, x[0])
    return kernels


def cases(architecture):
    yield "inverse_cdf", compile_draw(architecture, BF16, 50258)
    yield "gumbel", compile_draw(architecture, BF16, 50258, SamplingParams(gumbel=True))
    yield "filters", compile_draw(architecture, BF16, 50258, SamplingParams(top_p=0.9), only=["find_cutoffs"])
    yield "small", small_kernels(architecture)


def other_formats(architecture):
    filtered, tempered = (
        SamplingParams(gumbel=True, top_k=5),
        SamplingParams(weights=True, gumbel=True, temperature=0.5, min_p=0.1),
    )
    yield "scored", compile_draw(architecture, BF16, 126464, SamplingParams(temperature=0.0), Scores.RAW)
    yield (
        "float16",
        compile_draw(architecture, torch.float16, 2049, filtered, Scores.PROCESSED, only=["scan", "finish"]),
    )
    yield "float32", compile_draw(architecture, torch.float32, 50257, SamplingParams(temperature=0.0))
    yield "float64", compile_draw(architecture, torch.float64, 50257, SamplingParams(weights=True, top_p=0.5))
    yield "tempered", compile_draw(architecture, torch.float32, 50257, tempered, **SCAN)
    flags, bits = torch.empty(2, 8203, dtype=torch.bool), torch.empty(2, 257, dtype=torch.int32)
    yield "allowed flags", compile_draw(architecture, BF16, 8203, SamplingParams(allowed=flags), **SCAN)
    yield "allowed bits", compile_draw(architecture, BF16, 8203, SamplingParams(allowed=bits), **SCAN)
    yield "strided", compile_draw(architecture, BF16, 3000, step=2, **SCAN)
    backend, kernels = compiler(architecture)
    terms = Guidance(2, 1.0), torch.empty(2, 8203), Penalties(torch.zeros(1, 2, dtype=torch.int64), 2, 1.1, 0.0, 0.0)
    backend.draw(
        Rows(torch.empty(4, 8203, dtype=BF16), 2, None, None, *terms),
        SamplingParams(top_p=0.9),
        KEYS,
        Request(Scores.RAW),
    )
    yield "fused", kernels
    backend, kernels = compiler(architecture, **SCAN)
    guided = Rows(torch.empty(4, 126464, dtype=BF16), 2, guidance=Guidance(2, 1.0))
    backend.draw(guided, SamplingParams(), KEYS, Request(Scores.PROCESSED))
    yield "guided", kernels
    yield "short", compile_draw(architecture, torch.float64, 200, SamplingParams(gumbel=True), Scores.RAW)


def planted(architecture, folder):
    faults = {
        "narrow": ("wide-load", "pointers = tl.multiple_of(pointers, [4, 4])"),
        "float32": ("float64-arguments", 'Float64 = Annotated[Any, "float32", "float({})", "{}.to(tl.float64)"]'),
        "spill": ("registers", '"maxnreg": 32,'),
    }
    for name, fault in faults.items():
        yield name, compile_draw(architecture, BF16, 50258, backend=mutant(folder, *fault), **SCAN)


def variants(architecture):
    """How many kernels it takes to serve calls that differ in everything that should be a run-time argument."""
    backend, kernels = compiler(architecture)
    values = torch.empty(40, 50258, dtype=BF16)
    numbers = torch.arange(40)
    own = PerRow(numbers, 16)
    canvas = Canvas(numbers, 1, numbers.double(), numbers, 16)
    seen = set()
    for call in [
        (Rows(values, 40), SamplingParams(), KEYS, Request()),
        (
            Rows(values[1:2], 1),
            SamplingParams(temperature=0.7, exclude=(3,)),
            RngKeys(2**40, 2**32),
            Request(canvas=canvas),
        ),
        (
            Rows(values[:, 1:], 16, numbers),
            SamplingParams(temperature=1e-300, exclude=(1, 9)),
            RngKeys(own, own),
            Request(),
        ),
        (
            Rows(values, 40, numbers, numbers),
            SamplingParams(PerRow(numbers.double(), 1)),
            RngKeys(0, 1, numbers),
            Request(uniforms=numbers.double()),
        ),
    ]:
        backend.draw(*call)
        seen |= {kernel.compiled.hash for kernel in kernels.values()}

    backend, kernels = compiler(architecture, only=["rank"])
    for request, rule, window in [
        (Request(), Rule(), Window(1, 1)),
        (Request(Scores.PROCESSED, canvas), Rule(Rank.MARGIN, Limit.FACTOR, 2.0, round_to=1), Window(32, own)),
        (Request(), Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, 1.0, last=(1, 9)), Window(4096, 2**40, numbers > 0)),
    ]:
        backend.select(Rows(values, window.width), SamplingParams(), KEYS, request, rule, window, None)
        seen.add(kernels["rank"].compiled.hash)
    return len(seen)


def main(job, architecture):
    if job == "asserts":
        scan = compile_draw(architecture, torch.float64, 300, SamplingParams(gumbel=True), **SCAN)["scan"]
        return json.dump({"asserts": "__assertfail" in scan.compiled.asm["ptx"]}, sys.stdout)
    with tempfile.TemporaryDirectory() as folder:
        found = {"main": cases, "formats": other_formats, "planted": lambda a: planted(a, folder)}[job](architecture)
        report = {f"{case}/{name}": facts(kernel, name) for case, kernels in found for name, kernel in kernels.items()}
    json.dump({"kernels": report, "variants": variants(architecture) if job == "main" else None}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
