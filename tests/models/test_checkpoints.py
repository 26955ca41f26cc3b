import json
import shutil

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from mdm_kernels.models import MDM, MDMConfig, load
from tests.models.samples import TINY, command, copy_of_tiny, needs_hub_model, refusal, tiny_mdm


def test_saving_gives_back_mdlms_files(tmp_path):
    """Catches a renamed or missing key, which MDLM's own loader would trip on."""
    MDM.from_pretrained(TINY).save_pretrained(tmp_path / "new")
    torch.testing.assert_close(load_file(tmp_path / "new/model.safetensors"), load_file(TINY / "model.safetensors"))
    assert json.loads((tmp_path / "new/config.json").read_text()) == json.loads((TINY / "config.json").read_text())


def test_weights_that_overflow_the_stored_dtype_do_not_replace_a_checkpoint(tmp_path):
    folder, model = copy_of_tiny(tmp_path), tiny_mdm()
    model.backbone.vocab_embed.embedding.data[0, 0] = 1e6
    with pytest.raises(ValueError, match=r"not finite in torch\.float16"):
        model.save_pretrained(folder, dtype=torch.float16)
    assert (folder / "model.safetensors").read_bytes() == (TINY / "model.safetensors").read_bytes()


def test_loading_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    assert not MDM.from_pretrained(TINY).training
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kept", [0, 5, 200, 100_000, -1])
def test_truncated_weights_are_named_as_damaged(tmp_path, kept):
    path = copy_of_tiny(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"damaged checkpoint: .*model\.safetensors"):
        load(path.parent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_dim": 2**20}, "the config implies"),
        ({"hidden_dim": 2**31 - 8}, "the config implies"),
        ({"n_heads": 2}, "does not fit the config's n_heads"),
        ({"n_blocks": 1}, "no place"),
        ({"n_blocks": 3}, "lacks backbone.blocks.2"),
        ({"n_blocks": 10**9}, "too few tensors"),
        ({"n_heads": "4"}, "n_heads must be"),
        ({"time_conditioning": "false"}, "true or false"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_damage(tmp_path, changes, message):
    path = copy_of_tiny(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=f"damaged checkpoint: .*{message}"):
        load(path.parent)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "md', "damaged checkpoint: .*not JSON"),
        ("config.json", '{"model_type": "mdlm"}', "damaged checkpoint: .*the config implies"),
        ("pieces.json", '{"version": 2}', "format version 2 .*upgrade"),
        ("pieces.json", '{"version": 1, "pieces": [3]}', "damaged checkpoint: .*list of strings"),
        ("pieces.json", '{"version": 1, "pieces": ["ab"]}', "damaged checkpoint: .*257 ids"),
        ("tokenizer.json", "{}", "damaged checkpoint: .*tokenizer.json"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (copy_of_tiny(tmp_path) / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "model")


def test_nan_weights_are_damage(tmp_path):
    weights = load_file(TINY / "model.safetensors")
    weights["backbone.blocks.1.norm2.weight"][3] = torch.nan
    save_file(weights, copy_of_tiny(tmp_path) / "model.safetensors")
    with pytest.raises(ValueError, match=r"damaged checkpoint: .*blocks\.1\.norm2"):
        load(tmp_path / "model")


def test_pickled_weights_are_never_loaded(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    torch.save(tiny_mdm().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickled weights are never loaded"):
        load(tmp_path)


def test_a_hub_name_fetches_data_files_alone(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    asked = set()

    def download(name, filename, revision):
        asked.add(filename)
        if name != "someone/tiny":
            raise hub.errors.LocalEntryNotFoundError("not found")
        if not (TINY / filename).exists():
            raise hub.errors.EntryNotFoundError("not found")
        return str(TINY / filename)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert load("someone/tiny").mask_id == 40
    assert asked == {"config.json", "adapter_config.json", "model.safetensors", "pieces.json", "tokenizer.json"}
    with pytest.raises(OSError, match=r"someone/other is not a folder.*check the name"):
        load("someone/other")


def test_a_tokenizer_file_is_used_and_adds_nothing(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "in": 1, "out": 2, "<s>": 3}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    tokenizer.enable_truncation(1)
    tokenizer.save(str(copy_of_tiny(tmp_path) / "tokenizer.json"))
    model = load(tmp_path / "model")
    assert model.prompt("out in", 1).tolist() == [2, 1, 40]
    assert model.decode([2, 1]) == "out in"


@pytest.mark.network
def test_mdlms_vocabulary_gets_gpt2s_tokenizer(tmp_path):
    needs_hub_model("openai-community/gpt2")
    MDM(MDMConfig(hidden_dim=4, cond_dim=2, n_blocks=1, n_heads=1)).save_pretrained(tmp_path)
    model = load(tmp_path)
    assert model.prompt("Hello world", 1).tolist() == [15496, 995, 50257]
    assert model.decode([15496, 50256]) == "Hello<|endoftext|>"


def test_keys_that_a_config_leaves_out_have_mdlms_defaults(tmp_path):
    config = MDMConfig(vocab_size=9, hidden_dim=24)
    MDM(config).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mdlm", "vocab_size": 9, "hidden_dim": 24}')
    assert load(tmp_path).denoiser.config == MDMConfig(9, 1024, 24, 128, 12, 12, 0.1, False)


@pytest.fixture
def sharded(tmp_path):
    """The tiny model, split by the hub's own writer."""
    folder = copy_of_tiny(tmp_path)
    (folder / "model.safetensors").unlink()
    weights = load_file(TINY / "model.safetensors")
    pytest.importorskip("huggingface_hub").save_torch_state_dict(weights, folder, max_shard_size=60_000)
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    return folder


def test_shards_load_as_the_whole_does(sharded):
    torch.testing.assert_close(load(sharded).denoiser.state_dict(), tiny_mdm().state_dict(), atol=0, rtol=0)


def test_a_missing_or_cut_shard_is_named(sharded):
    first, second, *_ = sorted(sharded.glob("model-*.safetensors"))
    second.unlink()
    with pytest.raises(ValueError, match=f"damaged checkpoint: .*{second.name} is missing"):
        load(sharded)
    shutil.copy(first, second)
    with pytest.raises(ValueError, match=r"damaged checkpoint: .*index\.json: it lacks backbone"):
        load(sharded)
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"damaged checkpoint: .*{first.name}"):
        load(sharded)


@pytest.mark.parametrize("shards", [None, [], {"a": 1}, {"a": "../model.safetensors"}, {"a": "pytorch_model.bin"}])
def test_an_index_may_name_only_safetensors_beside_it(sharded, shards):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(ValueError, match=r"damaged checkpoint: .*weight_map"):
        load(sharded)


def test_every_file_comes_from_the_revision(sharded, monkeypatch, capsys):
    hub = pytest.importorskip("huggingface_hub")
    asked = set()

    def download(name, filename, revision=None):
        asked.add(revision)
        if revision != "v2":
            raise hub.errors.LocalEntryNotFoundError("not found")
        if not (sharded / filename).exists():
            raise hub.errors.EntryNotFoundError("not found")
        return str(sharded / filename)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert load("someone/tiny", revision="v2").mask_id == 40
    assert MDM.from_pretrained("someone/tiny", revision="v2").mask_id == 40
    assert command(capsys, "generate", "--model", "someone/tiny", "--revision", "v2")[0] == 0
    assert asked == {"v2"}
    assert "at revision 'v3'" in refusal(capsys, "generate", "--model", "someone/tiny", "--revision", "v3")


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [(None, "v2", "embedded model has no revision"), (TINY, "v2", "is a folder"), ("someone/tiny", "", "a branch")],
)
def test_a_revision_is_never_ignored(name, revision, message):
    with pytest.raises(ValueError, match=message):
        load(name, revision=revision)
