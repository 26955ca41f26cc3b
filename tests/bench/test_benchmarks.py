"""The commands in benchmarks/, at tiny sizes."""

import json
import re
import shutil

import pytest
import torch

import mdm_kernels as mk
from benchmarks import _baselines, _parts, demo, end_to_end, grid, report, targets
from benchmarks._ratios import row, verdict
from mdm_kernels.backends import _registry
from mdm_kernels.testing import IdealDenoiser, assert_law

needs_kernels = pytest.mark.skipif("cpu" not in mk.backends.available("cpu"), reason="needs the compiled CPU backend")


@pytest.mark.parametrize("sampler", [_baselines.cached_ancestral, _baselines.coin_first])
def test_baselines_have_the_three_step_law(sampler):
    """Two positions share a step one time in three, and are then independent. A wrong coin or a stale cache shows."""
    torch.manual_seed(0)
    joint = torch.tensor([[0.6, 0.0], [0.1, 0.3]], dtype=torch.float64)
    ideal = IdealDenoiser(joint)

    def denoiser(x, t):
        return torch.nn.functional.pad(ideal(x), (0, 1), value=5.0)  # The mask's column must never win.

    tokens = sampler(denoiser, torch.full((20_000, 2), 2), 3, 2)
    assert_law(tokens, 2 / 3 * joint + torch.outer(joint.sum(1), joint.sum(0)) / 3)
    with pytest.raises(AssertionError):
        assert_law(tokens, (joint + torch.outer(joint.sum(1), joint.sum(0))) / 2)


@pytest.mark.parametrize("sampler", [_baselines.cached_ancestral, _baselines.coin_first])
def test_baselines_make_no_needless_model_call(sampler):
    calls = []
    torch.manual_seed(0)
    sampler(lambda x, t: calls.append(x.clone()) or torch.zeros(*x.shape, 3), torch.full((1, 4), 2), 300, 2)
    assert len(torch.cat(calls).unique(dim=0)) == len(calls) <= 4


def test_the_model_of_a_whole_run_counts_the_papers_calls():
    free = ("float64 softmax", "coin flips", "one row in PyTorch", "generate, all but the model")
    costs = {**dict.fromkeys(free, 0.0), "model call": 1.0, "logits_at call": 0.5, "float64 race step": 2.0}
    seconds = {name: one["seconds"] / 16 for name, one in end_to_end.compose(costs, 16, 1024, 10_000).items()}
    assert round(seconds[end_to_end.CACHED]) == 8057 + 20_000
    assert (round(seconds[end_to_end.COIN_FIRST]), seconds[end_to_end.OURS]) == (973, 512)


@pytest.mark.parametrize(("value", "most", "word"), [(1.76, 1.75, "MISSED"), (2, 2, "met"), (None, 1, "not measured")])
def test_verdicts(value, most, word):
    assert verdict(row("case", value, "times", most)) == word


def test_the_lead_is_over_the_fastest_baseline_and_a_wrong_kernel_has_none():
    baselines = [{"name": "a baseline", "kind": "peer", "seconds": seconds} for seconds in (9.0, 2.0)]
    for own, lead in [({"seconds": 4.0}, 0.5), ({"problem": "wrong"}, 0.0)]:
        assert (
            grid.lead({"results": [{"name": "mdm_kernels Gumbel", "kind": "ours", **own}, *baselines]}, "Gumbel")
            == lead
        )


def test_parts_are_saved_as_they_go_and_rerun_alone(tmp_path, monkeypatch):
    def interrupted(args):
        yield {"value": 3}
        raise KeyboardInterrupt

    def run(parts, *words):
        _parts.run("trial", parts, str, ["--out", str(tmp_path), *words])
        return [record["value"] for record in _parts.records(_parts.load(tmp_path, "trial"))]

    monkeypatch.setattr(_parts, "_SAVE_EVERY", -1)
    with pytest.raises(KeyboardInterrupt):
        run({"a": lambda args: [{"value": 1}], "b": interrupted})
    assert [part["complete"] for part in _parts.load(tmp_path, "trial").values()] == [True, False]
    assert run({"a": interrupted, "b": lambda args: [{"value": 2}]}, "--only", "b") == [1, 2]
    with pytest.raises(SystemExit, match="holds full results"):
        run({"a": interrupted}, "--quick")


def test_results_keep_a_record_on_a_line_and_each_machine_once(tmp_path):
    found = [{"value": 1, "seconds": [0.5, 0.25]}, {"value": {"nested": [{"a": None}]}}]
    _parts.run("trial", dict.fromkeys("ab", lambda args: found), str, ["--quick", "--out", str(tmp_path)])
    text = (tmp_path / "trial.json").read_text()
    assert text.count('"processor"') == 1 and all(text.count(json.dumps(record)) == 2 for record in found)
    parts = _parts.load(tmp_path, "trial")
    assert _parts.records(parts) == 2 * found and parts["b"]["machine"]["threads"] == torch.get_num_threads()

    (tmp_path / "older.json").write_text(json.dumps({"format": "mdm-kernels-bench", "version": 1, "parts": parts}))
    assert _parts.load(tmp_path, "older") == parts


@pytest.mark.parametrize("page", report.PAGES)
def test_the_pages_show_the_stored_results(page):
    text = report.find(_parts.ROOT / "docs", page).read_text()
    assert report.filled(text, page, _parts.RESULTS) == text, "run python -m benchmarks.report"
    assert (
        text.count("<!-- results:") == len(report.PAGES[page]) + ("results: hardware" in text)
        and "trial run" not in text
    )


def test_a_part_that_was_cut_short_is_not_shown(tmp_path):
    parts = _parts.load(_parts.RESULTS, "caches")
    parts["mdlm"]["complete"] = False
    _parts.save(tmp_path, "caches", parts)
    text = report.filled(report.find(_parts.ROOT / "docs", "caches.md").read_text(), "caches.md", tmp_path)
    assert "Not measured" in text and "M parameters" not in text


@needs_kernels
@pytest.mark.slow
def test_the_commands_fill_every_table_and_leave_the_prose_alone(tmp_path, capsys):
    threads, docs = torch.get_num_threads(), tmp_path / "docs"
    (docs / "guides").mkdir(parents=True)
    for name in report.PAGES:
        shutil.copy(report.find(_parts.ROOT / "docs", name), docs / "guides")
    page = docs / "guides" / "performance.md"
    before, where = page.read_text(), ["--results", str(tmp_path), "--docs", str(docs)]
    with pytest.raises(SystemExit, match="holds no results"):
        report.main(where)
    for command in (grid, end_to_end, targets):
        command.main(["--quick", "--out", str(tmp_path)])
    assert "not measured" not in capsys.readouterr().out.rpartition("log_prob")[2]
    assert torch.get_num_threads() == threads and "run" not in vars(_registry.load("cpu"))

    shutil.copy(_parts.RESULTS / "lookahead.json", tmp_path)
    report.main(where)
    after = page.read_text()
    assert "Not measured" not in after and "is a trial run" in after
    assert "`sample_categorical`" in (docs / "guides" / "README.md").read_text()
    assert "share of memory" in (docs / "guides" / "scoring.md").read_text()
    assert report.filled(after, page.name, tmp_path) == after
    assert report.filled(after, page.name, docs) == report.filled(before, page.name, docs)
    assert {path.name for path in (docs / "figures").iterdir()} == set(report.PLOTS)
    with pytest.raises(ValueError, match="lacks the markers"):  # Or the prose up to the next marker would be lost.
        report.filled(after.replace("<!-- end -->", "", 1), page.name, tmp_path)


def test_the_demo_names_its_backend_and_writes_the_same_text_in_fewer_calls(capsys):
    demo.main(rows=4, vocabulary=257, seconds=1e-4)
    printed = capsys.readouterr().out
    assert f"Backend: {mk.backends.available('cpu')[0]}" in printed and "float32 Gumbel" in printed
    assert "And the king said" in printed and "[MASK]" not in printed
    plain, ahead = map(int, re.findall(r"in (\d+) calls", printed))
    assert "the same text" in printed and ahead < plain / 2
