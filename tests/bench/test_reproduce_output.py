"""`python -m benchmarks.reproduce` keeps other runs off its folder, and saves in linear work."""

import json
from types import SimpleNamespace

import pytest

pytest.importorskip("matplotlib")

import mdm_kernels as mk
from benchmarks.reproduce import arms
from benchmarks.reproduce.__main__ import main
from mdm_kernels import _files
from mdm_kernels.analysis import _sweep


def test_a_second_run_in_the_same_folder_is_refused_before_it_loads_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(mk.models, "load", lambda name: main(["--out", str(tmp_path), "--overwrite"]))
    with pytest.raises(SystemExit, match=r"another run is writing .*samples\.json"):
        main(["--out", str(tmp_path)])


def test_batches_do_not_each_rewrite_the_file_and_survive_an_interrupt(tmp_path, monkeypatch):
    def run(sweep, *_):
        for number in range(200):
            sweep.add({"arm": 0}, [dict.fromkeys(_sweep._NUMBERS, 1 + number)])
        raise KeyboardInterrupt

    model = SimpleNamespace(denoiser=mk.models.MaskedLM.__new__(mk.models.MaskedLM), prompt=lambda length: None)
    monkeypatch.setattr(mk.models, "load", lambda name: model)
    monkeypatch.setattr(mk.analysis.Scorer, "from_pretrained", lambda name: None)
    monkeypatch.setattr(arms, "run", run)
    writes, atomic_path = [], _files.atomic_path
    monkeypatch.setattr(_files, "atomic_path", lambda path: writes.append(path) or atomic_path(path))
    with pytest.raises(KeyboardInterrupt):
        main(["--out", str(tmp_path), "--body", "float32"])
    assert 0 < len(writes) < 20
    assert len(json.loads((tmp_path / "samples.json").read_text())["points"][0]["samples"]) == 200
