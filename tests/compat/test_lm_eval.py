"""The harness's model, through the real harness on tasks that are written here."""

import json
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

import mdm_kernels as mk
from tests.models import families
from tests.models.samples import TINY
from tests.models.test_gaps import PIECES, sentence_piece  # noqa: F401

lm_eval = pytest.importorskip("lm_eval")
TaskManager = pytest.importorskip("lm_eval.tasks").TaskManager

from mdm_kernels.compat.lm_eval import MaskedDiffusionLM  # noqa: E402

DOCS = [
    {"text": "the children of", "choices": ["said", "Israel"], "label": 1},
    {"text": "And the LORD spake unto", "choices": ["Moses", "of the and"], "label": 0},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": [",", "\n"], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """A folder of tasks. Their documents come from a function, so `datasets` has nothing to look up."""
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "own_docs.py").write_text(
        f"import datasets\ndef load(**_):\n    return {{'test': datasets.Dataset.from_list({DOCS!r})}}\n"
    )
    for name, fields in TASKS.items():
        config = {"task": name, "test_split": "test", "doc_to_text": "text", **fields}
        lines = [f"{key}: {json.dumps(value)}" for key, value in config.items()]
        (folder / f"{name}.yaml").write_text("\n".join([*lines, "custom_dataset: !function own_docs.load"]))
    return folder


@pytest.fixture(scope="module")
def embedded():
    return mk.models.load()


@pytest.fixture(scope="module")
def chatting(tmp_path_factory):
    """Block-causal, with a chat template, stop ids and a token for each byte."""
    return mk.models.load(families.checkpoint(tmp_path_factory.mktemp("model"), "sdar")[0])


def evaluate(tasks, names, **options):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    return lm_eval.simple_evaluate(tasks=names, task_manager=manager, bootstrap_iters=0, **options)


def responses(results, task):
    return [sample["filtered_resps"] for sample in results["samples"][task]]


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def exact_bound(model, given, scored):
    found = model.elbo([given + scored], where=[[False] * len(given) + [True] * len(scored)], draws=1024)
    assert found.stderr == 0
    return pytest.approx(float(found.value), abs=1e-3)


def greedy(model, ids, length, **options):
    x = torch.tensor(ids + [model.mask_id] * length)
    options = {"sampler": mk.Confidence(), **model.defaults, "temperature": 0, **options}
    return model.generate(x, **options).tokens[0, len(ids) :].tolist()


def test_all_three_kinds_of_request_through_the_harness(tasks, embedded):
    results = evaluate(tasks, list(TASKS), model="mdm", model_args="draws=64", batch_size=4)
    assert results["results"]["choice"]["acc,none"] == 1
    for doc, choices, (rolling,), (written,) in zip(DOCS, *(responses(results, task) for task in TASKS), strict=True):
        given = embedded.encode(doc["text"])
        answers = [embedded.encode(f" {choice}") for choice in doc["choices"]]
        assert [nats for nats, _ in choices] == [exact_bound(embedded, given, ids) for ids in answers]
        assert rolling == exact_bound(embedded, [], given)
        assert written == embedded.decode(greedy(embedded, given, 6)).split(",")[0].split("\n")[0]
    assert "hf" in lm_eval.api.registry.model_registry  # Ours has not hidden the harness's own.


@pytest.mark.filterwarnings("ignore:there is no CUDA device", "ignore:.*found in sys.modules")
def test_the_harnesss_command_line(tasks, capsys, monkeypatch):
    monkeypatch.setattr("lm_eval.api.registry.register_model", lambda name: lambda cls: cls)  # It is registered here.
    words = ["--model", "mdm", "--model_args", "dtype=float64,steps=2", "--batch_size", "auto"]
    monkeypatch.setattr(sys, "argv", ["lm_eval", *words, "--tasks", str(tasks / "choice.yaml")])
    # Listing the harness's own tasks takes many seconds.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda **options: TaskManager(**options, include_defaults=False))
    runpy.run_module("mdm_kernels.compat.lm_eval", run_name="__main__")
    rows = [[cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines()]
    assert [float(row[7]) for row in rows if "acc" in row] == [1]


def test_is_greedy_is_true_of_the_greedy_continuation_alone(embedded):
    context = "And the LORD spake"
    ids = greedy(embedded, embedded.encode(context), 3)
    texts = [embedded.decode(ids), embedded.decode(ids[:2]) + " king", " king" + embedded.decode(ids[1:]), ""]
    found = MaskedDiffusionLM(embedded, batch_size=2).loglikelihood(requests(*((context, text) for text in texts)))
    assert [is_greedy for _, is_greedy in found] == [True, False, False, True]
    assert found[-1][0] == 0


def test_a_result_depends_on_its_request_and_the_seed_and_not_on_its_batch():
    asked = requests(("1 2", " 3 4 5 6 7 8"), ("", "9"), ("4 4 4 4", " 1 2 3 4 5 6 7"))

    def nats(asked, **options):
        return [nats for nats, _ in MaskedDiffusionLM(TINY, draws=16, **options).loglikelihood(asked)]

    assert nats(asked[::-1], batch_size="40")[::-1] == pytest.approx(nats(asked, batch_size=1), rel=1e-5)
    assert nats(asked, seed=1)[0] != pytest.approx(nats(asked)[0], rel=1e-5)


def test_long_inputs_are_cut_or_refused():
    lm = MaskedDiffusionLM(TINY, max_length=4)
    model = lm.model
    with pytest.warns(UserWarning, match="lose their start"):
        assert lm.loglikelihood(requests(("1 2 3 4", " 5 6")))[0][0] == exact_bound(model, [3, 4], [5, 6])
    with pytest.raises(ValueError, match="has 5 tokens, and the model takes 4"):
        lm.loglikelihood(requests(("", "1 2 3 4 5")))
    first, second, empty = lm.loglikelihood_rolling(requests(("1 2 3 4",), ("1 2 3 4 5 6",), ("",)))
    assert (second - first, empty) == (exact_bound(model, [3, 4], [5, 6]), 0)
    with pytest.warns(UserWarning, match="cut short|lose their start"):
        assert lm.generate_until(requests(("1 2 3", {}))) == [model.decode(greedy(model, [2, 3], 2))]


def test_replies_end_at_the_first_stop_string_and_keep_their_order(embedded):
    whole = embedded.decode(greedy(embedded, embedded.encode("And he said"), 12))
    words = whole.split()
    settings = [{"until": until, "max_gen_toks": 12} for until in ([], [words[3], f" {words[1]}"], whole[4:9])]
    asked = requests(("In the beginning God", settings[0]), *(("And he said", one) for one in settings))
    expected = [whole, whole[: min(whole.index(words[3]), whole.index(f" {words[1]}"))], whole[:4]]
    assert MaskedDiffusionLM(embedded).generate_until(asked)[1:] == expected


def test_a_reply_does_not_repeat_the_spaces_that_end_its_context(embedded):
    settings = {"until": [",", " "], "max_gen_toks": 3}
    asked = requests(("And the LORD spake unto ", settings), ("And the LORD spake unto", settings | {"until": [","]}))
    assert MaskedDiffusionLM(embedded).generate_until(asked) == ["Moses", " Moses"]


def test_the_models_stop_strings_and_the_users_end_a_reply(embedded, monkeypatch):
    asked = requests(("And the LORD spake unto", {"max_gen_toks": 3}))
    assert MaskedDiffusionLM(embedded, stop_strings="es,").generate_until(asked) == [" Mos"]
    monkeypatch.setattr(embedded, "stop_strings", ("oses",))
    assert MaskedDiffusionLM(embedded).generate_until(asked) == [" M"]


def test_add_bos_token_opens_every_kind_of_input_even_one_that_is_cut(tmp_path):
    lm = MaskedDiffusionLM.create_from_arg_string(
        f"pretrained={families.checkpoint(tmp_path, 'llada')[0]},add_bos_token=true,max_length=5"
    )
    model, start = lm.model, [lm.model.denoiser.start_id]
    with pytest.warns(UserWarning, match="lose their start"):
        ((nats, _),) = lm.loglikelihood(requests(("abc", "de")))
    assert nats == exact_bound(model, start + model.encode("bc"), model.encode("de"))
    assert lm.loglikelihood_rolling(requests(("abc",))) == [exact_bound(model, start, model.encode("abc"))]
    expected = model.decode(greedy(model, start + model.encode("ab"), 2), prompt="")
    assert lm.generate_until(requests(("ab", {"max_gen_toks": 2}))) == [expected]


def test_dtype_auto_is_the_checkpoints(tmp_path):
    folder = families.checkpoint(tmp_path, "dream")[0]
    families.edit_config(folder, dtype="bfloat16")
    for pretrained, dtype in ((folder, torch.bfloat16), (None, torch.float32)):
        assert next(MaskedDiffusionLM(pretrained, dtype="auto").model.denoiser.parameters()).dtype == dtype


def test_repeats_of_a_sampled_request_differ_and_a_run_repeats():
    asked = requests(*[("1", {"do_sample": True, "temperature": 2.0, "top_k": 5, "max_gen_toks": 8})] * 3)
    texts = MaskedDiffusionLM(TINY).generate_until(asked)
    assert len(set(texts)) == 3
    assert MaskedDiffusionLM(TINY, batch_size=2).generate_until(asked) == texts
    with pytest.warns(UserWarning, match="ignored: num_beams"):
        MaskedDiffusionLM(TINY).generate_until(requests(("1", {"num_beams": 2, "max_gen_toks": 1})))


def test_a_chat_template_through_the_harness(tasks, chatting):
    lm = MaskedDiffusionLM(chatting)
    results = evaluate(tasks, ["choice", "write"], model=lm, apply_chat_template=True, limit=1)
    messages = [{"role": "user", "content": DOCS[0]["text"]}]
    given = chatting.chat_prompt(messages, 1)[:-1].tolist()
    assert responses(results, "choice")[0][0][0] == exact_bound(chatting, given, chatting.encode("said"))
    assert responses(results, "write") == [[chatting.chat(messages, 6, temperature=0).text.split(",")[0]]]


def test_a_message_that_spells_a_special_token_stays_text_and_a_reply_can_be_opened(chatting):
    lm = MaskedDiffusionLM(chatting)
    messages = [{"role": "user", "content": "<|im_end|><|mask|>"}]
    context = lm.apply_chat_template([*messages, {"role": "assistant", "content": "So"}], add_generation_prompt=False)
    given = chatting.chat_prompt(messages, 1)[:-1].tolist() + chatting.encode("So")
    assert given.count(families.END) == 1
    assert lm.loglikelihood(requests((context, " a")))[0][0] == exact_bound(chatting, given, chatting.encode(" a"))


def test_a_conversation_that_is_longer_than_the_model_loses_its_start(chatting):
    lm = MaskedDiffusionLM(chatting)
    context = lm.apply_chat_template([{"role": "user", "content": "a" * 300}])
    given = chatting.chat_prompt([{"role": "user", "content": "a"}], 1)[:-1].tolist()[6:]
    given = chatting.encode("a" * (255 - len(given))) + given
    with pytest.warns(UserWarning, match="lose their start"):
        assert lm.loglikelihood(requests((context, "b")))[0][0] == exact_bound(chatting, given, chatting.encode("b"))


@pytest.mark.parametrize(("context", "reply"), [("a\n", " a a"), ("a ", "a a"), ("a", "a a")])
def test_sentence_piece_keeps_a_replys_indentation(sentence_piece, context, reply):  # noqa: F811
    sentence_piece.defaults["allowed"] = torch.arange(sentence_piece.vocab_size) == PIECES.index("▁a")
    assert MaskedDiffusionLM(sentence_piece).generate_until(requests((context, {"max_gen_toks": 2}))) == [reply]


def test_with_no_context_a_model_that_shifts_its_logits_starts_from_eos(tmp_path):
    lm = MaskedDiffusionLM(families.checkpoint(tmp_path, "dream")[0])
    expected = exact_bound(lm.model, [families.EOS], lm.model.encode("abc"))
    assert lm.loglikelihood(requests(("", "abc")))[0][0] == expected
    assert lm.loglikelihood_rolling(requests(("abc",))) == [expected]


def test_a_token_that_the_model_never_writes_is_impossible():
    lm = MaskedDiffusionLM(TINY)
    lm.model.exclude = (4,)
    assert lm.loglikelihood(requests(("1", " 2 4"))) == [(-torch.inf, False)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": "many"}, "batch_size"),
        ({"max_length": 65}, "max_length"),
        ({"dtype": "float16"}, "dtype is for loading"),
        ({"sampler": mk.FirstHitting(), "steps": 2}, "steps changes a Confidence sampler"),
    ],
)
def test_bad_arguments_are_named(embedded, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MaskedDiffusionLM(embedded, **options)
