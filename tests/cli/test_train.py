import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from mdm_kernels import _files
from mdm_kernels.cli import main
from mdm_kernels.models import _training_state, load
from tests.models.samples import ROOT, command, copy_of_tiny, refusal

SMALL = ["--hidden-dim", 16, "--heads", 2, "--blocks", 1, "--length", 8, "--batch-size", 8, "--vocab-size", 320]
STATE = "training_state.safetensors"


@pytest.fixture(autouse=True)
def one_thread():
    """Sums depend on the thread count, and a child process must repeat this one's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


TEXT = "".join(random.Random(0).choices(["red fox runs far away\n", "blue café opens at noon\n"], k=400)).encode()


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT)
    return tmp_path / "text.txt"


def train(text, out, *words):
    return ["train", text, "--out", out, *SMALL, *words]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [["--align-lines"], ["--loss", "continuous", "--time-conditioning", "--optimizer", "adamw"]]
)
def test_training_learns_the_text(tmp_path, text, capsys, words):
    size = ["--hidden-dim", 32, "--heads", 4, "--blocks", 2, "--batch-size", 32, "--steps", 160, "--save-every", 100]
    status, out, err = command(capsys, *train(text, tmp_path / "run", *size, "--learning-rate", 0.01, *words))
    report = json.loads((tmp_path / "run/training.json").read_text())
    assert status == 0
    assert report["validation_bound"] < report["unigram_baseline"] / 2
    assert f"validation bound {report['validation_bound']:.3f}" in out
    assert "step 100 of 160" in err
    model = load(tmp_path / "run")
    x = model.infill("blue café [MASK] at noon\nred [MASK]")
    assert model.decode(model.generate([x], temperature=0).tokens[0]) == "blue café opens at noon\nred fox"


def test_validation_text_is_held_out(tmp_path, text, capsys):
    """Catches a leak into the tokenizer or the batches: the model cannot know a tail that it never saw."""
    text.write_bytes(text.read_bytes() + b"zzz qqq jjj\n" * 30)
    command(capsys, *train(text, tmp_path / "run", "--steps", 20, "--validation-fraction", 0.04))
    assert "zz" not in (tmp_path / "run/pieces.json").read_text()
    assert json.loads((tmp_path / "run/training.json").read_text())["validation_bound"] > 5


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bytes(tmp_path, text, capsys):
    """Catches lost moments, a restarted learning rate, and batches or dropout that depend on earlier steps."""
    words = ["--steps", 100, "--save-every", 5, "--dropout", 0.1]
    arguments = [sys.executable, "-m", "mdm_kernels", *map(str, train(text, tmp_path / "killed", *words))]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, cwd=ROOT, env=environment) as child:
        next(line for line in child.stderr if "saved" in line)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    _, _, err = command(capsys, *train(text, tmp_path / "killed", *words))
    assert "resuming from step" in err
    assert "step 95 of 100" in err
    command(capsys, *train(text, tmp_path / "whole", *words))
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")


def test_a_failed_save_leaves_the_last_checkpoint_whole(tmp_path, text, capsys, monkeypatch):
    words = train(text, tmp_path / "run", "--steps", 2)
    command(capsys, *words)
    before = contents(tmp_path / "run")

    def fill_the_disk(path, value, write_json=_files.write_json):
        if path.name != "pieces.json":
            return write_json(path, value)
        path.write_text("half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(_files, "write_json", fill_the_disk)
        assert "No space" in refusal(capsys, *words, "--quiet", "--save-dtype", "float16")
    assert contents(tmp_path / "run") == before


def test_windows_files_train_the_same_model(tmp_path, text, capsys):
    lines = text.read_text(encoding="utf-8").splitlines()
    (tmp_path / "a.txt").write_bytes("\r\n".join(lines[:100]).encode("utf-16"))
    (tmp_path / "b.txt").write_bytes("\r\n".join(lines[100:]).encode("utf-8-sig"))
    command(capsys, *train(text, tmp_path / "plain", "--steps", 2))
    command(capsys, "train", tmp_path / "a.txt", *train(tmp_path / "b.txt", tmp_path / "windows", "--steps", 2)[1:])
    assert weights(tmp_path / "windows") == weights(tmp_path / "plain")


def test_another_checkpoint_or_run_is_never_overwritten(tmp_path, text, capsys):
    foreign, run = copy_of_tiny(tmp_path), tmp_path / "run"
    command(capsys, *train(text, run, "--steps", 2))
    before = contents(foreign), contents(run)
    assert "choose another --out" in refusal(capsys, *train(text, foreign))
    assert "--steps was 2 and is now 3" in refusal(capsys, *train(text, run, "--steps", 3))
    text.write_bytes(text.read_bytes() + b"more")
    assert "the text differs" in refusal(capsys, *train(text, run, "--steps", 2))
    assert (contents(foreign), contents(run)) == before


def test_files_that_are_named_like_another_tokenizers_stay(tmp_path, text, capsys):
    words = train(text, tmp_path / "run", "--steps", 2)
    (tmp_path / "run").mkdir()
    for name in ("vocab.txt", "merges.txt"):  # One is there from the start, and one comes between two saves.
        (tmp_path / "run" / name).write_text("mine")
        assert command(capsys, *words)[0] == 0
    assert contents(tmp_path / "run").items() >= {"vocab.txt": b"mine", "merges.txt": b"mine"}.items()


def other_weights(folder):
    model = load(folder)
    next(model.denoiser.parameters()).data[0, 0] += 1
    model.save_pretrained(folder)


def other_config(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(": 8,", ": 9,"))


def other_weights_and_no_report(folder):
    (folder / "training.json").unlink()
    other_weights(folder)


@pytest.mark.parametrize("change", [other_weights, other_config, other_weights_and_no_report])
@pytest.mark.parametrize("last_bound", [4.0, KeyboardInterrupt], ids=["finished", "stopped"])
def test_repeating_a_run_keeps_a_model_that_was_saved_in_its_folder_since(tmp_path, text, capsys, change, last_bound):
    words = train(text, tmp_path / "run", "--steps", 2, "--save-every", 1)
    with mock.patch("mdm_kernels.models._training.Training.validation_bound", side_effect=[5.0, last_bound]):
        command(capsys, *words)
    change(tmp_path / "run")
    before = contents(tmp_path / "run")
    assert "a model that this run did not save" in refusal(capsys, *words)
    assert contents(tmp_path / "run") == before


def test_a_run_knows_its_own_model_in_any_dtype_and_after_a_kill_within_a_save(tmp_path, text, capsys):
    words = train(text, tmp_path / "run", "--steps", 2, "--save-every", 1)
    save = _training_state.save

    def save_and_die(path, record, *rest):
        save(path, record, *rest)
        if record.step == 2:
            raise KeyboardInterrupt

    with mock.patch.object(_training_state, "save", save_and_die):
        assert command(capsys, *words)[0] == 130
    for dtype in ("bfloat16", "float16", "float32", "float32"):
        assert command(capsys, *words, "--save-dtype", dtype)[0] == 0


def test_a_damaged_or_newer_state_is_refused(tmp_path, text, capsys):
    words, state = train(text, tmp_path / "run", "--steps", 2), tmp_path / "run" / STATE
    command(capsys, *words)
    whole = state.read_bytes()
    save_file({key: value.clone() for key, value in load_file(state).items()}, state, {"record": '{"version": 3}'})
    assert "format version 3" in refusal(capsys, *words)
    state.write_bytes(whole[:-10])
    assert "damaged checkpoint" in refusal(capsys, *words)


def test_divergence_is_an_error_not_a_checkpoint(tmp_path, text, capsys):
    assert "diverged" in refusal(capsys, *train(text, tmp_path / "run", "--learning-rate", 1e30, "--quiet"))
    assert not (tmp_path / "run/model.safetensors").exists()
    assert command(capsys, *train(text, tmp_path / "run", "--steps", 1))[0] == 0  # The folder is still free.


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_two_runs_cannot_share_a_folder(tmp_path, text, capsys):
    with _files.exclusive(tmp_path / "run" / STATE, "--out"):
        assert "another run is writing" in refusal(capsys, *train(text, tmp_path / "run"))


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (b" \n", [], "there is no text"),
        (b"hi", [], "fewer than --length 8"),
        (b"\x7fELF\0\0\0\0\1\2", [], "cannot be read as text"),
        (b"caf\xe9", ["--encoding", "klingon"], "unknown text encoding"),
        (b"one line " * 99, ["--align-lines"], "many lines"),
        (b"text", ["--heads", 3], "twice n_heads"),
        (b"text", ["--steps", 0], "--steps"),
        (b"text", ["--blocks", 10**9], "from 1 to 256"),
        (b"text", ["--learning-rate", "nan"], "--learning-rate"),
        (b"text", ["--device", "abacus"], "abacus"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, text, capsys, content, words, message):
    text.write_bytes(content)
    assert message in refusal(capsys, *train(text, tmp_path / "run", *words))
    assert not (tmp_path / "run").exists()


MOMENT, SQUARES, COUNT = (f"optimizer0/0/{name}" for name in ("exp_avg", "exp_avg_sq", "step"))
#: Changes to a state's tensors or to its record, and words of the refusal.
DAMAGE = {
    "short moment": (lambda tensors, record: tensors.update({MOMENT: torch.zeros(1)}), "exp_avg has shape [1]"),
    "no moment": (lambda tensors, record: tensors.pop(MOMENT), f"lacks {MOMENT}"),
    "no moments": (lambda tensors, record: [tensors.pop(key) for key in (MOMENT, SQUARES, COUNT)], "lacks"),
    "stray moment": (lambda tensors, record: tensors.update({"optimizer7/0/step": torch.ones(())}), "optimizer7"),
    "rounded moment": (lambda tensors, record: tensors.update({MOMENT: tensors[MOMENT].half()}), "float16"),
    "NaN moment": (lambda tensors, record: tensors[MOMENT].fill_(torch.nan), "not finite"),
    "negative squares": (lambda tensors, record: tensors[SQUARES].fill_(-1), "negative"),
    "other count": (lambda tensors, record: tensors[COUNT].fill_(-1), "step is -1"),
    "last tensor cut": (lambda tensors, record: tensors.update({max(tensors): torch.zeros(2)}), "has shape [2]"),
    "negative step": (lambda tensors, record: record.update(step=-1), "step -1 of 4"),
    "step past the end": (lambda tensors, record: record.update(step=5), "step 5 of 4"),
    "step zero": (lambda tensors, record: record.update(step=0), "history ends at step 2"),
    "no history": (lambda tensors, record: record.update(history=[]), "history ends at step 0"),
    "odd history": (lambda tensors, record: record.update(history=[3]), "history is not"),
    "repeated history": (lambda tensors, record: record.update(history=record["history"] * 2), "out of order"),
    "NaN bound": (lambda tensors, record: record["history"][0].update(validation_bound=torch.nan), "history is not"),
    "stray setting": (lambda tensors, record: record["settings"].update(colour=1), "settings"),
    "fewer pieces": (lambda tensors, record: record["pieces"].pop(), "has shape"),
}


HALF_WAY = ["--steps", 4, "--save-every", 2]


@pytest.fixture(scope="module")
def stopped_half_way(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    (folder / "text.txt").write_bytes(TEXT)
    with mock.patch("mdm_kernels.models._training.Training.validation_bound", side_effect=[5.0, KeyboardInterrupt]):
        assert main(list(map(str, train(folder / "text.txt", folder / "run", *HALF_WAY)))) == 130
    return folder / "run"


@pytest.mark.parametrize("damage", DAMAGE)
def test_all_that_is_restored_is_checked(tmp_path, text, stopped_half_way, capsys, damage):
    """A fused optimizer writes past the end of a moment that is too short."""
    words, state = train(text, tmp_path / "run", *HALF_WAY), tmp_path / "run" / STATE
    shutil.copytree(stopped_half_way, tmp_path / "run")
    tensors = {key: value.clone() for key, value in load_file(state).items()}
    with safe_open(state, "pt") as opened:
        record = json.loads(opened.metadata()["record"])
    change, message = DAMAGE[damage]
    change(tensors, record)
    save_file(tensors, state, {"record": json.dumps(record)})
    before = contents(tmp_path / "run")
    error = refusal(capsys, *words)
    assert f"damaged checkpoint: {state}" in error
    assert message in error
    assert contents(tmp_path / "run") == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs signal masks")
def test_ctrl_c_does_not_wait_for_the_tokenizer(tmp_path, text, capsys):
    released, finished = threading.Event(), threading.Event()

    def learn_as_native_code_does(lines, trainer):
        """The thread that runs this acts on no signal until it returns."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(10)
        finished.set()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        with mock.patch("tokenizers.Tokenizer", return_value=mock.Mock(train_from_iterator=learn_as_native_code_does)):
            assert command(capsys, *train(text, tmp_path / "run")) == (130, "", "mdm-kernels: interrupted\n")
        assert not finished.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, handler)
    assert not (tmp_path / "run").exists()
