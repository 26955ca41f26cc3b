import copy
import json
import sys

import pytest
import torch
from huggingface_hub.utils import EntryNotFoundError

import mdm_kernels as mk
from mdm_kernels.models import MaskedLM, _wrapper, load
from tests.models.samples import command, needs_hub_model, refusal

transformers = pytest.importorskip("transformers")

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "[unused0]", "a", "b", "c", "d", "[", "]", "sep"]
CLS, PAD, SEP, MASK = 0, 1, 2, 4
SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
#: Every architecture with a known head, and one without.
ARCHITECTURES = [*_wrapper._HEADS, "RoFormerForMaskedLM"]
#: These read padding whatever the attention mask says.
ARCHITECTURES += [
    f"{name}ForMaskedLM" for name in ("ConvBert", "FNet", "Funnel", "Nystromformer", "Yoso", "MobileBert")
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return transformers.BertTokenizer.from_pretrained(folder)


def network(architecture="BertForMaskedLM", **changes):
    """Random weights, large enough that a misplaced token shows. Columns 13 to 15 spell nothing."""
    kind = getattr(transformers, architecture)
    ids = {"pad_token_id": PAD, "mask_token_id": MASK, "bos_token_id": CLS, "eos_token_id": SEP}
    ids |= {"cls_token_id": CLS, "sep_token_id": SEP}
    shape = SHAPE | {"vocab_size": 16, "max_position_embeddings": 12} | changes
    if architecture == "FunnelForMaskedLM":
        shape |= {"block_sizes": [1, 1], "d_head": 8, "d_inner": 16}
        del shape["num_hidden_layers"]
    if architecture == "MobileBertForMaskedLM":  # Its normalization is only a scale, so its layers are kept narrow.
        shape |= {"embedding_size": 4, "intra_bottleneck_size": 4, "num_feedforward_networks": 1}
    torch.manual_seed(0)
    model = kind(kind.config_class(initializer_range=0.5, **shape, **ids))
    model.get_input_embeddings().weight.data[PAD].normal_()  # It starts at zero, and a tied head trains it.
    return model


@pytest.fixture
def folder(tmp_path, tokenizer, capsys):
    network().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    capsys.readouterr()
    return tmp_path


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_logits_are_the_networks_own_on_the_framed_text(architecture, tokenizer):
    """Catches a wrong head, a missing [CLS] or [SEP], and padding that is attended to or shifts positions."""
    model = MaskedLM(network(architecture), tokenizer)
    expected = model.model(input_ids=torch.tensor([[CLS, 6, MASK, 7, SEP]])).logits[0, 1:4, 6:13]
    x = torch.tensor(
        [
            [6, MASK, 7, -1, -1, -1],
            [-1, -1, 6, MASK, -1, 7],
            [CLS, 6, MASK, 7, SEP, PAD],  # As the tokenizer gives it.
            [9, 9, 9, 9, 9, 9],
        ]
    )
    positions = torch.tensor([[0, 1, 2], [2, 3, 5], [1, 2, 3], [0, 1, 2]])
    rows = model.logits_at(x, None, positions)
    torch.testing.assert_close(rows[:3, :, 6:13], expected.expand(3, -1, -1), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(x)[torch.arange(4)[:, None], positions], rows, atol=1e-4, rtol=1e-4)
    assert model(torch.full((1, model.max_length), MASK)).isfinite().all()
    with pytest.raises(ValueError, match=f"takes {model.max_length}"):
        model(torch.full((1, model.max_length + 1), MASK))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("guidance", [0.0, 1.5])
def test_the_tokenizers_own_padded_batch_gives_what_the_bare_texts_give(folder, side, guidance):
    model = load(folder, dtype=torch.float64)
    options = {"guidance": guidance, "seed": torch.tensor([1, 2])}

    def batch(texts):
        return model.denoiser.tokenizer(texts, padding=True, padding_side=side, return_tensors="pt").input_ids

    texts = ["a b", "c d a b"]
    bare = model.elbo([model.encode(text) for text in texts], **options).value
    torch.testing.assert_close(model.elbo(batch(texts), **options).value, bare)
    templates = ["a [MASK] [MASK]", "c d [MASK] b [MASK]"]
    bare = model.generate([model.infill(template) for template in templates], **options)
    framed = model.generate(batch(templates), **options)
    assert torch.equal(framed.tokens[framed.order >= 0], bare.tokens[bare.order >= 0])
    torch.testing.assert_close(framed.logprobs.sum(1), bare.logprobs.sum(1))


def test_the_head_sees_the_chosen_rows_alone(tokenizer):
    model, shapes = MaskedLM(network(), tokenizer), []
    model.model.get_output_embeddings().register_forward_hook(lambda module, inputs, out: shapes.append(out.shape))
    model.logits_at(torch.full((3, 8), MASK), None, torch.zeros(3, 1, dtype=torch.int64))
    assert shapes == [(3, 1, 16)]


@pytest.mark.parametrize("guidance", [0.0, 2.0])
def test_special_and_unspelled_ids_are_never_drawn(tokenizer, guidance):
    model = MaskedLM(network(), tokenizer)
    x = torch.tensor([6, MASK, MASK, MASK]).repeat(100, 1)
    tokens = mk.generate(model, x, mask_id=MASK, temperature=100.0, guidance=guidance, seed=0).tokens
    assert model.exclude == (0, 1, 2, 3, 4, 5, 13, 14, 15)
    assert tokens[:, 1:].unique().tolist() == list(range(6, 13))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_rotary_frequencies_and_exclusions(folder, dtype):
    network("ModernBertForMaskedLM").save_pretrained(folder)
    model = load(folder, dtype=dtype)
    logits = model.denoiser(model.prompt("a", 2)[None])
    assert logits.dtype == dtype
    assert logits.isfinite().all()
    assert logits.double().softmax(-1)[..., model.exclude].max() == 0
    assert {buffer.dtype for buffer in model.denoiser.buffers() if buffer.is_floating_point()} == {torch.float32}


def test_a_prompt_that_spells_a_special_token_stays_text(folder):
    assert load(folder).prompt("a [SEP]", 1).tolist() == [6, 10, 12, 11, MASK]


def test_a_protein_model_reads_and_writes_bare_residues(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", "<mask>", "<null_1>", *"MKTA"]))
    transformers.EsmTokenizer(str(tmp_path / "vocab.txt")).save_pretrained(tmp_path)
    network("EsmForMaskedLM").save_pretrained(tmp_path)
    model = load(tmp_path)
    text = model.decode(model.generate([model.infill("MK[MASK*3]A")], seed=0).tokens[0])
    assert (text[:2], len(text), text[-1]) == ("MK", 6, "A")
    assert set(text) <= set("MKTA")
    with pytest.raises(ValueError, match="capital letters"):
        model.encode("mkt")


def test_remote_code_runs_only_with_the_flag(folder, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder / "own.py").write_text(
        "import pathlib\nfrom transformers import BertConfig, BertForMaskedLM\n"
        f"pathlib.Path({str(folder / 'ran')!r}).touch()\n"
        "class Config(BertConfig):\n    model_type = 'own'\n"
        "class Model(BertForMaskedLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForMaskedLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    assert "--trust-remote-code" in refusal(capsys, "generate", "--model", folder)
    assert not (folder / "ran").exists()
    assert command(capsys, "generate", "--model", folder, "--trust-remote-code")[0] == 0
    assert (folder / "ran").exists()


def test_a_checkpoint_with_no_head_is_refused_not_filled_with_noise(folder):
    network().bert.save_pretrained(folder)
    with pytest.raises(ValueError, match="with its head"):
        load(folder)


def test_errors_say_what_to_do(folder, capsys, monkeypatch):
    assert "shorten the prompt" in refusal(capsys, "generate", "--model", folder, "--prompt", "a " * 10)
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "damaged checkpoint" in refusal(capsys, "generate", "--model", folder)
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    assert "not a masked language model" in refusal(capsys, "generate", "--model", folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert ".[hf]" in refusal(capsys, "generate", "--model", folder)


@pytest.mark.network
def test_a_real_masked_lm_fills_a_gap(capsys):
    name = "distilbert/distilbert-base-uncased"
    needs_hub_model(name)
    words = ["--infill", "Thank you very [MASK].", "--infill", "The United [MASK] of America is a large country."]
    _, out, _ = command(capsys, "generate", "--model", name, "--temperature", 0, *words)
    assert out == "Thank you very much.\n\nThe United states of America is a large country.\n"


@torch.no_grad()
def test_an_architecture_that_may_read_padding_gets_one_call_for_each_length(tokenizer):
    model, shapes = MaskedLM(network("FNetForMaskedLM"), tokenizer), []
    model(torch.tensor([[MASK]]))  # The first call also tries the head out.
    model.model.base_model.register_forward_hook(lambda module, inputs, out: shapes.append(out[0].shape[:2]))
    x = torch.tensor([[6, 7, MASK], [MASK, -1, -1], [-1, -1, -1], [8, MASK, 9], [-1, 7, -1]])
    logits = model(x)
    assert shapes == [(2, 3), (3, 5)]
    assert logits.isfinite().all()
    for row in (0, 1, 3, 4):
        real = x[row] >= 0
        torch.testing.assert_close(logits[row, real], model(x[row, real][None])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("pad", "given", "seen"),
    [
        ("[SEP]", [6, SEP, MASK, -1], [CLS, 6, SEP, MASK, SEP]),
        ("[SEP]", [SEP, MASK, SEP, SEP], [CLS, SEP, MASK, SEP, SEP, SEP]),
        ("[SEP]", [CLS, 6, SEP, MASK, SEP], [CLS, 6, SEP, MASK, SEP]),
        ("[SEP]", [CLS, MASK, SEP, SEP, SEP, -1], [CLS, MASK, SEP]),  # As the tokenizer pads.
        ("[SEP]", [SEP, SEP, CLS, MASK, SEP], [CLS, MASK, SEP]),
        ("[CLS]", [CLS, 6, CLS, MASK, SEP], [CLS, 6, CLS, MASK, SEP]),
        ("[CLS]", [CLS, MASK, SEP, CLS, CLS], [CLS, MASK, SEP]),
        ("[UNK]", [6, 3, MASK], [CLS, 6, 3, MASK, SEP]),
        ("d", [6, 9, MASK, 9], [CLS, 6, 9, MASK, 9, SEP]),  # The EOS, which is not part of the frame.
        ("d", [CLS, 9, MASK, SEP, 9, 9], [CLS, 9, MASK, SEP]),
    ],
)
@torch.no_grad()
def test_a_pad_id_that_is_also_a_token_stays_in_the_text(tokenizer, pad, given, seen):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = "d"
    tokenizer.pad_token = pad
    model = MaskedLM(network(), tokenizer)
    expected = model.model(input_ids=torch.tensor([seen])).logits[0, seen.index(MASK), 6:9]
    torch.testing.assert_close(model(torch.tensor([given]))[0, given.index(MASK), 6:9], expected)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("GPT2LMHeadModel", {}),
        ("LlamaForCausalLM", {}),
        ("MixtralForCausalLM", {"num_key_value_heads": 2}),
        ("XLMWithLMHeadModel", {"causal": True}),
        ("BertLMHeadModel", {"is_decoder": True}),
    ],
)
def test_a_causal_model_is_refused(tokenizer, architecture, changes):
    with pytest.raises(ValueError, match="left-to-right"):
        MaskedLM(network(architecture, **changes), tokenizer)


def test_a_causal_model_is_refused_when_it_is_the_users_own_or_cannot_run_yet(tokenizer):
    class Own(transformers.GPT2LMHeadModel):
        pass

    for model in (Own(network("GPT2LMHeadModel").config), network("GPT2LMHeadModel").to("meta")):
        with pytest.raises(ValueError, match="left-to-right"):
            MaskedLM(model, tokenizer)


def test_a_causal_class_that_sees_both_ways_is_taken(tokenizer):
    model = MaskedLM(network("BertLMHeadModel", is_decoder=False), tokenizer)
    first, second = model(torch.tensor([[MASK, 6], [MASK, 7]]))[:, 0]
    assert not torch.allclose(first, second)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickled_weights_load_only_if_they_are_plain_tensors(folder):
    expected = load(folder).denoiser.state_dict()
    (folder / "model.safetensors").unlink()
    torch.save(network().state_dict(), folder / "pytorch_model.bin")
    torch.testing.assert_close(load(folder).denoiser.state_dict(), expected)
    torch.save({"weight": Touch(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="not plain tensors"):
        load(folder)
    assert not (folder / "ran").exists()


def test_the_config_tokenizer_and_weights_come_from_the_revision(folder, monkeypatch):
    asked = []

    def download(name, filename, revision=None):
        asked.append(revision)
        if not (folder / filename).exists():
            raise EntryNotFoundError(filename)
        return str(folder / filename)

    def redirect(auto_class):
        from_folder = auto_class.from_pretrained

        def from_pretrained(name, revision=None, **options):
            asked.append(revision)
            return from_folder(folder, **options)

        monkeypatch.setattr(auto_class, "from_pretrained", from_pretrained)

    redirect(transformers.AutoTokenizer)
    redirect(transformers.AutoModelForMaskedLM)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert load("someone/bert", revision="v2").mask_id == MASK
    assert set(asked) == {"v2"}
