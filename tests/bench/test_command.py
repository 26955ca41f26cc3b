"""`mdm-kernels bench`, as a user runs it."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import mdm_kernels as mk
from benchmarks import _parts
from mdm_kernels._bench import cell, inputs, memory, peers, report, writing
from mdm_kernels.cli import main


def bench(*words):
    try:
        return main(["bench", "--rows", "4", "--seconds", "0.0001", "--peers", "none", *map(str, words)])
    except SystemExit as stop:
        return stop.code


@pytest.fixture(autouse=True)
def small_banks(monkeypatch):
    monkeypatch.setattr(inputs, "_BANK_LOGITS", 2**10)


def test_every_combination_reaches_the_table_the_json_and_the_plot(tmp_path, capsys):
    out, picture = tmp_path / "new" / "out.json", tmp_path / "out.png"
    words = ["--vocab", 33, "--dtype", "float32", "bfloat16", "--peers", "eager", "--json", out, "--plot", picture]
    assert bench(*words) == 0
    stored, printed = _parts.read(out), capsys.readouterr().out
    assert [(one["rows"], one["vocab"], one["dtype"]) for one in stored["cells"]] == [
        (4, 33, "float32"),
        (4, 33, "bfloat16"),
    ]
    assert stored["machine"]["versions"]["torch"] == torch.__version__ and stored["machine"]["processor"]
    found = {result["name"]: result for result in stored["cells"][1]["results"]}
    assert all(f"mdm_kernels inverse CDF ({backend})" in found for backend in mk.backends.available("cpu"))
    (read,) = (result for name, result in found.items() if name.startswith(peers.READ))
    for name, result in found.items():
        assert name in printed and result["quartiles"][0] <= result["seconds"] <= result["quartiles"][1]
        assert result["gb_per_second"] == pytest.approx(4 * 33 * 2 / result["seconds"] / 1e9, rel=1e-3)
        assert result["reads"] == pytest.approx(result["seconds"] / read["seconds"], rel=1e-3)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_kernel_that_differs_from_the_reference_fails_the_command(monkeypatch, capsys):
    sample = mk.sample
    monkeypatch.setattr(mk, "sample", lambda x, **draw: sample(x if "where" in draw else -x, **draw))
    assert bench("--vocab", 33) == 1
    assert "not the reference's" in capsys.readouterr().out


def test_files_give_their_rows(tmp_path):
    logits = torch.randn(2, 3, 7)
    np.save(tmp_path / "big_endian.npy", logits.numpy().astype(">f4"))
    save_file({"x": torch.ones(2), "logits": logits}, tmp_path / "named.safetensors")
    save_file({"scores": logits}, tmp_path / "only.safetensors")
    for path in tmp_path.iterdir():
        assert torch.equal(inputs.from_file(path), logits.view(6, 7))


def test_a_files_name_stays_text_in_the_terminal_and_the_plot(tmp_path, capsys):
    path = tmp_path / "$\\frac$\x1b[2J.npy"
    np.save(path, np.zeros((3, 7), np.float32))
    assert bench("--logits", path, "--plot", tmp_path / "out.svg") == 0
    assert "\x1b" not in capsys.readouterr().out
    assert report.table(["a|b"], [["<img>"]]).split() == ["|", "a\\|b", "|", "|--------|", "|", "\\<img>", "|"]


def test_a_models_rows_come_from_every_step_of_its_writing():
    rows = writing.Writing(mk.models.load()).rows()
    assert rows.shape == (2 * sum(range(4, 33, 4)), mk.models.load().vocab_size) and rows.isfinite().all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rows", "0"], "whole number"),
        (["--vocab", 2**26 + 1], "to 67108864"),
        (["--rows", 2**31 - 1, "--vocab", 2**14], "GiB is free"),
        (["--logits", "good.npy", "--vocab", "5"], "contradict"),
        (["--logits", "good.npy", "--model", "other"], "contradict"),
        (["--logits", "good.npy", "--json", "good.npy"], "different files"),
        (["--logits", "missing.npy"], "no such file"),
        (["--logits", "good.txt"], "expected a .npy"),
        (["--logits", "cut.npy"], "damaged"),
        (["--logits", "cut.safetensors"], "damaged"),
        (["--logits", "pickled.npy"], "damaged"),
        (["--logits", "ids.npy"], "expected floats"),
        (["--logits", "good.npy", "--dtype", "float16"], "row 1 of good.npy holds NaN or +inf"),
        (["--plot", "out.docx"], "--plot must end in"),
        (["--json", "."], "is a folder"),
    ],
)
def test_bad_input_gets_one_clear_line_before_any_timing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("good.npy", np.array([[0.0, 1.0], [0.0, 1e6]]))
    np.save("ids.npy", np.arange(4))
    np.save("pickled.npy", np.array([{}], dtype=object))
    for name in ("cut.npy", "cut.safetensors"):
        (tmp_path / name).write_bytes((tmp_path / "good.npy").read_bytes()[:-9])
    assert bench(*words) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


@pytest.mark.parametrize(
    "words",
    [
        ["--rows", 2 * 10**9, "--vocab", 1],  # The logits fit, and their tokens do not.
        ["--rows", 4, 2 * 10**9, "--vocab", 33],
        ["--rows", 4, 2 * 10**9, "--logits", "rows.npy"],
        ["--rows", 1, "--vocab", 33, 2**26],
    ],
)
def test_a_size_that_cannot_fit_is_refused_before_anything_is_made(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", np.zeros((2, 3)))
    monkeypatch.setattr(memory, "available", lambda device: 8 * 2**30)
    monkeypatch.setattr(inputs, "Bank", lambda *_: pytest.fail("it began to make the logits"))
    assert bench(*words) == 2
    assert "8.0 GiB is free" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize(("flag", "name"), [("--json", "out.json"), ("--plot", "out.svg")])
def test_a_second_run_on_the_same_output_is_refused(flag, name, tmp_path, monkeypatch, capsys):
    measure, statuses = cell.measure, []

    def measure_beside_a_rival(*arguments):
        monkeypatch.setattr(cell, "measure", measure)
        statuses.append(bench("--vocab", 5, flag, tmp_path / name))
        return measure(*arguments)

    monkeypatch.setattr(cell, "measure", measure_beside_a_rival)
    statuses.append(bench("--vocab", 33, flag, tmp_path / name))
    assert statuses == [2, 0]
    assert f"another run is writing {tmp_path / name}" in capsys.readouterr().err
    assert os.listdir(tmp_path) == [name]


def test_newer_and_foreign_results_are_refused(tmp_path):
    path = tmp_path / "results.json"
    for stored, message in [({"format": report.FORMAT, "version": 2}, "upgrade"), ([1], "not a file of benchmark")]:
        path.write_text(json.dumps(stored))
        with pytest.raises(ValueError, match=message):
            _parts.read(path)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_every_fast_backend_is_timed_and_replayed_beside_a_copy(tmp_path):
    assert bench("--device", "cuda", "--vocab", 4099, "--json", tmp_path / "out.json") == 0
    found = {result["name"]: result for result in _parts.read(tmp_path / "out.json")["cells"][0]["results"]}
    fast = [
        f"mdm_kernels Gumbel ({backend})" for backend in mk.backends.available("cuda") if backend in ("cuda", "triton")
    ]
    assert all(found[name]["seconds"] > 0 and found[name]["graph"]["seconds"] > 0 for name in (peers.COPY, *fast))
