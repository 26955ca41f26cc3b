"""Stop strings, and the user's own text around a gap."""

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels.analysis import _passages
from mdm_kernels.models import load
from tests.models import families, test_masked_lm
from tests.models.families import checkpoint
from tests.models.samples import copy_of_tiny

WORDS = [*test_masked_lm.WORDS[:5], "jose", "went", "home", "##ward", ".", "(", ")", "[", "]", "/", "answer"]
HELLO = [{"role": "user", "content": "Hi"}]


def bert(folder, template=None):
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    families.transformers.BertTokenizer.from_pretrained(folder, chat_template=template).save_pretrained(folder)
    test_masked_lm.network(max_position_embeddings=32).save_pretrained(folder)
    return load(folder)


def writing(model, x, ids):
    """A `process` under which the masks of x become `ids`."""
    wanted = x.masked_scatter(x == model.mask_id, torch.tensor(ids))
    return lambda rows, at: rows.scatter(1, wanted[at.position, None], 1e4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(checkpoint(tmp_path_factory.mktemp("gaps"), "llada")[0])


def test_a_stop_string_ends_its_own_gap_and_given_text_is_no_stop(model):
    x = model.infill("END[MASK*7]|[MASK*5]")
    result = model.generate(x, process=writing(model, x, model.encode("aENDbcdxéyz")), stop_strings=["END", "é"])
    assert model.decode(result.tokens[0]) == "ENDaEND|xé"
    erased = result.tokens < 0
    assert (erased.sum(), result.order[erased].max(), result.logprobs[erased].abs().max()) == (5, -1, 0)


@pytest.mark.parametrize(
    ("written", "text", "stopped"),
    [("ab\n\ncd", "ab", True), ("abcd\n\n", "abcd", True), ("abcde\n", "abcde\n", False)],
)
def test_a_reply_ends_before_a_stop_string(model, written, text, stopped):
    process = writing(model, model.chat_prompt(HELLO, 6), model.encode(written))
    assert model.chat(HELLO, 6, process=process, stop_strings="\n\n")[:2] == (text, stopped)
    with pytest.raises(ValueError, match="not empty"):
        model.chat(HELLO, 6, stop_strings=[""])


@pytest.mark.parametrize(
    ("sampler", "saves_calls"),
    [(mk.Confidence(), True), (mk.FirstHitting(), True), (mk.Confidence(threshold=0.5, edit=0.01), False)],
)
def test_a_stop_string_saves_calls_and_changes_no_token_before_it(model, sampler, saves_calls):
    x = [model.prompt("ab", 24), model.prompt("c", 24)]
    options = {"sampler": sampler, "block_length": 4, "temperature": 1, "seed": 0, "allowed": torch.arange(272) < 4}
    whole = model.generate(x, **options)
    strings = [model.decode(row[5:7]) for row in whole.tokens]
    cut = model.generate(x, stop_strings=strings, **options)
    kept = cut.tokens >= 0
    assert kept.sum(1).max() <= 7
    assert torch.equal(cut.tokens[kept], whole.tokens[kept])
    assert (cut.nfe < whole.nfe) == saves_calls
    torch.testing.assert_close(model.replay(cut), cut.logprobs, atol=1e-4, rtol=0)


def test_dllms_bert_is_known_by_its_template_and_ends_at_its_closing_tag(tmp_path):
    model = bert(tmp_path, "{{ messages[0].content }}[Answer]{% if false %}[/Answer]{% endif %}")
    process = writing(model, model.chat_prompt(HELLO, 7), model.encode("home [/Answer] went."))
    reply = model.chat(HELLO, 7, process=process)
    assert (reply.text.strip(), reply.stopped) == ("home", True)


@pytest.mark.parametrize(
    ("template", "words", "expected"),
    [
        ("José  [MASK] 🙂 HOME [MASK]", ["went", "."], "José went 🙂 HOME."),
        ("[MASK] went Home[MASK*2]\n", ["jose", "##ward", "."], "jose went Homeward.\n"),
        ("José\n[MASK] ([MASK])", ["went", "home"], "José\nwent (home)"),
    ],
)
def test_given_text_comes_back_as_it_was_written(tmp_path, template, words, expected):
    model = bert(tmp_path)
    x = model.infill(template)
    tokens = x.masked_scatter(x == model.mask_id, torch.tensor([WORDS.index(word) for word in words]))
    assert model.decode([*tokens.tolist(), -1], template=template) == expected
    assert (
        model.decode([*model.prompt("José ", 1).tolist(), WORDS.index("home")], prompt="José ", mask="_")
        == "José _ home"
    )
    with pytest.raises(ValueError, match="do not have 'home' at position 0"):
        model.decode(tokens, prompt="home")


def test_a_gap_is_shown_up_to_the_models_stop_id(model):
    ids = [*model.encode("ab"), families.EOS, -1, *model.encode("c")]
    assert model.decode(ids, template="a[MASK*3]c") == "abc"


PIECES = ["<unk>", "<mask>", "▁", "▁a", "▁ab", "a", "b", ".", "(", "\n"]


@pytest.fixture(params=["diffusion LLM", "MDM"])
def sentence_piece(tmp_path, request):
    """Its tokenizer puts a space before a text, and drops that space when it decodes, as Llama 2's and XLM-R's do."""
    library = families.tokenizers
    inner = library.Tokenizer(library.models.Unigram([(piece, -1.0) for piece in PIECES], 0))
    inner.pre_tokenizer = library.pre_tokenizers.Metaspace()
    inner.decoder = library.decoders.Metaspace()
    if request.param == "MDM":
        inner.save(str(copy_of_tiny(tmp_path) / "tokenizer.json"))
        return load(tmp_path / "model")
    families.network("Llama").save_pretrained(tmp_path)
    families.transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, mask_token="<mask>", clean_up_tokenization_spaces=True
    ).save_pretrained(tmp_path)
    return load(tmp_path, shift_logits=False)


def test_sentence_piece_adds_no_space_after_a_gap_or_before_an_answer(sentence_piece):
    model, template = sentence_piece, "a[MASK]b[MASK] a[MASK]."
    x = model.infill(template)
    tokens = x.masked_fill(x == model.mask_id, PIECES.index("a"))
    assert model.decode(tokens) == model.decode(tokens, template=template) == "aaba aa."
    given, scored = _passages.answer(model, "a", "b")
    assert model.decode(given + scored) == "ab"


@pytest.mark.parametrize("prompt", ["a\n", "a("])
def test_the_spaces_that_a_sentence_piece_model_writes_are_kept(sentence_piece, prompt):
    written = [PIECES.index(piece) for piece in ("▁", "▁a", "▁", ".")]
    assert sentence_piece.decode(sentence_piece.encode(prompt) + written, prompt=prompt) == f"{prompt}  a ."
