"""Residues and FASTA, on a tiny model with ESM-2's tokenizer."""

import re

import pytest
import torch

from tests.cli.test_generate import records
from tests.models.samples import command, refusal

transformers = pytest.importorskip("transformers")

STANDARD = "ACDEFGHIKLMNPQRSTVWY"


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("esm")
    vocabulary = ["<cls>", "<pad>", "<eos>", "<unk>", *STANDARD, *"XBUZO.-", "<mask>"]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    transformers.EsmTokenizer(str(folder / "vocab.txt")).save_pretrained(folder)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.EsmConfig(vocab_size=32, pad_token_id=1, mask_token_id=31, **shape)
    torch.manual_seed(0)
    transformers.EsmForMaskedLM(config).save_pretrained(folder)
    return ["--model", folder, "--seed", 0, "--length", 130, "--steps", 2, "--samples", 2]


def test_non_standard_residues_are_reported_when_they_are_drawn(capsys, words):
    assert "residues (X) were drawn in 2 of 2 samples" in command(capsys, "generate", *words, "--bias", "X=99")[2]
    status, out, err = command(capsys, "generate", *words, "--standard-residues", "--prompt", "X")
    assert (status, "warning" in err) == (0, False)
    assert {letter for sample in out.split() for letter in sample[1:]} == set(STANDARD)


def test_other_flags_add_to_the_standard_residues_and_take_from_them(capsys, words):
    samples = records(capsys, *words, "--standard-residues", "--allow", "U", "--exclude", "C")
    assert set("".join(sample["text"] for sample in samples)) == set(STANDARD.replace("C", "U"))
    everything = [f"--exclude={letter}" for letter in STANDARD]
    assert "none to draw" in refusal(capsys, "generate", *words, "--standard-residues", *everything)
    assert "--allow takes" in refusal(capsys, "generate", *words, "--allow", "J")


def test_fasta_holds_each_sample_under_its_seed(capsys, words):
    out = command(capsys, "generate", *words, "--format", "fasta")[1]
    found = re.findall(r">sample_(\d+) seed=(\d+)\n(.{60})\n(.{60})\n(.{10})\n", out)
    assert out.count("\n") == 8
    assert [(int(index), int(seed), "".join(lines)) for index, seed, *lines in found] == [
        (sample["index"], sample["seed"], sample["text"]) for sample in records(capsys, *words)
    ]
