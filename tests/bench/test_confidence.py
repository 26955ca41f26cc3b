"""`mdm-kernels bench --confidence`, at tiny shapes."""

import pytest
import torch

from benchmarks import _parts
from mdm_kernels._bench import confidence, report
from mdm_kernels.cli import main
from mdm_kernels.compat import fast_dllm, llada


@pytest.fixture(autouse=True)
def tiny_shapes(monkeypatch):
    monkeypatch.setattr(
        confidence, "CONFIDENCE", confidence.CONFIDENCE._replace(batch=2, block=4, vocabulary=50, mask_id=49)
    )
    monkeypatch.setattr(confidence, "LLADA", confidence.LLADA._replace(prompt=3, block=8, vocabulary=70, mask_id=66))


def bench(*words):
    try:
        return main(["bench", "--confidence", "--seconds", "0.0001", *map(str, words)])
    except SystemExit as stop:
        return stop.code


def test_both_steps_reach_the_table_and_the_json_beside_their_plain_forms(tmp_path, capsys):
    assert bench("--json", tmp_path / "out.json") == 0
    stored, printed = _parts.read(tmp_path / "out.json"), capsys.readouterr().out
    assert [(step["case"], step["shape"]) for step in stored["steps"]] == [
        ("confidence step", [2, 4, 50]),
        ("LLaDA step", [1, 11, 70]),
    ]
    for step in stored["steps"]:
        assert {result["kind"] for result in step["results"]} == {"ours", "peer"}
        for result in step["results"]:
            assert result["name"] in printed and result["seconds"] > 0
            assert result["exact"] == (result["name"] not in stored["not_exact_because"])


def right_tokens_in_the_wrong_order(generate):
    return lambda *args, **options: generate(*args, **options, remasking="random")


def two_tokens(transfer):
    return lambda *args, **options: transfer(*args[:-1], 2, **options)


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [(llada, "generate", right_tokens_in_the_wrong_order), (fast_dllm, "get_transfer_index", two_tokens)],
)
def test_a_replacement_that_differs_from_the_reference_fails_the_command(module, name, fault, monkeypatch, capsys):
    torch.manual_seed(0)
    monkeypatch.setattr(module, name, fault(getattr(module, name)))
    assert bench("--peers", "none") == 1
    printed = capsys.readouterr().out
    assert printed.count("not the reference's") == 1 and "PyTorch" not in printed


@pytest.mark.parametrize(
    "words", [["--rows", 1024], ["--vocab", 5], ["--dtype", "float32"], ["--plot", "out.png"], ["--takes", "probs"]]
)
def test_the_flags_of_draws_are_refused(words, capsys):
    assert bench(*words) == 2
    assert f"contradicts {words[0]}" in capsys.readouterr().err


def test_graph_times_and_failures_reach_the_table():
    timed = {"exact": True, "seconds": 2e-5, "quartiles": [2e-5, 2e-5], "runs": 3}
    graphs = {"a": {"graph": {"seconds": 7e-6}}, "b": {"graph": {"problem": "failed: no"}}, "c": {}}
    text = report.cell_table({"results": [{"name": name, **timed, **graph} for name, graph in graphs.items()]})
    assert [line.split("|")[-2].strip() for line in text.splitlines()[2:5]] == ["7.00 us", "failed", ""]
    assert text.endswith("- b, in a graph: failed: no")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_steps_are_also_replayed(tmp_path):
    assert bench("--device", "cuda", "--json", tmp_path / "out.json") == 0
    for step in _parts.read(tmp_path / "out.json")["steps"]:
        assert {one["kind"] for one in step["results"] if "seconds" in one.get("graph", {})} == {"ours", "peer"}
