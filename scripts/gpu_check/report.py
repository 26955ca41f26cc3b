"""What a step found, as it is stored and printed."""

import datetime
import json
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from scripts.gpu_check.processes import Done

FORMAT, VERSION = "mdm-kernels gpu-check", 1

Step = dict[str, Any]


def outcome(results: list[Done], **details: Any) -> Step:
    """A step from its commands. Running out of time shows no fault, but leaves the check incomplete."""
    failed = [done for done in results if done.status not in (0, None)]
    late = [done for done in results if done.status is None]
    if failed or late:
        details["output"] = "\n".join(done.output[-6000:] for done in (failed or late)[:4])
    if failed:
        return {"status": "failed", "reason": f"exit status {failed[0].status}", **details}
    return {"status": "incomplete", "reason": "out of time", **details} if late else {"status": "passed", **details}


def skipped(reason: str) -> Step:
    return {"status": "incomplete", "reason": reason}


def count_tests(report: Path) -> Step:
    try:
        cases = ElementTree.parse(report).findall(".//testcase[@name]")  # An interrupted test has no name.
    except (FileNotFoundError, ElementTree.ParseError):  # pytest was killed, which the step's status shows.
        cases = []
    counts, skips, seconds = Counter[str](), Counter[str](), Counter[str]()
    failures = []
    for case in cases:
        name = f"{case.get('classname')}.{case.get('name')}"
        seconds[name.partition("[")[0]] += round(float(case.get("time", 0)))
        problem = next((part for part in case if part.tag in ("failure", "error", "skipped")), None)
        if problem is None:
            counts["passed"] += 1
        elif problem.tag == "skipped":
            counts["skipped"] += 1
            skips[problem.get("message", "")] += 1
        else:
            counts["failed"] += 1
            failures.append({"test": name, "text": (problem.text or "")[-1500:]})
    slowest = dict(seconds.most_common(20))
    return {"counts": dict(counts), "skips": dict(skips), "failures": failures[:200], "slowest": slowest}


class Report:
    """The results file. Its status stays "incomplete" until `finish`."""

    def __init__(self, path: Path, rehearsal: bool) -> None:
        self.path, self.rehearsal = path, rehearsal
        self.date = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self.status = "incomplete"
        self.steps: dict[str, Step] = {}

    def add(self, name: str, step: Step) -> None:
        self.steps[name] = step
        counts = ", ".join(f"{count} {kind}" for kind, count in step.get("counts", {}).items())
        notes = "; ".join(filter(None, [step.get("reason"), counts]))
        print(f"{name:<10} {step['status']:<10} {step['seconds']:4.0f} s  {notes}".rstrip(), flush=True)
        for table in step.get("tables", []):
            for line in table:
                print(f"    {line}")

    def write(self) -> None:
        results: Step = {"format": FORMAT, "version": VERSION, "date": self.date, "rehearsal": self.rehearsal}
        results.update(status=self.status, steps=self.steps)
        partial = self.path.with_name(f".{self.path.name}.partial")
        partial.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        partial.replace(self.path)

    def finish(self) -> str:
        """Returns the worst status. Failures are printed last, since the end of a long log is what gets read."""
        self.status = "passed"
        for status in ("incomplete", "failed"):
            for name, step in self.steps.items():
                if step["status"] == status:
                    self.status = status
                    _show_problem(name, step)
        self.write()
        note = " (a rehearsal: no GPU was used)" if self.rehearsal else ""
        print(f"{self.status}{note}; the results are in {self.path}")
        return self.status


def _show_problem(name: str, step: Step) -> None:
    print(f"\n{name} {step['status']}: {step.get('reason', '')}")
    failures = step.get("failures", [])
    if not failures:
        print(step.get("output", "")[-2000:].rstrip())
    for failure in failures[:3]:
        print(f"{failure['test']}\n{failure['text']}\n")
    for failure in failures[:30]:
        print(f"FAILED {failure['test']}")
