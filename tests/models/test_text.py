"""The tokenizer, text files, prompts and the embedded model."""

import json
import random

import pytest
import tokenizers
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mdm_kernels.models import load
from mdm_kernels.models._pieces import Pieces, learn
from mdm_kernels.models._text_model import EMBEDDED
from mdm_kernels.schedules import Cosine


@pytest.fixture(scope="module")
def model():
    return load()


@given(st.text() | st.text("the andLORD,\n"))
@example("\0\r\n 🙂\ufeff e\u0301")
def test_any_text_survives_a_round_trip(model, text):
    assert model.decode(model.encode(text)) == text


def test_the_longest_piece_wins_and_a_dead_end_backs_off():
    pieces = Pieces(["ab", "abcd", "é"])
    assert pieces.encode("abcdabcéü") == [257, 256, ord("c"), 258, 0xC3, 0xBC]
    assert pieces.decode([0xC3, 256]) == "\ufffdab"


def test_learning_keeps_to_the_size_when_the_alphabet_alone_is_larger():
    text = "".join(chr(0x4E00 + index % 500) for index in range(2000)) + " 的的" * 50
    pieces = Pieces(learn(text, 300))
    assert len(pieces.spellings) <= 300
    assert len(pieces.encode(" 的的")) == 1
    assert pieces.decode(pieces.encode(text)) == text


def test_prompts_and_templates_put_masks_where_asked(model):
    mask, words = model.mask_id, model.encode("And the")
    assert model.prompt("And the ", 2).tolist() == [*words, mask, mask]  # A lone space would split the next word.
    assert len(model.prompt("And the")) == model.max_length
    x = model.infill("[MASK]And the [MASK*3] said<mask>")
    assert x.tolist() == [mask, *words, mask, mask, mask, *model.encode(" said"), mask]
    assert model.decode([*x.tolist(), -1], mask="_") == "_And the___ said_"


@pytest.mark.parametrize("template", ["no gap", "a [MASK*0]", "[MASK] [MASK*two]"])
def test_a_malformed_template_is_refused(model, template):
    with pytest.raises(ValueError, match=r"\[MASK\*5\]"):
        model.infill(template)


def test_the_embedded_model_is_small_and_reports_beating_the_unigram_baseline():
    report = json.loads((EMBEDDED / "training.json").read_text())
    assert sum(path.stat().st_size for path in EMBEDDED.iterdir()) <= 8_000_000
    assert report["step"] == report["settings"]["steps"]
    assert report["validation_bound"] < report["unigram_baseline"] - 1.5


def test_the_embedded_weights_know_word_order(model):
    """Catches weights that do not go with their pieces, or with the network's code."""
    text = "And the king said unto his servants, Go ye down into the city, and bring me the sons of the priest.\n"
    x, generator = torch.tensor(model.encode(text)), torch.Generator().manual_seed(0)
    shuffled = x[torch.randperm(len(x), generator=generator)]
    bound, unordered = (model.denoiser.loss(ids.expand(48, -1), generator=generator).mean() for ids in (x, shuffled))
    assert bound < 3.5
    assert unordered > bound + 2


@given(st.lists(st.tuples(st.integers(0, 40), st.text("ab", min_size=2, max_size=3)), max_size=8), st.data())
def test_the_longest_piece_wins_at_any_length(shapes, data):
    spellings = ["a" * run + end for run, end in [(30, "ab"), (31, "ab"), *shapes]]
    text = "".join(data.draw(st.lists(st.sampled_from([*spellings, "a", "b"]), max_size=6)))
    ids = {"a": 97, "b": 98} | {spelling: 256 + index for index, spelling in enumerate(spellings)}
    expected, rest = [], text
    while rest:
        longest = max(filter(rest.startswith, ids), key=len)
        expected.append(ids[longest])
        rest = rest.removeprefix(longest)
    assert Pieces(spellings).encode(text) == expected


def test_a_text_is_matched_in_parts_with_the_ids_of_the_whole(model, monkeypatch):
    text = "And the LORD spake unto Moses, saying, «naïve» 🙂\n" * 3
    whole = model.encode(text)
    for size in (1, 7):
        monkeypatch.setattr("mdm_kernels.models._pieces._MATCHED_AT_ONCE", size)
        assert model.encode(text) == whole


def test_a_repeated_piece_has_its_last_id_and_a_byte_its_own():
    assert Pieces(["ab", "a", "ab", " \n", "<0x41>"]).encode("aab \n A<0x41>") == [97, 258, 259, 32, 65, 260]


@pytest.mark.parametrize("alphabet", ["ACGT", "+-.,"])
def test_an_unbroken_run_is_learned_from_as_short_words(monkeypatch, alphabet):
    """The learner's work is quadratic in the length of each word that it is given."""
    learners, build = [], tokenizers.Tokenizer

    def spy(model):
        learners.append(build(model))
        return learners[-1]

    monkeypatch.setattr(tokenizers, "Tokenizer", spy)
    text = "".join(random.Random(0).choices(alphabet, k=5000))
    pieces = Pieces(learn(text, 300))
    assert max(len(word) for word, _ in learners[0].pre_tokenizer.pre_tokenize_str(text)) <= 256
    assert len(pieces.encode(text)) < len(text) / 2


def test_a_changed_exclude_or_schedule_is_followed(monkeypatch):
    model = load()
    x = model.prompt("And the king", 1)
    likeliest = model.generate(x, temperature=0).tokens[0]
    model.exclude = (int(likeliest[-1]),)
    assert model.generate(x, temperature=0, exclude=[0]).tokens[0, -1] != likeliest[-1]
    assert model.elbo(likeliest).value.isneginf().all()

    times, logits_at = [], model.denoiser.logits_at
    monkeypatch.setattr(model.denoiser, "logits_at", lambda x, t, at: times.append(t) or logits_at(x, t, at))
    model.generate(x, seed=0)
    model.generate(x, seed=0, schedule=Cosine())
    model.schedule = Cosine()
    model.generate(x, seed=0)
    assert times[0] != times[1] == times[2]
