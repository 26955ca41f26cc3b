"""Work that cannot fit is refused at once, and work that can is not."""

import json
import random
from unittest import mock

import pytest
import torch

from mdm_kernels.models import MDM, MDMConfig, _layers, _memory, load
from tests.models.samples import TINY, command, copy_of_tiny, refusal, tiny_mdm

HUGE = 2 * 10**9
CPU = torch.device("cpu")


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(_memory, "capacity", lambda device: 10**8)


@pytest.fixture
def train(tmp_path):
    (tmp_path / "text").write_text("".join(random.Random(0).choices("abcdefgh ", k=50_000)))
    return ["train", tmp_path / "text", "--out", tmp_path / "run", "--steps", 1]


@pytest.mark.parametrize("flag", ["--batch-size", "--blocks", "--hidden-dim", "--cond-dim", "--length"])
def test_train_names_the_flag_before_it_learns_a_tokenizer(tmp_path, train, capsys, monkeypatch, flag):
    monkeypatch.setattr("mdm_kernels.models._pieces.Pieces.learn", lambda *_: pytest.fail("it began to work"))
    error = refusal(capsys, *train, flag, HUGE)
    assert "GB of memory" in error
    assert flag in error
    assert not (tmp_path / "run").exists()


def test_train_counts_the_vocabulary_that_it_learned(train, capsys, small_machine):
    narrow = [*train, "--hidden-dim", 4, "--heads", 1, "--blocks", 1, "--batch-size", 256]
    assert "GB of memory" in refusal(capsys, *narrow)
    assert command(capsys, *narrow, "--vocab-size", 300)[0] == 0


def test_generate_limits_the_batch_and_not_the_samples(capsys, small_machine, monkeypatch):
    words = ["generate", "--model", TINY]
    assert command(capsys, *words, "--batch-size", HUGE)[0] == 0
    monkeypatch.setattr("mdm_kernels.models.TextModel.decode", mock.Mock(side_effect=KeyboardInterrupt))
    assert command(capsys, *words, "--samples", HUGE)[0] == 130  # It reached its first sample.
    assert "lower --batch-size" in refusal(capsys, *words, "--samples", 10**4, "--batch-size", 10**4)


def test_the_model_refuses_too_many_samples():
    with pytest.raises(ValueError, match="fewer samples"):
        tiny_mdm().generate(samples=HUGE, length=1000)


def test_a_huge_model_length_is_usable_and_is_no_default(tmp_path, small_machine):
    path = copy_of_tiny(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_length": 10**6}))
    model = load(path.parent)
    for call in (model.prompt, model.denoiser.generate):
        with pytest.raises(ValueError, match=r"model_length.*--length"):
            call()
    for call in (lambda: model.prompt(length=10**6), lambda: model.infill("[MASK*1000000]")):
        with pytest.raises(ValueError, match="GB of memory"):
            call()
    assert model.generate(model.prompt("1 2", 3), seed=0).tokens.shape == (1, 5)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "_CONTAINER_LIMITS", [tmp_path / "limit"])
    monkeypatch.setattr(_memory, "_swap_bytes", lambda: 0)
    whole = _memory.capacity(CPU)
    (tmp_path / "limit").write_text("max\n")
    assert _memory.capacity(CPU) == whole
    (tmp_path / "limit").write_text("1000\n")
    assert _memory.capacity(CPU) == 1000


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("config", [MDMConfig(300, 32, 64, 8, 1, 2, 0.0), MDMConfig(900, 160, 24, 5, 3, 3, 0.0)])
def test_the_training_estimate_is_just_under_what_a_step_keeps(config, bf16):
    model, kept = MDM(config), {}
    assert _layers.parameter_count(config) == sum(parameter.numel() for parameter in model.parameters())

    def count(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    x = torch.zeros(64, config.model_length, dtype=torch.int64)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor), torch.autocast("cpu", enabled=bf16):
        loss = model.loss(x, generator=torch.Generator().manual_seed(0))
    assert loss.requires_grad
    logits = x.numel() // 2 * config.vocab_size * 4  # Alive beside their log-softmax, which is kept.
    assert 0.4 < _memory.batch_training_bytes(config, len(x), bf16) / (sum(kept.values()) + logits) <= 1
