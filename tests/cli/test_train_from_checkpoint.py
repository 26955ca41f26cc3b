"""`train --block-size` and `train --init-from`."""

import json
import random
import shutil
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from mdm_kernels.cli import main
from mdm_kernels.models import MDM, MDMConfig, _checkpoint, load
from mdm_kernels.models._training import Training
from tests.cli.test_train import STATE, contents, train
from tests.models.samples import command, copy_of_tiny, needs_hub_model, refusal

WORDS = ["red", "fox", "runs", "far", "away", "blue", "café", "opens", "at", "noon", "\n", "\n\n", "?"]
TEXT = "".join(random.Random(0).choices(["red fox runs far away\n", "blue café opens at noon\n\n"], k=400)).encode()


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "text.txt").write_bytes(TEXT)
    assert main(list(map(str, train(folder / "text.txt", folder / "run", "--steps", 30, "--dropout", 0.1)))) == 0
    return folder / "run"


@pytest.fixture
def base(tmp_path, trained):
    """A checkpoint from `train`, with pieces."""
    return shutil.copytree(trained, tmp_path / "base")


@pytest.fixture
def foreign(tmp_path):
    """A checkpoint with a tokenizer.json, whose last id is the mask."""
    tokenizers = pytest.importorskip("tokenizers")
    ids = {word: index for index, word in enumerate([*WORDS, "MASK"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "?"))
    split = tokenizers.pre_tokenizers.Split
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [split(" ", "removed"), split(tokenizers.Regex("\n+"), "isolated")]
    )
    MDM(MDMConfig(len(ids), 8, 16, 4, 1, 2)).save_pretrained(tmp_path / "foreign")
    tokenizer.save(str(tmp_path / "foreign/tokenizer.json"))
    return tmp_path / "foreign"


def tune(text, source, out, *words):
    return ["train", text, "--init-from", source, "--out", out, "--steps", 4, "--batch-size", 8, *words]


def report(folder):
    return json.loads((folder / "training.json").read_text())


def record(folder):
    with safe_open(folder / STATE, "pt") as opened:
        return json.loads(opened.metadata()["record"])


def stop_at_step_two(capsys, words):
    save = Training.save

    def save_and_stop(*arguments, **keywords):
        save(*arguments, **keywords)
        raise KeyboardInterrupt

    with mock.patch.object(Training, "save", save_and_stop):
        assert command(capsys, *words, "--save-every", 2)[0] == 130


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["--loss", "continuous", "--time-conditioning", "--optimizer", "adamw"]])
def test_a_block_model_learns_the_text(tmp_path, text, capsys, words):
    size = ["--hidden-dim", 32, "--heads", 4, "--blocks", 2, "--batch-size", 16, "--steps", 120, "--block-size", 3]
    assert command(capsys, *train(text, tmp_path / "run", *size, "--learning-rate", 0.01, *words))[0] == 0
    assert report(tmp_path / "run")["validation_bound"] < report(tmp_path / "run")["unigram_baseline"] / 2
    model = MDM.from_pretrained(tmp_path / "run")
    assert model.config.block_size == 3


def test_the_command_line_writes_with_a_block_model_in_its_blocks(tmp_path, text, capsys):
    command(capsys, *train(text, tmp_path / "run", "--steps", 2, "--block-size", 4))
    assert command(capsys, "generate", "--model", tmp_path / "run", "--quiet")[0] == 0
    model = load(tmp_path / "run")
    assert sorted(model.generate(model.prompt("red", 7), seed=0).order[0, :4].tolist()) == [-1, 0, 1, 2]


def test_every_run_writes_the_same_version_of_the_state(base):
    assert record(base)["version"] == 2


def test_a_block_run_resumes_to_the_same_bytes_and_only_with_its_block_size(tmp_path, text, capsys):
    words = ["--steps", 4, "--save-every", 2, "--block-size", 4]
    stop_at_step_two(capsys, train(text, tmp_path / "stopped", *words))
    assert "--block-size was 4 and is now not given" in refusal(capsys, *train(text, tmp_path / "stopped", *words[:4]))
    assert "resuming from step 2" in command(capsys, *train(text, tmp_path / "stopped", *words))[2]
    command(capsys, *train(text, tmp_path / "whole", *words))
    assert contents(tmp_path / "stopped") == contents(tmp_path / "whole")


def test_init_from_takes_the_weights_shape_and_tokenizer(tmp_path, text, base, capsys):
    text.write_bytes(b"other words, from which other pieces would be learned\n" * 50)
    before, out = contents(base), tmp_path / "tuned"
    status, _, err = command(capsys, *tune(text, base, out, "--learning-rate", 1e-9))
    assert status == 0
    assert f"starting from {base}: validation bound" in err
    assert contents(base) == before
    for name in ("config.json", "pieces.json"):
        assert contents(out)[name] == before[name]
    torch.testing.assert_close(load_file(out / "model.safetensors"), load_file(base / "model.safetensors"))


def test_what_no_weight_shows_may_change_and_is_then_inherited(tmp_path, text, base, capsys):
    changes = ["--block-size", 4, "--length", 64, "--dropout", 0]  # The last two are the flags' defaults.
    assert command(capsys, *tune(text, base, tmp_path / "blocks", *changes))[0] == 0
    config = MDM.from_pretrained(tmp_path / "blocks").config
    assert (config.block_size, config.model_length, config.dropout, config.hidden_dim) == (4, 64, 0, 16)
    assert command(capsys, *tune(text, tmp_path / "blocks", tmp_path / "again"))[0] == 0
    assert MDM.from_pretrained(tmp_path / "again").config == config


def test_the_first_commands_shape_flags_may_be_repeated(tmp_path, text, base, capsys):
    assert command(capsys, *train(text, tmp_path / "tuned", "--steps", 1, "--init-from", base))[0] == 0


@pytest.mark.parametrize(
    "words",
    [
        ["--hidden-dim", 160],
        ["--blocks", 4],
        ["--heads", 4],
        ["--cond-dim", 2],
        ["--vocab-size", 257],
        ["--time-conditioning"],
    ],
)
def test_a_flag_that_the_weights_contradict_is_refused(tmp_path, text, base, capsys, words):
    assert f"leave {words[0]} out" in refusal(capsys, *tune(text, base, tmp_path / "tuned", *words))
    assert not (tmp_path / "tuned").exists()


def test_a_tokenizer_file_is_used_and_kept(tmp_path, text, foreign, capsys):
    out = tmp_path / "tuned"
    assert command(capsys, *tune(text, foreign, out, "--align-lines"))[0] == 0
    assert contents(out)["tokenizer.json"] == contents(foreign)["tokenizer.json"]
    assert not (out / "pieces.json").exists()
    assert load(out).encode("red fox\n") == [0, 1, 10]
    assert 0.97 < report(out)["training_tokens"] / (400 * 6) < 0.99


def test_lines_start_after_every_token_that_ends_one(tmp_path, text, foreign, capsys):
    with mock.patch.object(MDM, "loss", autospec=True, side_effect=MDM.loss) as loss:
        command(capsys, *tune(text, foreign, tmp_path / "tuned", "--align-lines", "--quiet"))
    first_batch = loss.call_args_list[0].args[1]
    starts = torch.cat([call.args[1][:, 0] for call in loss.call_args_list])
    assert {WORDS[token] for token in starts} == {"red", "blue"}
    assert {WORDS[token] for token in first_batch[:, 5]} == {"\n", "\n\n"}


def test_text_that_spells_the_mask_is_refused(tmp_path, text, foreign, capsys):
    text.write_bytes(b"MASK " + text.read_bytes())
    assert "holds 'MASK'" in refusal(capsys, *tune(text, foreign, tmp_path / "tuned"))


def test_mdlms_vocabulary_brings_gpt2s_tokenizer_along(tmp_path, text, capsys):
    needs_hub_model("openai-community/gpt2")
    MDM(MDMConfig(model_length=8, hidden_dim=4, cond_dim=2, n_blocks=1, n_heads=1)).save_pretrained(tmp_path / "mdlm")
    assert command(capsys, *tune(text, tmp_path / "mdlm", tmp_path / "tuned", "--steps", 1))[0] == 0
    assert (tmp_path / "tuned/tokenizer.json").exists()
    assert load(tmp_path / "tuned").encode("Hello world") == [15496, 995]


def test_init_from_takes_a_hub_name(tmp_path, text, base, capsys, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")

    def download(name, filename, revision):
        assert name == "someone/model"
        if not (base / filename).exists():
            raise hub.utils.EntryNotFoundError(filename)
        return base / filename

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert command(capsys, *tune(text, "someone/model", tmp_path / "tuned"))[0] == 0
    assert report(tmp_path / "tuned")["settings"]["init_from"] == "someone/model"


@pytest.mark.parametrize("kind", ["base", "foreign"])
def test_resuming_needs_no_source_and_ends_with_the_same_bytes(tmp_path, text, capsys, request, kind):
    source, words = request.getfixturevalue(kind), ["--block-size", 4, "--save-every", 2]
    command(capsys, *tune(text, source, tmp_path / "whole", *words))
    stop_at_step_two(capsys, tune(text, source, tmp_path / "stopped", *words))
    shutil.rmtree(source)
    for name in contents(tmp_path / "stopped").keys() - {STATE}:  # As if killed just after the state was written.
        (tmp_path / "stopped" / name).unlink()
    assert "resuming from step 2" in command(capsys, *tune(text, source, tmp_path / "stopped", *words))[2]
    assert contents(tmp_path / "stopped") == contents(tmp_path / "whole")


def test_another_source_is_another_run(tmp_path, text, base, foreign, capsys):
    out = tmp_path / "tuned"
    command(capsys, *tune(text, base, out))
    before = contents(out), contents(base)
    assert f"(--init-from was {base} and is now {foreign})" in refusal(capsys, *tune(text, foreign, out))
    assert "and is now not given" in refusal(capsys, *train(text, out))
    assert "--init-from was not given" in refusal(capsys, *tune(text, out, base))
    assert "--init-from and --out are both" in refusal(capsys, *tune(text, base, base))
    assert (contents(out), contents(base)) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored.pop("origin"),
        lambda stored: stored.update(origin=[]),
        lambda stored: stored["origin"].pop("config"),
        lambda stored: stored["origin"]["config"].update(n_heads=0),
        lambda stored: stored["origin"].update(tokenizer="{"),
        lambda stored: stored["origin"].update(tokenizer=None),
    ],
)
def test_a_damaged_record_of_the_source_is_refused(tmp_path, text, foreign, capsys, change):
    out = tmp_path / "tuned"
    stop_at_step_two(capsys, tune(text, foreign, out))
    stored = record(out)
    change(stored)
    tensors = {key: value.clone() for key, value in load_file(out / STATE).items()}
    save_file(tensors, out / STATE, {"record": json.dumps(stored)})
    assert f"damaged checkpoint: {out / STATE}" in refusal(capsys, *tune(text, foreign, out))


def test_a_source_that_will_not_do_is_one_line_and_writes_nothing(tmp_path, text, base, capsys):
    def error(source):
        line = refusal(capsys, *tune(text, source, tmp_path / "tuned"))
        assert not (tmp_path / "tuned").exists()
        return line

    assert "there is no model folder" in error(tmp_path / "absent")
    assert "--init-from is empty" in error("")
    assert "is a file" in error(text)
    assert "has no tokenizer" in error(copy_of_tiny(tmp_path))
    (base / _checkpoint.WEIGHTS).write_bytes(b"cut")
    assert f"damaged checkpoint: {base / _checkpoint.WEIGHTS}" in error(base)
    (base / _checkpoint.PIECES).write_text('{"version": 1, "pieces": []}')
    assert f"damaged checkpoint: {base / _checkpoint.PIECES}" in error(base)
    (base / _checkpoint.CONFIG).write_text('{"model_type": "bert"}')
    assert "--init-from takes an MDM" in error(base)
