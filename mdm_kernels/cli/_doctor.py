"""`mdm-kernels doctor`: versions, which backends run here and why the others do not, and whether each is right."""

import argparse
import importlib.metadata
import math
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import mdm_kernels as mk
from mdm_kernels import backends
from mdm_kernels._core.drawer import home
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels.backends import _registry
from mdm_kernels.cli import _one_line, _values

#: The kind of device that each fast backend is for.
_HOMES = {"cpu": "cpu", "cuda": "cuda", "triton": "cuda"}
#: Odd, so that rows are unaligned, and long enough for each backend to split them.
_VOCABULARY = 12_301
#: Random123's published Philox4x32-10 for a key and counter of zero.
_KNOWN_WORDS = [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]

Case = tuple[Callable[..., Any], tuple[Tensor, ...], dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_values.device, help="check only this one (default: the CPU and every GPU)")


def _crowded_cutoffs() -> Tensor:
    """Rows whose top four stand one bfloat16 step above all the rest, so a cutoff that is at all low changes the draw.

    A search ends differently for each distance from the top to the cutoff, so each row has its own.
    """
    steps = torch.zeros(8, _VOCABULARY, dtype=torch.int16)
    steps[:, :4] = 1
    steps[:, 0] += torch.tensor([0, 2, 5, 11, 20, 50, 100, 600], dtype=torch.int16)
    crowd = torch.tensor(0.125, dtype=torch.bfloat16)
    return (crowd.view(torch.int16) + steps).view(torch.bfloat16)


def _cases() -> dict[str, Case]:
    """Between them they reach every kernel. They share shapes and formats, since Triton compiles for each."""
    generator = torch.Generator().manual_seed(0)
    scales = torch.tensor([0.1, 1.0, 3.0, 9.0]).repeat(2)[:, None]
    logits = (torch.randn(8, _VOCABULARY, generator=generator) * scales).bfloat16()
    edges = logits.double().softmax(-1).cumsum(-1)
    hairs = torch.tensor([1e-11, -1e-11], dtype=torch.float64).repeat_interleave(4)
    near_edges = edges.gather(1, (edges > 0.3).int().argmax(1, keepdim=True))[:, 0] + hairs
    spoiled = logits.clone()
    spoiled[1, 7], spoiled[2, -1], spoiled[3] = math.nan, math.inf, -math.inf
    mask = _VOCABULARY - 1
    x = torch.tensor([[mask, 5, mask, mask], [1, 2, mask, 3]])
    step = (x, logits.view(2, 4, -1))
    own_options = {"top_k": torch.tensor([0, 40]).repeat(4), "allowed": torch.arange(_VOCABULARY) % 3 > 0}
    return {
        "inverse CDF": (mk.sample, (logits,), {"temperature": 0.8, "exclude": [0, 9000]}),
        "u near an edge": (mk.sample, (logits,), {"uniforms": near_edges}),
        "Gumbel": (mk.sample, (logits,), {"method": "gumbel"}),
        "filters": (mk.sample, (logits,), {"top_k": 500, "top_p": 0.9, "min_p": 1e-4}),
        "a crowd below the cutoff": (mk.sample, (_crowded_cutoffs(),), {"top_k": 4}),
        "scores": (mk.sample_scored, (logits,), {"temperature": 0, "scores": "raw"}),
        "short rows of weights": (mk.sample_probs, (torch.rand(40, 33, generator=generator),), {}),
        "invalid rows": (mk.sample, (spoiled,), {"check": False}),
        "a mask and a filter for each row": (mk.sample, (logits,), own_options),
        "first hitting": (mk.first_hitting_step, step, {"mask_id": mask, "count": 2}),
        "an ancestral step": (
            mk.ancestral_step,
            step,
            {"mask_id": mask, "t": 0.5, "s": 0.2, "remask": "cap", "eta": 0.4},
        ),
        "a confidence step": (mk.confidence_step, step, {"mask_id": mask, "count": 2, "temperature": 0}),
    }


def _run(case: Case, backend: str, device: torch.device) -> list[Tensor]:
    function, tensors, options = case
    options = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in options.items()}
    if "uniforms" not in options:
        options["seed"] = 1
    result = function(*(tensor.to(device) for tensor in tensors), backend=backend, **options)
    return [part.cpu() for part in ([result] if isinstance(result, Tensor) else result)]


def _faults(backend: str, device: torch.device, cases: dict[str, Case]) -> list[str]:
    faults, name = [], "the random stream"
    try:
        kernels = _registry.select(backend, device)
        zero = torch.zeros(1, dtype=torch.int64, device=home(kernels, device))
        words = kernels.random_words(RngKeys(0), Purpose(0), zero)
        if words.tolist() != _KNOWN_WORDS:
            faults.append(f"{name}: not Philox's published values")
        for name, case in cases.items():
            tokens, *scores = _run(case, backend, device)
            wanted, *wanted_scores = _run(case, "reference", torch.device("cpu"))
            if not torch.equal(tokens, wanted):
                faults.append(
                    f"{name}: {int((tokens != wanted).sum())} of {wanted.numel()} tokens are not the reference's"
                )
            elif not all(((a - b).abs() <= 1e-5).all() for a, b in zip(scores, wanted_scores, strict=True)):
                faults.append(f"{name}: a score is more than 1e-5 from the reference's")
    except Exception as error:  # A compiler or a driver can raise anything, and the other backends still need a look.
        faults.append(f"{name}: {type(error).__name__}: {_one_line(error)[:500]}")
    return faults


def _versions() -> str:
    versions = {"mdm-kernels": mk.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    for package in ("numpy", "triton"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "not installed"
    versions["CUDA"] = torch.version.cuda or "not in this torch"
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{device} ({torch.cuda.get_device_name(device)}, sm_{major}{minor})"
    if device.type == "cpu":
        vectors = getattr(_registry.load("cpu"), "instruction_set", None)
        return f"cpu ({', '.join(filter(None, [platform.machine(), vectors]))})"
    return str(device)


def _check_device(device: torch.device, cases: dict[str, Case]) -> bool:
    print(f'\n{_describe(device)}: backend="auto" is {backends.available(device)[0]}', flush=True)
    healthy = True
    for backend in (*_HOMES, "reference"):
        problem = _registry.problem(backend, device)
        if problem is None:
            print(f"  {backend:<10} ", end="", flush=True)  # Triton may now compile for half a minute.
            faults = _faults(backend, device, cases)
            healthy &= not faults
            print("\n    ".join(["FAILED", *faults]) if faults else f"ok, {len(cases) + 1} checks", flush=True)
        elif _HOMES.get(backend) == device.type:
            print(f"  {backend:<10} absent: {_one_line(problem)}")
    return healthy


def run(args: argparse.Namespace) -> int:
    """The status is 1 if a backend that is present fails or differs from the reference. An absent one is no fault."""
    print(_versions())
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = [torch.empty(0, device=args.device).device] if args.device else [torch.device("cpu"), *gpus]
    cases = _cases()
    results = [_check_device(device, cases) for device in devices]
    if not gpus and not args.device:
        print("\ncuda: no GPU")
        for backend in ("cuda", "triton"):
            print(f"  {backend:<10} absent: {_one_line(_registry.problem(backend, torch.device('cuda')))}")
    return 0 if all(results) else 1
