"""Files that the first release wrote still open whole. Where nothing reads a format, we still write all its fields."""

import dataclasses
import json
import re
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mdm_kernels as mk
from benchmarks import _parts
from mdm_kernels._bench import machine, report
from scripts.gpu_check.__main__ import run_stages
from scripts.gpu_check.report import Report
from scripts.gpu_check.steps import Check
from tests.analysis.scorers import save_tiny_scorer
from tests.models import families
from tests.models.samples import command
from tests.released import runs

#: Muon's products are in bfloat16, which other processors and releases of torch round differently.
TRAINING_TOLERANCE = 2e-3


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs.DATA, tmp_path / "copy"))


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def released(name):
    return read(runs.DATA / name)


def fields(value, path=""):
    """Every path into a JSON value, with the kind of what is there."""
    if isinstance(value, dict):
        return {field for key, part in value.items() for field in fields(part, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for part in value for field in fields(part, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def bounds(training):
    return {entry["step"]: entry["validation_bound"] for entry in training["history"]}


def test_a_checkpoints_pieces_give_the_same_ids():
    model, text = mk.models.load("model"), "blue café opens at noon\nred fox runs far away\n"
    assert model.encode(text) == released("text-ids.json")
    assert model.decode(released("text-ids.json")) == text


@pytest.fixture
def muon():
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("the stored run uses Muon, which needs torch 2.9")


def test_a_stopped_training_resumes_to_the_end_that_the_release_reached(capsys, muon):
    status, _, err = command(capsys, *runs.TRAIN)
    assert status == 0, err
    assert f"resuming from step {runs.STOPPED_AT} of" in err
    now, then = read("model/training.json"), released("finished-training.json")
    assert bounds(now) == pytest.approx(bounds(then), abs=TRAINING_TOLERANCE)
    assert now["history"][:1] == released("model/training.json")["history"]
    assert now["settings"].items() >= then["settings"].items()
    for name in ("step", "training_tokens", "validation_tokens", "text_sha256", "unigram_baseline"):
        assert now[name] == pytest.approx(then[name])
    assert fields(now) >= fields(then)
    assert read("model/pieces.json")["pieces"] == released("model/pieces.json")["pieces"]


def test_a_state_of_version_2_resumes_without_the_model_that_it_started_from(capsys):
    shutil.rmtree("model")
    status, _, err = command(capsys, *runs.TUNE)
    assert status == 0, err
    assert f"resuming from step {runs.STOPPED_AT} of" in err
    now, then = read("tuned/training.json"), released("finished-tuning.json")
    assert bounds(now) == pytest.approx(bounds(then), abs=TRAINING_TOLERANCE)
    assert now["settings"] == then["settings"]


def test_a_diffusion_llm_loads_as_its_mdm_kernels_json_says():
    folder = families.save(Path("qwen"), families.network("Qwen3"))
    shutil.copy("mdm_kernels.json", folder)
    model = mk.models.load(folder)
    facts = model.denoiser.facts
    assert (model.mask_id, facts.shift_logits, facts.block_size, *model.defaults["stop"]) == (259, True, 8, 258)


@pytest.mark.parametrize(
    ("words", "name", "table"),
    [
        ([*runs.SCORE_TEXT, "--out", "scores.json"], "scores.json", "scores-table.txt"),
        ([*runs.SCORE_TEXT, "--out", "killed-scores.json"], "scores.json", "scores-table.txt"),
        (runs.SCORE_ANSWERS, "answers.json", "answers-table.txt"),
    ],
)
def test_scores_are_shown_and_finished_as_the_release_did(capsys, words, name, table):
    for _ in range(2):  # The second run reads what the first has rewritten.
        assert command(capsys, *words)[:2] == (0, Path(table).read_text(encoding="utf-8"))
    now, then = read(words[words.index("--out") + 1]), released(name)
    assert now["bounds"][:2] == then["bounds"][:2]
    assert [bound["nats"] for bound in now["bounds"]] == pytest.approx([bound["nats"] for bound in then["bounds"]])
    assert fields(now) >= fields(then)


@pytest.mark.parametrize(
    "words", [[*runs.SCORE_TEXT, "--out", "killed-scores.json"], [*runs.EVALUATE, "--out", "killed-evaluation.json"]]
)
def test_results_that_did_not_record_the_block_size_get_none_from_another(capsys, words):
    save_tiny_scorer("scorer")
    stored = mk.models.load("model")
    blocks = mk.models.MDM(dataclasses.replace(stored.denoiser.config, block_size=2))
    blocks.load_state_dict(stored.denoiser.state_dict())
    blocks.save_pretrained("model")
    status, _, err = command(capsys, *words)
    assert (status, "come out differently now" in err) == (2, True)
    assert read(words[-1]) == released(words[-1])


@pytest.mark.parametrize("lost", ["exp_avg", "momentum_buffer"])
def test_that_comparison_sees_lost_moments(capsys, muon, lost):
    state = "model/training_state.safetensors"
    with safe_open(runs.DATA / state, "pt") as opened:
        metadata = opened.metadata()
    tensors = load_file(runs.DATA / state)
    save_file({key: value * 0 if key.endswith(lost) else value for key, value in tensors.items()}, state, metadata)
    assert command(capsys, *runs.TRAIN)[0] == 0
    expected = bounds(released("finished-training.json"))
    assert bounds(read("model/training.json")) != pytest.approx(expected, abs=TRAINING_TOLERANCE)


def test_a_finished_evaluation_is_shown_and_plotted_with_no_sampling(capsys):
    status, table, err = command(capsys, *runs.EVALUATE)  # The scorer is not even there.
    assert status == 0, err
    for now, then in zip(
        table.splitlines()[1:], Path("evaluation-table.txt").read_text().splitlines()[1:], strict=True
    ):
        assert (now.split()[-10:], "BIASED" in now) == (then.split()[-10:], "BIASED" in then)
    assert Path("evaluation.png").read_bytes().startswith(b"\x89PNG")
    assert read("evaluation.json") == released("evaluation.json")


def test_an_evaluation_goes_on_and_keeps_every_sample(capsys):
    save_tiny_scorer("scorer")
    assert "4 new samples" in command(capsys, *runs.EVALUATE, "--samples", 5, "--batch-size", 1)[2]
    now, then = read("evaluation.json"), released("evaluation.json")
    assert [point["count"] for point in now["points"]] == [5, 5, 3]
    for new, old in zip(now["points"], then["points"], strict=True):
        assert new["samples"][:3] == old["samples"]
        assert (now["settings"] | new["key"]).items() >= (then["settings"] | old["key"]).items()
    assert fields(now["points"]) >= fields(then["points"])
    assert "0 new samples" in command(capsys, *runs.EVALUATE, "--samples", 5)[2]


def test_a_killed_evaluation_keeps_the_samples_in_its_journal(capsys):
    save_tiny_scorer("scorer")
    assert "1 new samples" in command(capsys, *runs.EVALUATE, "--out", "killed-evaluation.json")[2]
    for new, old in zip(read("killed-evaluation.json")["points"], released("evaluation.json")["points"], strict=False):
        assert [sample["text"] for sample in new["samples"]] == [sample["text"] for sample in old["samples"]]


def test_new_samples_are_those_that_the_release_would_have_added(capsys):
    def drawn(results):
        samples = [sample for point in results["points"] for sample in point["samples"]]
        return [(sample["seed"], sample["text"], sample["model_calls"]) for sample in samples]

    save_tiny_scorer("scorer")
    command(capsys, *runs.EVALUATE, "--out", "fresh.json")
    command(capsys, *runs.EVALUATE, *runs.CAPPED, "--out", "fresh.json")
    assert drawn(read("fresh.json")) == drawn(released("evaluation.json"))


def words(table):
    """Every figure and name, line by line. The rule under a header is drawn in another way than it was."""
    return re.findall(r"[^\s|-]+|\n", table.strip())


def shown(results):
    tables = [f"{report.title(cell)}\n\n{report.cell_table(cell)}\n\n" for cell in results["cells"]]
    return f"{''.join(tables)}{machine.summary(results['machine'])}\n"


def test_bench_results_give_their_table_and_a_plot():
    results = _parts.read(Path("bench.json"))
    assert words(shown(results)) == words(Path("bench-table.txt").read_text())
    report.plot(results["cells"], Path("bench.svg"))
    assert all(result["name"] in Path("bench.svg").read_text() for result in results["cells"][0]["results"])


def test_bench_writes_every_field_that_it_did(capsys, monkeypatch):
    monkeypatch.setattr(machine, "cache_bytes", lambda device: 2**14)
    assert command(capsys, *runs.BENCH)[0] == 0
    not_everywhere = (".peak_bytes", ".instruction_set", ".memory_bytes", ".load_average")
    lost = fields(released("bench.json")) - fields(read("bench.json"))
    assert [path for path, _ in lost if not path.endswith(not_everywhere)] == []


def test_an_audits_json_makes_a_report_and_the_same_command_finds_the_same(capsys):
    then = released("audit.json")
    findings = tuple(mk.testing.Finding(**finding) for finding in then["findings"])
    rest = {name: then[name] for name in ("takes", "false_alarm", "budget", "draws", "seconds")}
    assert str(mk.testing.Report(findings, **rest)).startswith("FAILED: bulk\n")
    status, out, _ = command(capsys, *runs.AUDIT)
    now = json.loads(out)
    assert (status, now["draws"]) == (1, then["draws"])
    assert fields(now) >= fields(then)
    for new, old in zip(now["findings"], findings, strict=True):
        assert (new["probe"], new["passed"]) == (old.probe, old.passed)
    assert now["findings"][1]["p_value"] == pytest.approx(findings[1].p_value, rel=1e-3, abs=0)  # The same draws.


def test_a_gpu_checks_steps_give_the_same_file_and_its_timings_their_tables(tmp_path):
    then = released("gpu-check.json")
    stage = {name: lambda deadline, step=step: step for name, step in then["steps"].items()}
    assert run_stages({1: stage}, 10, Report(Path("again.json"), then["rehearsal"])) == then["status"]
    assert fields(read("again.json")) >= fields(then)
    assert read("again.json")["format"] == then["format"]
    found = Check(tmp_path, True, 1).machine(time.monotonic() + 300)
    assert found.keys() >= then["steps"]["machine"].keys() - {"seconds"}
    timings = then["steps"]["timings"]
    assert [words(shown(one)) for one in timings["bench"]] == [words("\n".join(lines)) for lines in timings["tables"]]
