"""`mdm-kernels doctor`: versions, which backends run here and why the others do not, and whether each is right."""

import argparse
import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping

import torch

from mdm_kernels import backends
from mdm_kernels._bench import cell, confidence, machine, peers, report, timing
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.runner import work_device
from mdm_kernels.backends import _guard, _registry
from mdm_kernels.backends._cases import Case
from mdm_kernels.cli import _doctor_cases, _one_line, _values

#: The kind of device that each fast backend is for.
_HOMES = {"cpu": "cpu", "cuda": "cuda", "triton": "cuda"}
#: The rows of most broad cases, by the backend that gives the answers.
_BROAD_ROWS = {"cpu": 256, "reference": 16}
#: For one backend's broad cases, which only Triton's compiler comes near.
_BROAD_SECONDS = 80
_TIMING = cell.Budget(seconds=0.3)

Check = Callable[[], str | None]
"""Returns what is wrong, or None."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_values.device, help="check only this one (default: the CPU and every GPU)")
    parser.add_argument(
        "--full", action="store_true", help="add a broad comparison, CUDA graphs and timings: about two minutes"
    )


def _check_as_the_guard(backend: str, device: torch.device) -> str | None:
    kernels = _registry.select(backend, device)
    return _guard.fault(kernels, work_device(kernels, device))


def _compare(case: Case, results: list[torch.Tensor], oracle: str) -> str | None:
    return case.difference(results, case.run(oracle), rounding_sides=1 if oracle == "reference" else 2)


def _check_call(backend: str, device: torch.device, oracle: str, case: Case) -> str | None:
    return _compare(case, case.to(device).run(backend), oracle)


def _check_replay(backend: str, device: torch.device, oracle: str, case: Case) -> str | None:
    """Each replay has new logits and a new seed, so a launch that the graph missed, or a frozen value, shows."""
    static = Case(case.function, case.tensors, {**case.options, "seed": torch.tensor(0)}).to(device)
    graph, results = timing.captured(lambda: static.run(backend), device)
    for turn in (1, 2):
        rolled = tuple(tensor.roll(turn, 0) for tensor in case.tensors)
        fresh = Case(case.function, rolled, {**case.options, "seed": turn})
        for target, source in zip(static.tensors, rolled, strict=True):
            target.copy_(source)
        static.options["seed"].fill_(turn)
        graph.replay()
        if difference := _compare(fresh, results, oracle):
            return f"in replay {turn}, {difference}"
    return None


def _checks(check: Callable[..., str | None], cases: Mapping[str, Case], *arguments: object) -> dict[str, Check]:
    return {name: functools.partial(check, *arguments, case) for name, case in cases.items()}


def _error(error: Exception) -> str:
    return f"{type(error).__name__}: {_one_line(error)[:500]}"


def _report(label: str, checks: Mapping[str, Check], seconds: float = math.inf) -> bool:
    """Run the checks for at most about `seconds`, and print how they went. Returns whether none failed."""
    print(f"{label} ", end="", flush=True)  # Triton may now compile for a while.
    deadline, faults, done = time.monotonic() + seconds, [], 0
    for name, check in checks.items():
        done += 1
        try:
            if fault := check():
                faults.append(f"{name}: {fault}")
        except Exception as error:  # A compiler or a driver can raise anything, and other backends still need a look.
            faults.append(f"{name}: {_error(error)}")
            break
        if time.monotonic() > deadline:
            break
    left = f"; no time for {len(checks) - done} more, which a second run gets to" if done < len(checks) else ""
    indent = " " * (len(label) - len(label.lstrip()) + 2)
    print(f"\n{indent}".join(["FAILED", *faults]) if faults else f"ok, {done} checks{left}", flush=True)
    return not faults


def _check_device(device: torch.device) -> dict[str, bool]:
    """Each backend that is present -> whether it passed."""
    print(f"{device}: {machine.summary(machine.describe(device))}")
    print(f'  backend="auto" is {backends.available(device)[0]}')
    passed = {}
    for backend in (*_HOMES, "reference"):
        problem = _registry.problem(backend, device)
        if problem is None:
            checks: dict[str, Check] = {
                "the guard's cases": functools.partial(_check_as_the_guard, backend, device),
                **_checks(_check_call, _doctor_cases.basic(), backend, device, "reference"),
            }
            passed[backend] = _report(f"  {backend:<10}", checks)
        elif _HOMES.get(backend) == device.type:
            print(f"  {backend:<10} absent: {_one_line(problem)}")
    return passed


def _oracle(backend: str, passed: Mapping[str, bool]) -> str:
    """The backend to compare one with. The CPU's kernels can afford many more rows than the reference."""
    return "cpu" if backend in ("cuda", "triton") and passed.get("cpu") else "reference"


def _check_in_full(device: torch.device, passed: dict[str, bool]) -> bool:
    """For the device's own kernels. If it has none, that is for the backend which stands in for them."""
    own = [name for name in passed if name != "reference" and (name != "cpu" or device == CPU)]
    own = own or list(passed)[:1]
    passed = dict(passed)
    print("  a broad comparison:")
    for backend in own:
        oracle = _oracle(backend, passed)
        if backend == oracle:
            print("    not run: there is no backend but the reference")
            continue
        checks = _checks(_check_call, _doctor_cases.broad(_BROAD_ROWS[oracle]), backend, device, oracle)
        passed[backend] &= _report(f"    {f'{backend} with {oracle}':<21}", checks, _BROAD_SECONDS)
    capturable = [backend for backend in own if not _registry.copies_to_host(backend, device)]
    if device.type == "cuda":
        print("  CUDA graph replay:" if capturable else "  CUDA graph replay: not run, as it needs a GPU backend")
        for backend in capturable:
            checks = _checks(_check_replay, _doctor_cases.capturable(), backend, device, _oracle(backend, passed))
            passed[backend] &= _report(f"    {backend:<21}", checks)
    try:
        return _time(device, [backend for backend in own if passed[backend]]) and all(passed.values())
    except Exception as error:  # After a backend's fault, the device may refuse all work.
        print(f"  timings: FAILED\n    {_error(error)}")
        return False


def _time(device: torch.device, names: list[str]) -> bool:
    """Print a table of draws and steps, as `bench` would. Returns whether ours were right."""
    if device.type not in ("cpu", "cuda"):
        print(f"  timings: not run on {device.type}")
        return True
    contenders = [
        *peers.yardsticks(device),
        *peers.ours(names, on_gpu=device.type == "cuda"),
        *(one for one in peers.peers(device) if one.name == "two-level float64"),
        *confidence.contenders(confidence.CONFIDENCE, device, names),
    ]
    measured = cell.measure(contenders, confidence.CONFIDENCE.rotation(device), _TIMING, peaks=False)
    print(f"\n{report.shown(measured)}")
    return not cell.went_wrong(measured["results"])


def run(args: argparse.Namespace) -> int:
    """The status is 1 if a backend that is present fails or gives other results. An absent one is no fault."""
    started = time.monotonic()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    healthy, models = True, set()
    for device in [torch.empty(0, device=args.device).device] if args.device else [CPU, *gpus]:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            passed = _check_device(device)
            healthy &= all(passed.values())
            model = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
            if args.full and model in models:
                print(f"  the rest is run on one GPU of each model: add --device {device} for this one")
            elif args.full:
                healthy &= _check_in_full(device, passed)
            models.add(model)
        print()
    if not gpus and not args.device:
        print("cuda: no GPU" + (", so no GPU kernel or CUDA graph was checked or timed" if args.full else ""))
        for backend in ("cuda", "triton"):
            print(f"  {backend:<10} absent: {_one_line(_registry.problem(backend, torch.device('cuda')))}")
    if args.full:
        print(f"{'No check failed' if healthy else 'A check FAILED'}. This took {time.monotonic() - started:.0f} s.")
    return 0 if healthy else 1
