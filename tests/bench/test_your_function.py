"""`mdm-kernels bench module:function`, and `mk.testing.bench`."""

import functools
import sys
from pathlib import Path

import pytest
import torch

import mdm_kernels as mk
from benchmarks import _parts
from mdm_kernels._bench import inputs, writing
from mdm_kernels.cli import main
from mdm_kernels.testing import _bench

SOURCE = """
import mdm_kernels as mk

def right(probs):
    print("chatter")
    return mk.sample_probs(probs)

def in_place(logits):
    return mk.sample_probs(logits.sub_(logits.amax(-1, keepdim=True)).exp_())

def greedy(probs):
    return probs.argmax(-1)

def raises(probs):
    raise KeyError("oops\\nagain")

def exits(probs):
    raise SystemExit(0)

def whole_rows(probs):
    return probs.argsort(-1)
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(inputs, "_BANK_LOGITS", 2**10)
    for module in (mk.testing, _bench):
        monkeypatch.setattr(module, "audit", functools.partial(module.audit, probes=["bulk"]))
    (tmp_path / "mine.py").write_text(SOURCE)


def bench(name, *words):
    flags = ["--rows", "2000", "--seconds", "0.0001", "--peers", "eager", "--budget", "0.01", "--json", "out.json"]
    return main(["bench", f"mine.py:{name}", *flags, *(words or ["--vocab", "33"])])


def stored():
    return {result["name"]: result for result in _parts.read(Path("out.json"))["cells"][0]["results"]}


def test_a_right_function_is_timed_beside_the_others(capsys):
    assert bench("right") == 0
    printed, found = capsys.readouterr().out, stored()
    assert found["your function"]["exact"] and found["your function"]["reads"] > 0
    assert not any("problem" in result for result in found.values())
    assert "zipf probabilities" in printed and "PASSED" in printed and "chatter" not in printed
    assert "a budget under 1 can miss" in printed


def test_a_biased_function_is_timed_and_fails_the_command(capsys):
    assert bench("greedy") == 1
    assert "FAILED: bulk" in capsys.readouterr().out
    assert not stored()["your function"]["exact"] and stored()["your function"]["seconds"] > 0


def test_a_function_that_overwrites_its_input_gets_copies(monkeypatch):
    rotations, make = [], inputs.Rotation
    monkeypatch.setattr(inputs, "Rotation", lambda *args: rotations.append(make(*args)) or rotations[-1])
    assert bench("in_place", "--takes", "logits", "--vocab", "33") == 0
    assert (rotations[0].copies <= 0).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [("raises", "it raised KeyError"), ("exits", "it raised SystemExit"), ("whole_rows", "returned shape [2000, 33]")],
)
def test_a_broken_function_gets_one_line(name, message, capsys):
    assert bench(name) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_a_models_run_is_shared_out(monkeypatch, capsys):
    model = mk.models.load()
    monkeypatch.setattr(mk.models, "load", lambda *args, **options: model)
    assert bench("right", "--model", "any", "--rows", "4") == 0
    assert "Sampling with your function" in capsys.readouterr().out
    assert all(_parts.read(Path("out.json"))["run_seconds"][name] > 0 for name in ("model", "ours", "yours"))
    text = writing.describe({"model": 3.0, "ours": 1.0, "yours": 9.0})
    assert "1.00 s, which is 25.0%" in text and "9.00 s, which is 75.0%" in text


def test_from_python():
    race = functools.partial(mk.testing.bench, rows=8, vocab_size=300, seconds=1e-4, budget=0.01)
    right = race(mk.sample, "logits", dtype=torch.bfloat16)
    assert right.audit.passed and right.results["your function"]["seconds"] > 0 and "two-level" in str(right)
    assert not race(lambda probs: probs.argmax(-1)).audit.passed
    with pytest.raises(ValueError, match="it returned a NoneType"):
        race(lambda probs: None)
