"""Record a release: `python -m tests.released.record FOLDER`, in a checkout of it that has this package copied in.

The folder then goes into tests/data.
What a release recorded is never made again by later code, or the tests would compare that code with itself.
"""

import contextlib
import io
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from mdm_kernels.cli import main
from mdm_kernels.models import load
from mdm_kernels.models._training import Training
from scripts.gpu_check import steps
from scripts.gpu_check.__main__ import run_stages
from scripts.gpu_check.report import Report
from tests.analysis.scorers import save_tiny_scorer
from tests.models import families
from tests.released import runs


def output_of(*words, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(words) == status
    return output.getvalue()


def record_stopped_run(words, folder, finished):
    output_of(*words)
    shutil.copyfile(f"{folder}/training.json", finished)
    shutil.rmtree(folder)
    step = Training.step

    def step_or_stop(training):
        if training.record.step == runs.STOPPED_AT:
            raise KeyboardInterrupt
        return step(training)

    with mock.patch.object(Training, "step", step_or_stop):
        output_of(*words, status=130)


def record_training():
    lines = random.Random(0).choices(["red fox runs far away\n", "blue café opens at noon\n"], k=60)
    Path("text.txt").write_text("".join(lines), encoding="utf-8")
    record_stopped_run(runs.TRAIN, "model", "finished-training.json")
    Path("text-ids.json").write_text(json.dumps(load("model").encode("".join(sorted(set(lines))))) + "\n")


def record_killed_run(words, name, syncs):
    """The results file and its journal, as they are on disk once the journal has been synced `syncs` times."""
    fsync, copies = os.fsync, []

    def sync_and_copy(descriptor):
        fsync(descriptor)
        if os.path.exists("live.json.journal") and os.path.samestat(os.fstat(descriptor), os.stat("live.json.journal")):
            copies.append({suffix: Path(f"live.json{suffix}").read_bytes() for suffix in ("", ".journal")})

    with mock.patch.object(os, "fsync", sync_and_copy):
        output_of(*words, "--out", "live.json")
    for suffix, contents in copies[syncs - 1].items():
        Path(name + suffix).write_bytes(contents)
    for path in Path().glob("live.*"):
        path.unlink()


def record_scores():
    Path("short.txt").write_text("red fox opens at noon\nblue café runs far away", encoding="utf-8")
    question = {"prompt": "red fox", "answers": [" runs", " café"], "label": 0}
    Path("questions.jsonl").write_text(json.dumps(question) + "\n")
    Path("scores-table.txt").write_text(output_of(*runs.SCORE_TEXT, "--out", "scores.json"))
    Path("answers-table.txt").write_text(output_of(*runs.SCORE_ANSWERS), encoding="utf-8")
    record_killed_run(runs.SCORE_TEXT, "killed-scores.json", 2)


def record_traits():
    with tempfile.TemporaryDirectory() as folder:
        families.save(Path(folder), families.network("Qwen3"))
        load(folder, **runs.TRAITS).save_pretrained(folder)
        shutil.copyfile(f"{folder}/mdm_kernels.json", "mdm_kernels.json")


def record_evaluation():
    save_tiny_scorer("scorer")
    output_of(*runs.EVALUATE)
    Path("evaluation-table.txt").write_text(output_of(*runs.EVALUATE, *runs.CAPPED))
    record_killed_run([*runs.EVALUATE, "--batch-size", "1"], "killed-evaluation.json", 3)
    shutil.rmtree("scorer")
    os.remove("evaluation.png")


def record_gpu_check():
    """A rehearsal without the slow steps that build and test."""
    with tempfile.TemporaryDirectory() as folder:
        check = steps.Check(Path(folder), rehearsal=True, jobs=1)
        check.environment["PYTHONPATH"] = str(steps.ROOT)
        stage = {name: getattr(check, name) for name in ("machine", "doctor", "timings", "sanitizer")}
        run_stages({1: stage}, 580, Report(Path("gpu-check.json"), rehearsal=True))


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    record_training()
    record_stopped_run(runs.TUNE, "tuned", "finished-tuning.json")
    record_scores()
    record_traits()
    record_evaluation()
    Path("bench-table.txt").write_text(output_of(*runs.BENCH))
    Path("audit.json").write_text(output_of(*runs.AUDIT, status=1))
    record_gpu_check()
