"""What the benchmark commands share: their flags, and a results file that is saved as its named parts run."""

import argparse
import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from mdm_kernels import _files
from mdm_kernels._bench import inputs, machine, report

Record = dict[str, Any]
Parts = Mapping[str, Record]  # As stored, by name.
Part = Callable[[argparse.Namespace], Iterable[Record]]

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
CPU = torch.device("cpu")
_SAVE_EVERY = 5.0  # Seconds.
_MACHINE_FACTS = ("processor", "cores", "threads", "pinned", "instruction_set", "cache_bytes", "versions")


def run(name: str, parts: Mapping[str, Part], line: Callable[[Record], str], argv: list[str] | None) -> Path:
    """Run the parts that the command line asks for, keep the stored others, and return the folder of results."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}")
    add = parser.add_argument
    add("--only", nargs="+", choices=parts, default=list(parts), help="rerun these parts, and keep the others")
    add("--quick", action="store_true", help="tiny sizes, to try the command: the figures mean nothing")
    add("--out", type=Path, help="folder of results (default: benchmarks/results, or runs/quick with --quick)")
    args = parser.parse_args(argv)
    folder: Path = args.out or (ROOT / "runs" / "quick" if args.quick else RESULTS)
    try:
        stored = load(folder, name)
        if not args.quick:
            print(machine.summary(machine.describe(CPU)))
        elif not all(part["quick"] for part in stored.values()):
            raise ValueError(f"{folder} holds full results, which --quick would replace: choose another --out")
        for part in dict.fromkeys(args.only):
            stored[part] = {"machine": machine.describe(CPU), "quick": args.quick, "complete": False, "records": []}
            save_so_far = functools.partial(save, folder, name, {key: stored[key] for key in parts if key in stored})
            started = saved = time.monotonic()
            for record in parts[part](args):
                stored[part]["records"].append(record)
                print(line(record), flush=True)
                if time.monotonic() - saved > _SAVE_EVERY:
                    save_so_far()
                    saved = time.monotonic()
            stored[part].update(complete=True, wall_seconds=round(time.monotonic() - started, 1))
            save_so_far()
    except (ValueError, OSError, ImportError, MemoryError) as error:
        sys.exit(f"{name}: error: {report.printable(str(error))}")
    return folder


def save(folder: Path, name: str, parts: Parts) -> None:
    """Each machine is described once, and a part holds its place in that list."""
    machines: list[Record] = []
    compact = {}
    for key, part in parts.items():
        facts = {fact: part["machine"][fact] for fact in _MACHINE_FACTS if fact in part["machine"]}
        facts["date"] = part["machine"]["date"].partition("T")[0]
        if facts not in machines:
            machines.append(facts)
        compact[key] = {**part, "machine": machines.index(facts)}
    contents = {"format": report.FORMAT, "version": report.VERSION, "machines": machines, "parts": compact}
    write_json(folder / f"{name}.json", contents)


def read(path: Path) -> Record:
    """A file of results, from here or from `mdm-kernels bench`."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != report.FORMAT or type(stored.get("version")) is not int:
        raise ValueError(f"{path} is not a file of benchmark results")
    if stored["version"] > report.VERSION:
        raise ValueError(f"{path} has version {stored['version']}, and this reads up to {report.VERSION}: upgrade")
    return stored


def load(folder: Path, name: str) -> dict[str, Record]:
    path = folder / f"{name}.json"
    if not path.exists():
        return {}
    stored = read(path)
    parts = stored.get("parts")
    if not isinstance(parts, dict):
        raise ValueError(f"{path} was not written by benchmarks.{name}")
    if "machines" in stored:  # In older files, each part describes its own.
        for part in parts.values():
            part["machine"] = stored["machines"][part["machine"]]
    return parts


def write_json(path: Path, contents: Record) -> None:
    """With a record on each line, so that the file is short and a diff shows which records changed."""
    _files.write_text(path, _laid_out(contents, "") + "\n")


def _laid_out(value: object, indent: str) -> str:
    inner = indent + " "
    if isinstance(value, dict) and any(isinstance(item, dict | list) for item in value.values()):
        lines = [f"{inner}{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        lines = [inner + json.dumps(item, allow_nan=False) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)


def records(parts: Parts, *names: str) -> list[Record]:
    """Of the named parts, or of all."""
    return [record for name, part in parts.items() if name in names or not names for record in part["records"]]


def rotation(bank: inputs.Bank, rows: int, quick: bool) -> inputs.Rotation:
    return inputs.Rotation(bank, rows, CPU, span=2**16 if quick else None)
