import json
import math
import os
import shutil
import signal
import subprocess
import sys
from unittest.mock import PropertyMock

import pytest

import mdm_kernels as mk
from mdm_kernels.analysis import _plots
from mdm_kernels.analysis._sweep import Sweep
from mdm_kernels.models import TextModel
from tests.analysis.scorers import save_tiny_scorer
from tests.models.samples import ROOT, TINY, command, copy_of_tiny, refusal, tiny_mdm


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return save_tiny_scorer(tmp_path_factory.mktemp("scorer"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results" / "sweep.json"


@pytest.fixture
def words(scorer, out):
    return ["evaluate", "--model", TINY, "--scorer", scorer, "--length", 6, "--samples", 4, "--out", out]


@pytest.fixture
def figures(monkeypatch):
    """The plots, not rendered: that takes longer than the rest of a run."""
    made = []
    monkeypatch.setattr(_plots, "save", lambda figure, *_: made.append(figure))
    return made


def points(out):
    return json.loads(out.read_text())["points"]


def texts(out):
    return [[sample["text"] for sample in point["samples"]] for point in points(out)]


def test_it_reports_what_the_library_measures_of_generates_samples(capsys, words, out, scorer):
    status, table, err = command(capsys, *words, "--temperature", "0.5,2", "--steps", 3, "--prompt", "1 2")
    assert status == 0, err
    assert "8 new samples" in err
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    same = ["--model", TINY, "--length", 6, "--samples", 4, "--temperature", 2, "--steps", 3, "--prompt", "1 2"]
    lines = command(capsys, "generate", *same, "--seed", 0, "--format", "jsonl")[1].splitlines()
    samples, point = [json.loads(line) for line in lines], points(out)[1]
    assert texts(out)[1] == [sample["text"] for sample in samples] != texts(out)[0]
    perplexity = mk.analysis.generative_perplexity(texts(out)[1], scorer, prompts=["1 2"] * 4)
    assert point["perplexity"] == pytest.approx(perplexity._asdict(), rel=1e-5)
    entropy = mk.analysis.sentence_entropy([sample["tokens"][2:] for sample in samples]).mean()
    assert (point["entropy"]["value"], point["model_calls"]) == (pytest.approx(float(entropy)), 3)
    assert f"{perplexity.value:.1f} (" in table.splitlines()[2]


def test_flags_that_keep_the_distribution_add_to_a_point_and_others_make_a_new_one(capsys, words, out, figures):
    words += ["--allow", 3, 4, 5, "--bias", "3=1", "--final-temperature", 0.5]
    assert command(capsys, *words)[0] == 0
    assert set(" ".join(texts(out)[0]).split()) == {"3", "4", "5"}
    faster = ["--lookahead", 4, "--cache", "off", "--sampler", "first_hitting", "--samples", 6]
    assert "2 new samples" in command(capsys, *words, *faster)[2]
    for flag, value in {"stop": 4, "presence-penalty": 1, "schedule": "cosine", "allow": 6}.items():
        assert "4 new samples" in command(capsys, *words, f"--{flag}", value)[2]
    assert [point["count"] for point in points(out)] == [6, 4, 4, 4, 4]


def test_the_scorers_revision_is_the_one_that_is_loaded(capsys, words, figures, monkeypatch):
    asked = []
    load = mk.analysis.Scorer.from_pretrained

    def recording(name, *, revision, **options):
        asked.append(revision)
        return load(name, **options)

    monkeypatch.setattr(mk.analysis.Scorer, "from_pretrained", recording)
    assert command(capsys, *words, "--scorer-revision", "v2")[0] == 0
    assert asked == ["v2"]


def test_a_killed_run_resumes_to_the_same_samples(capsys, words, out, figures, monkeypatch):
    words += ["--steps", "2,4", "--sampler", "ancestral"]
    assert command(capsys, *words)[0] == 0
    whole, add = texts(out), Sweep.add

    def add_then_die(self, key, samples):
        add(self, key, samples)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "add", add_then_die)
        assert command(capsys, *words, "--batch-size", 1, "--overwrite")[0] == 130
    assert texts(out) == [whole[0][:1]]
    assert "7 new samples" in command(capsys, *words, "--batch-size", 2)[2]
    assert texts(out) == whole
    assert "0 new samples" in command(capsys, *words, "--samples", 2)[2]
    assert texts(out) == whole


KILLED_AFTER_SEVEN = """
import os, signal, sys
from mdm_kernels.analysis._sweep import Sweep
from mdm_kernels.cli import main

def add_or_die(self, key, samples, add=Sweep.add):
    add(self, key, samples)
    if len(self.samples(key)) == 7:
        os.kill(os.getpid(), signal.SIGKILL)

Sweep.add = add_or_die
main(sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_sigkill_loses_no_batch_and_leaves_no_claim_or_litter(capsys, out, figures):
    words = ["evaluate", "--oracle", "--length", 6, "--steps", 2, "--samples", 9, "--batch-size", 1, "--out", out]
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_SEVEN, *map(str, words)], cwd=ROOT, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "2 new samples" in command(capsys, *words)[2]
    assert os.listdir(out.parent) == [out.name]
    resumed = points(out)
    command(capsys, *words, "--overwrite")
    assert points(out) == resumed


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("shared", ["--out", "--out through a link", "--plot"])
def test_a_second_run_on_the_same_output_is_refused_at_once(capsys, words, out, figures, monkeypatch, tmp_path, shared):
    (tmp_path / "link.json").symlink_to(out)
    rival = {
        "--out": ["--overwrite"],
        "--out through a link": ["--out", tmp_path / "link.json"],
        "--plot": ["--out", out.with_suffix(".txt"), "--plot", out.with_suffix(".png")],
    }[shared]
    generate, refusals = TextModel.generate, []

    def generate_beside_a_rival(*arguments, **options):
        monkeypatch.setattr(TextModel, "generate", generate)
        capsys.readouterr()
        refusals.append(refusal(capsys, *words, "--temperature", 2, *rival))
        return generate(*arguments, **options)

    monkeypatch.setattr(TextModel, "generate", generate_beside_a_rival)
    assert command(capsys, *words)[0] == 0
    assert "another run is writing" in refusals[0] and shared.split()[0] in refusals[0]
    assert command(capsys, *words, "--temperature", 2)[0] == 0
    assert [(point["key"]["temperature"], point["count"]) for point in points(out)] == [(1, 4), (2, 4)]


def test_saving_is_linear_in_the_samples(capsys, words, out, figures, monkeypatch):
    dumps, sizes = json.dumps, []

    def measured_dumps(*arguments, **options):
        text = dumps(*arguments, **options)
        sizes.append(len(text) if '"loss"' in text else 0)
        return text

    monkeypatch.setattr(json, "dumps", measured_dumps)
    assert command(capsys, *words, "--samples", 60, "--batch-size", 1, "--steps", 1)[0] == 0
    assert points(out)[0]["count"] == 60
    assert out.stat().st_size <= sum(sizes) < 5 * out.stat().st_size  # Writing it whole each time takes 30 times.


def test_a_capped_run_joins_the_plot_and_is_labelled_as_biased(capsys, words, out, figures):
    words += ["--steps", "2,8", "--sampler", "ancestral"]
    command(capsys, *words)
    _, table, err = command(capsys, *words, "--gumbel-cap", 1)
    assert ("BIASED" in err, table.count("BIASED"), table.count("ancestral")) == (True, 2, 4)
    assert texts(out)[1] != texts(out)[3]
    labels = [text.get_text() for text in figures[-1].legends[0].get_texts()]
    assert labels == ["ancestral, BIASED cap 1, by steps", "ancestral, by steps"]
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in figures[-1].axes)


def test_samples_of_another_model_or_scorer_are_never_mixed_in(capsys, words, out, figures, tmp_path, scorer):
    folder, scorer = copy_of_tiny(tmp_path), shutil.copytree(scorer, tmp_path / "scorer")
    words += ["--model", folder, "--scorer", scorer]
    command(capsys, *words)
    before = out.read_bytes()
    words += ["--samples", 5]
    for flag, name in {"--prompt": "prompts", "--seed": "seed", "--scorer-revision": "scorer_revision"}.items():
        assert f"was made with {name} = " in refusal(capsys, *words, flag, 5)
    judge = mk.analysis.Scorer.from_pretrained(scorer).model
    next(judge.parameters()).data[0, 1] += 1
    judge.save_pretrained(scorer)
    capsys.readouterr()
    assert "scorer_checksum" in refusal(capsys, *words)
    tiny_mdm(block_size=2).save_pretrained(folder)
    assert "block_size = None, not 2" in refusal(capsys, *words, "--samples", 4)
    trained = tiny_mdm()
    next(trained.parameters()).data += 1
    trained.save_pretrained(folder)
    assert "weights_digest" in refusal(capsys, *words)
    assert "was made with" in refusal(capsys, "evaluate", "--oracle", "--length", 6, "--out", out)
    assert out.read_bytes() == before


def test_samples_of_another_default_length_are_not_mixed_in(capsys, scorer, out, figures, monkeypatch):
    words = ["evaluate", "--model", TINY, "--scorer", scorer, "--steps", 2, "--out", out]
    length = PropertyMock(return_value=4)
    monkeypatch.setattr(TextModel, "prompt_length", length, raising=False)
    assert command(capsys, *words, "--samples", 2)[0] == 0
    length.return_value = 6
    assert "model_length = 4, not 6" in refusal(capsys, *words, "--samples", 3)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "[1, 2]", "does not hold results"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "upgrade"),
        (lambda text: text.replace('"loss": ', '"loss": -'), "damaged"),
        (lambda text: text.replace('"key": {', '"key": 1, "old": {'), "damaged"),
    ],
)
def test_a_file_that_cannot_be_resumed_is_left_alone(capsys, words, out, figures, edit, cause):
    command(capsys, *words)
    out.write_text(edited := edit(out.read_text()))
    assert cause in refusal(capsys, *words)
    assert out.read_text() == edited


def test_prompts_from_a_file_take_turns_and_a_dollar_in_a_name_is_text(capsys, words, out, tmp_path):
    (tmp_path / "prompts").write_bytes("1 2 3\r\n\r\n4\r\n".encode("utf-16"))
    folder = copy_of_tiny(tmp_path / r"$\nonsense{$")
    plot = ["--model", folder, "--plot", tmp_path / "plot.svg", "--sampler", "confidence", "--temperature", 0]
    status, _, err = command(capsys, *words, *plot, "--prompt-file", tmp_path / "prompts")
    assert status == 0, err
    assert [text.split()[0] for text in texts(out)[0]] == ["1", "4", "1", "4"]
    assert points(out)[0]["entropy"]["value"] <= 1.7918  # log 6: neither prompts nor padding count.


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--steps", "4,,8"], "--steps"),
        (["--samples", 1], "--samples"),
        (["--samples", 2 * 10**9], "samples that one run can hold"),
        (["--samples", 2**21, "--steps", "1,2", "--temperature", "1,2"], "one run can hold"),
        (["--steps", 2 * 10**9], "steps must be at most"),
        (["--length", 2 * 10**9], "new tokens"),
        (["--plot", "plot.txt"], "--plot must end"),
        (["--out", "same.png"], "would replace"),
        (["--out", "."], "is a folder"),
        (["--sampler", "ancestral"], "steps"),
        (["--sampler", "first_hitting,fastest"], "invalid choice: 'fastest'"),
        (["--sampler", "first_hitting", "threshold=0.5"], "--threshold needs --sampler confidence"),
        (["--sampler", "confidence", "threshold"], "expected OPTION=VALUES"),
        (["--sweep", "colour=1,2"], "names no sampler, draw or token flag"),
        (["--sweep", "top-p=0.5,2"], "--top-p"),
        (["--sweep", "lookahead=1,4"], "cannot be swept"),
        (["--sweep", "guidance=0,nan"], "guidance"),
        (["--sampler", "no_such_module:Sampler"], "cannot import"),
        (["--oracle"], "--model does not apply"),
        (["--scorer", TINY], "not a causal"),
        (["--length", 10**6], "new tokens"),
    ],
)
def test_a_usage_error_is_one_line_and_writes_nothing(capsys, words, out, more, cause, monkeypatch):
    monkeypatch.setattr(Sweep, "add", lambda *_: pytest.fail("it began to sample"))
    assert cause in refusal(capsys, *words, *more)
    assert not out.parent.exists()


def test_an_unrelated_picture_stays_and_our_own_plot_is_redrawn(capsys, words, out):
    out.parent.mkdir()
    out.with_suffix(".png").write_bytes(b"a holiday")
    for _ in range(2):
        assert "sweep.2.png" in command(capsys, *words)[2]
    assert out.with_suffix(".png").read_bytes() == b"a holiday"
    assert sorted(os.listdir(out.parent)) == ["sweep.2.png", "sweep.json", "sweep.png"]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_samplers_and_options_are_compared_in_one_file_against_model_calls(capsys, words, out, figures):
    compared = ["--sampler", "first_hitting,ancestral", "steps=1,3", "--sampler", "confidence", "threshold=0,1"]
    status, table, err = command(capsys, *words, *compared)
    assert status == 0, err
    assert legend(figures[0]) == ["ancestral, by steps", "confidence, by threshold", "first_hitting, by steps"]
    assert figures[0].axes[0].get_xlabel() == "model calls"
    assert list(figures[0].axes[0].containers[1][0].get_xdata()) == [1, 6]
    assert "confidence, threshold 1 " in table
    same = ["--model", TINY, "--length", 6, "--samples", 4, "--seed", 0, "--sampler", "confidence", "--threshold", 1]
    assert texts(out)[5] == command(capsys, "generate", *same)[1].strip().split("\n\n")


@pytest.mark.parametrize(
    ("sweep", "values", "axis"),
    [
        ("top-p=0.9,0.5", [0.9, 0.5], "top_p"),
        ("anneal=off,on", [None, True], "model calls"),
        ("schedule=cosine;linear_sigma:0,9", ["Cosine(", "LinearSigma("], "model calls"),
    ],
)
def test_any_option_can_be_swept(capsys, words, out, figures, sweep, values, axis):
    assert command(capsys, *words, "--sampler", "confidence", "--noise", 3, "--steps", 3, "--sweep", sweep)[0] == 0
    found = [point["key"].get(sweep.partition("=")[0].replace("-", "_")) for point in points(out)]
    assert all(str(one).startswith(str(value)) for one, value in zip(found, values, strict=True))
    assert (figures[0].axes[0].get_xlabel(), len(legend(figures[0]))) == (axis, 1)


def test_under_the_oracle_the_quality_is_the_kl(capsys, out, figures):
    words = ["evaluate", "--oracle", "--length", 4, "--samples", 512, "--batch-size", 256, "--out", out]
    status, table, err = command(capsys, *words, "--steps", "1,4")
    assert status == 0, err
    chain = mk.testing.MarkovChain.counting()
    at_once = 3 * float((-chain.transitions.log()).mean() - math.log(16))  # Each token is then uniform.
    parallel, exact = (point["kl"] for point in points(out))
    assert parallel["low"] < at_once < parallel["high"] < parallel["low"] + 0.5
    assert exact == {"value": 0, "low": 0, "high": 0}
    assert "kl (95%)" in table
    assert figures[0].axes[0].get_xlabel() == "model calls"
    assert "keeps only its confident draws" in refusal(capsys, *words, "--sampler", "confidence")


def test_a_users_class_takes_its_keywords_and_is_another_sampler_once_edited(capsys, out, figures, tmp_path):
    source = "import mdm_kernels as mk\nclass Mine(mk.FirstHitting):\n    def __init__(self, width):\n"
    words = ["evaluate", "--oracle", "--length", 8, "--samples", 2, "--out", out]
    for steps in ("8 // width", "max(1, 4 // width)"):
        (tmp_path / "mine.py").write_text(f"{source}        super().__init__({steps})\n")
        status, _, err = command(capsys, *words, "--sampler", f"{tmp_path / 'mine.py'}:Mine", "width=1,4")
        assert status == 0, err
    assert [(point["key"]["Mine.width"], point["model_calls"]) for point in points(out)] == [
        (1, 8),
        (4, 2),
        (1, 4),
        (4, 1),
    ]
    assert len(legend(figures[-1])) == 2
