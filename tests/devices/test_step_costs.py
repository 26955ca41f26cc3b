"""What a step costs on a GPU, counted on a fake one: PyTorch ops other than views, and host syncs.

An upload counts as two ops, a pin and a copy. Ops on the host's own tensors count too. A count is not a time.
"""

import itertools
import statistics
from typing import NamedTuple

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._bench import confidence, peers
from mdm_kernels._core import devices
from mdm_kernels._decode.step import Stepper
from tests.devices import calls
from tests.devices.calls import MASK, OPTIONS, PLANNED, STEPS, SWAPS, WHOLE_SWAPS
from tests.samplers.every import EVERY

pytestmark = pytest.mark.filterwarnings("ignore:.*(CUDA is not available|autocast).*")


class Budget(NamedTuple):
    """For a usual step, without the network's own ops."""

    ops: int
    syncs: int
    reason: str = ""  # Above FEW_OPS, or with a sync.


FEW_OPS = 12
#: A step that ends a block looks up the next. Once a sequence has ended, the others' rows are gathered for the model.
#: A run that has a sync then has one more.
BLOCK_END_OPS = 32

PACKS = "a denoiser with logits_at gets only the masks, which are found and packed on the device"
LOOKS = "the host must see whether a block has ended, and any further ops find its masks or their share of the steps"
REMASKS = "it masks tokens again, and keeps the state for replay"
COINS = "its coins and their float64 arithmetic are PyTorch's ops, around the kernels"
RANKS = "noise or scores of several calls are ranked by PyTorch's sort, with near ties read again in float64"
EDITS = "it draws the known positions too, with near ties read again in float64"
BOUNDS = "it ranks by entropy, with near ties read again in float64, and makes noise for the rest"
CHECKS = "like the function that it replaces, it raises for an invalid row"
HF = "transformers looks at the attention mask, unless a graph is being captured"
DRAFTS = "a call takes 3 steps of the sampler, each for the sequences that may take it; graph=True hides them"

#: A run is named by its sampler, and after a "+" by an option or a network. The other names are those of calls.py.
BUDGETS = {
    "first hitting": Budget(5, 0),
    "first hitting + logits_at": Budget(6, 0),
    "parallel": Budget(5, 0),
    "extrapolation": Budget(59, 0, "it keeps the next step's rows, and continues their line in float64"),
    "predictor-corrector": Budget(14, 0, REMASKS),
    "ancestral": Budget(5, 0),
    "remask cap": Budget(14, 0, REMASKS),
    "remask loop": Budget(14, 0, REMASKS),
    "remask conf": Budget(236, 4, "the host takes the steps that need no model call, so this grows with their number"),
    "capped": Budget(99, 1, "the race against staying masked is run in float64, and the host looks for a block's end"),
    "confidence": Budget(3, 0),
    "confidence + logits_at": Budget(13, 0, PACKS),
    "confidence in steps": Budget(4, 0),
    "confidence in steps + logits_at": Budget(14, 0, PACKS),
    "noisy": Budget(66, 0, RANKS),
    "noisy + logits_at": Budget(76, 0, RANKS),
    "threshold": Budget(10, 1, LOOKS),
    "threshold + logits_at": Budget(16, 1, LOOKS),
    "threshold in steps": Budget(17, 1, LOOKS),
    "dream's counts": Budget(12, 1, LOOKS),
    "editing": Budget(54, 1, EDITS),
    "mask-predict": Budget(84, 0, RANKS),
    "p2": Budget(88, 0, RANKS),
    "sedd": Budget(56, 1, COINS),
    "uniform": Budget(155, 0, COINS),
    "entropy bound": Budget(122, 1, BOUNDS),
    "first hitting + guidance": Budget(8, 0),
    "first hitting + a penalty": Budget(9, 0),
    "first hitting + a bias": Budget(5, 0),
    "first hitting + a shift": Budget(8, 0),
    "first hitting + filters": Budget(5, 0),
    "first hitting + stop": Budget(18, 1, "the host must see whether a stop id is final"),
    "first hitting + lookahead": Budget(126, 1, DRAFTS),
    "first hitting + a temperature function": Budget(17, 1, "the function runs on the host"),
    "first hitting + a callback": Budget(15, 1, "it gets a copy of the tokens, and the number of masks"),
    "confidence + guidance": Budget(6, 0),
    "confidence + a penalty": Budget(7, 0),
    "confidence + lookahead": Budget(147, 1, DRAFTS),
    "threshold + guidance": Budget(13, 1, LOOKS),
    "threshold + lookahead": Budget(160, 1, DRAFTS),
    "first hitting + mdm": Budget(6, 0),
    "first hitting + block-causal mdm": Budget(6, 0),
    "first hitting + masked lm": Budget(6, 1, HF),
    "first hitting + dllm's encoder": Budget(7, 2, HF),
    "first hitting + dream": Budget(8, 0),
    "first hitting + sdar": Budget(7, 0),
    "confidence + mdm": Budget(13, 0, PACKS),
    "confidence + dream": Budget(14, 0, PACKS),
    "first hitting + sdar, cached": Budget(11, 1, "the cache plans on the host, from the tokens"),
    "sample": Budget(3, 0),
    "sample where": Budget(6, 0),
    "sample_probs": Budget(3, 0),
    "sample_scored": Budget(4, 0),
    "first_hitting_step": Budget(6, 0),
    "first_hitting_step, counts": Budget(6, 0),
    "unmask": Budget(20, 0, "it checks the caller's positions on the device"),
    "ancestral_step": Budget(9, 0),
    "ancestral_step, times": Budget(10, 0),
    "ancestral_step, remasking": Budget(9, 0),
    "confidence_step": Budget(4, 0),
    "confidence_step, counts and a window": Budget(4, 0),
    "confidence_step, threshold": Budget(4, 0),
    "confidence_step, last": Budget(5, 0),
    "sedd_step": Budget(44, 0, COINS),
    "uniform_step": Budget(85, 0, COINS),
    "entropy_bound_step": Budget(23, 0, BOUNDS),
    "confidence_step, noise": Budget(65, 0, RANKS),
    "confidence_step, edit": Budget(27, 0, EDITS),
    "sample_categorical": Budget(3, 0),
    "dream": Budget(7, 1, CHECKS),
    "dream, filters and entropy": Budget(8, 1, CHECKS),
    "fast_dllm, counts": Budget(5, 1, CHECKS),
    "fast_dllm, threshold": Budget(5, 1, CHECKS),
    "fast_dllm, factor and temperature": Budget(6, 1, CHECKS),
    "radd": Budget(5, 1, CHECKS),
    "fast_dllm, as upstream calls it": Budget(7, 3, "with no mask_id, it has to read the mask from x"),
    "loop: llada": Budget(4, 0),
    "loop: llada, temperature": Budget(11, 0),
    "loop: llada, guidance": Budget(24, 0, "guidance is rounded as upstream rounds it, by PyTorch's ops"),
    "loop: mdlm": Budget(6, 0),
    "loop: remdm": Budget(15, 0, REMASKS),
    "loop: radd": Budget(5, 0),
    "loop: sedd": Budget(30, 0, COINS),
}

EXTRAS = {
    "logits_at": {},
    "guidance": {"guidance": 0.1},
    "a penalty": {"process": mk.Penalty(repetition=1.5)},
    "a bias": {"bias": torch.linspace(-1, 1, MASK)},
    "a shift": {"shift_logits": True},
    "filters": {"top_p": torch.tensor([0.9, 0.8, 1.0]), "allowed": torch.arange(MASK) % 3 > 0, "exclude": [1, 4]},
    "stop": {"stop": [0], "exclude": [0]},
    "lookahead": {"lookahead": 2},
    "a temperature function": {"temperature": lambda share: 1.0},
    "a callback": {"callback": lambda step: None},
}
#: Long enough that a draw splits its rows, and so allocates a workspace.
WIDE = 4099
RUNS = [name for name in BUDGETS if name.partition(" + ")[0] in EVERY]
NETWORKS = [name for name in RUNS if name.partition(" + ")[2] not in ("", *EXTRAS)]


def of_kind(kind, events):
    return [event.name for event in events if event.kind == kind]


def cost(events):
    return Budget(len(of_kind("op", events)), len(of_kind("wait", events)))


def usual(steps):
    return Budget(*map(statistics.median_high, list(zip(*map(cost, steps), strict=True))[:2]))


def assert_within(name, spent, ops=0, syncs=0):
    assert 0 < spent.ops <= BUDGETS[name].ops + ops, f"{spent.ops} ops"
    assert spent.syncs <= BUDGETS[name].syncs + syncs, f"{spent.syncs} syncs"


def assert_waits(most, events):
    """At most this many, and only once the last kernel is queued."""
    order = [event for event in events if event.kind in ("wait", "kernel")]
    waits = of_kind("wait", order)
    assert "kernel" in [event.kind for event in order]
    assert len(waits) <= most, f"{len(waits)} waits: {waits}"
    assert not of_kind("kernel", order[len(order) - len(waits) :]), f"a wait comes before a kernel: {order}"


def watched(gpu, denoiser, vocabulary=calls.VOCABULARY):
    """A denoiser that leaves a mark in the log, in place of its own ops."""

    class Watched(denoiser):
        def __call__(self, x, t):
            with gpu.unlogged():
                positions = torch.arange(x.shape[1], device=x.device)
            return self.rows(x, t, positions)

        def rows(self, x, t, positions):
            gpu.log("model", "call")
            with gpu.unlogged():
                return super().rows(x, t, positions) - 6 * t[:, None, None].clamp(max=1) - 5  # For SEDD.

    return Watched(gpu.device, vocabulary)


def by_step(events):
    """The events from each model call to the next, and those after the last."""
    marks = [number for number, event in enumerate(events) if event.kind == "model"]
    assert len(marks) > 2
    return [events[start:end] for start, end in itertools.pairwise(marks)], events[marks[-1] :]


def steps_of(gpu, name, masks=(12, 12, 12), **options):
    sampler, _, extra = name.partition(" + ")
    seeds = [0] * len(masks)  # So that sequences of one length end together.
    options = {"mask_id": MASK, "seed": seeds, **EVERY[sampler], **gpu.put(EXTRAS.get(extra, {})), **options}
    model = watched(gpu, calls.Sparse if extra == "logits_at" else calls.Dense, MASK)
    x = gpu.put(calls.prompts(masks))
    return by_step(gpu.record(lambda: mk.generate(model, x, **options))[1])[0][1:]  # The first fits the options.


def test_the_table_is_whole_and_gives_its_reasons():
    assert {*EVERY, *STEPS, *SWAPS, *(f"loop: {name}" for name in WHOLE_SWAPS)} <= {*BUDGETS}
    for name, budget in BUDGETS.items():
        assert bool(budget.reason) == (budget.ops > FEW_OPS or budget.syncs > 0), name


@pytest.mark.parametrize("name", [name for name in RUNS if name not in NETWORKS])
def test_a_run_keeps_to_its_budget(gpu, name):
    assert_within(name, usual(steps_of(gpu, name)))


@pytest.mark.parametrize(
    "name", [name for name in RUNS if name in EVERY or "logits_at" in name if name != "remask conf"]
)
def test_ragged_blocks_add_little_and_no_sync_to_a_run_that_has_none(gpu, name):
    for step in steps_of(gpu, name, (12, 0, 5, 9), block_length=4):
        assert_within(name, cost(step), BLOCK_END_OPS, BUDGETS[name].syncs)


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    from tests.models.test_on_a_gpu import DENOISERS  # It skips the test if transformers is missing.

    return {name: make(tmp_path_factory.mktemp("network")) for name, make in DENOISERS.items()}


def network_steps(gpu, networks, name):
    """The network's syncs count, and its ops do not."""
    sampler, _, kind = name.partition(" + ")
    network = networks[kind.removesuffix(", cached")]
    gpu.move(network)

    def marked(function):
        def call(*arguments):
            start = len(gpu.events)
            logits = function(*arguments)
            gpu.events[start:] = [event for event in gpu.events[start:] if event.kind == "wait"]
            gpu.log("model", "call")
            return logits

        return call

    denoiser = marked(network)
    denoiser.logits_at, denoiser.facts = marked(network.logits_at), network.facts
    denoiser.new_cache = lambda *arguments: marked(network.new_cache(*arguments))
    x = gpu.put(torch.tensor([[5, 6, *[network.mask_id] * 6]] * 2))
    options = {"mask_id": network.mask_id, "seed": 0, "cache": kind.endswith("cached"), "block_length": 8}
    return by_step(gpu.record(lambda: mk.generate(denoiser, x, **options | EVERY[sampler]))[1])[0][1:]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_real_network_keeps_to_its_budget(networks, gpu, name):
    assert_within(name, usual(network_steps(gpu, networks, name)))


def assert_only_the_copy_of_x_is_large(gpu, sampler, denoiser):
    """In the first steps of a run with thousands of masks, whose windows have a dozen."""
    length = 2**14
    x = gpu.put(calls.prompts([length, 5, length - 3]))
    run = mk.Run(watched(gpu, denoiser), x, mask_id=MASK, sampler=sampler, block_length=4, seed=0)
    steps = by_step(gpu.record(lambda: [run.step() for _ in range(12)])[1])[0]
    for step in steps[1:2] + steps[7:]:  # Before the short sequence ends, and after.
        large = [event.name for event in step if event.kind == "op" and event.size >= length // 4]
        assert large in (["clone"], ["index_select"]), f"{len(large)} large ops: {' '.join(large)}"


@pytest.mark.parametrize("denoiser", [calls.Dense, calls.Sparse])
@pytest.mark.parametrize("name", PLANNED)
def test_only_the_copy_of_x_grows_with_the_batch_and_its_length(gpu, name, denoiser):
    assert_only_the_copy_of_x_is_large(gpu, PLANNED[name], denoiser)


def events_of(gpu, call, option="plain"):
    """Of a second call, as the first may fill a cache."""
    inputs = gpu.put(calls.inputs(batch=2, length=4, vocabulary=WIDE if option == "plain" else calls.VOCABULARY))
    draw = OPTIONS[option](inputs)
    call(inputs, **draw)
    return gpu.record(lambda: call(inputs, **draw))[1]


CALLS = STEPS | SWAPS | {"fast_dllm, as upstream calls it": calls.transfer_as_upstream_calls_it}


@pytest.mark.parametrize("name", CALLS)
def test_a_step_or_swap_keeps_to_its_budget(gpu, name):
    assert_within(name, cost(events_of(gpu, CALLS[name])))


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", STEPS)
def test_a_step_never_waits_and_a_graph_can_hold_it(gpu, name, option):
    if (name, option) == ("sample_probs", "bias"):
        pytest.skip("weights take no bias")
    assert_waits(0, events_of(gpu, STEPS[name], option))
    inputs = gpu.put(calls.inputs(batch=2, length=4))
    gpu.is_capturing = True
    captured = STEPS[name](inputs, seed=1, **OPTIONS[option](inputs))
    gpu.is_capturing = False
    on_cpu = gpu.get(inputs)
    expected = STEPS[name](on_cpu, seed=1, backend="reference", **OPTIONS[option](on_cpu))
    torch.testing.assert_close(gpu.get(captured), expected, rtol=0, atol=1e-5)


def test_first_hit_never_waits(gpu):
    assert_waits(0, events_of(gpu, calls.first_hit))


@pytest.mark.parametrize("name", SWAPS)
def test_a_swap_waits_at_most_once_to_check_its_rows(gpu, name):
    assert_waits(1, events_of(gpu, SWAPS[name]))


@pytest.mark.parametrize("name", SWAPS)
def test_a_graph_can_hold_a_swap(gpu, name):
    inputs = gpu.put(calls.inputs())
    gpu.is_capturing = True
    try:
        events = gpu.record(lambda: SWAPS[name](inputs))[1]
    except ValueError as refusal:
        raise AssertionError(refusal) from None
    assert_waits(0, events)


def whole_swap(gpu, name):
    model = watched(gpu, calls.Dense, WIDE if name.startswith("llada") else calls.VOCABULARY)
    prompt = gpu.put(torch.ones(2, 3, dtype=torch.int64))
    torch.manual_seed(0)
    return by_step(gpu.record(lambda: WHOLE_SWAPS[name](model, prompt))[1])


@pytest.mark.parametrize("name", WHOLE_SWAPS)
def test_a_swapped_loop_keeps_to_its_budget_and_waits_only_at_its_end(gpu, name):
    steps, _ = whole_swap(gpu, name)
    assert_within(f"loop: {name}", usual(steps[1:]))
    assert not any(cost(step).syncs for step in steps)


@pytest.mark.parametrize("step", [confidence.CONFIDENCE, confidence.LLADA])
def test_a_graph_can_hold_every_form_that_bench_captures(gpu, step):
    step = step._replace(batch=1, prompt=2, block=6, vocabulary=calls.VOCABULARY, mask_id=MASK)
    inputs = gpu.put(calls.inputs(batch=1))
    for form in confidence.contenders(step, gpu.device, ["cuda"]):
        gpu.is_capturing = form.capturable
        events = gpu.record(lambda form=form: form.function(inputs.logits))[1]
        assert bool(of_kind("wait", events)) != form.capturable, form.name


def test_bench_runs_the_backend_that_it_names_and_captures_none_that_waits(gpu):
    logits = gpu.put(calls.inputs().logits[0])
    for one in peers.ours(mk.backends.available(gpu.device), on_gpu=True):
        events = gpu.record(lambda one=one: one.function(logits))[1]
        assert bool(of_kind("kernel", events)) == one.name.endswith("(cuda)") == one.capturable
        assert bool(of_kind("wait", events)) != one.capturable


def plant(monkeypatch, fault):
    """Run `fault(tokens)` before each model call."""
    step = Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda self, state, steps: (fault(state.tokens), step(self, state, steps))[1])


@pytest.mark.parametrize(
    ("fault", "ops"),
    [
        (lambda x: x[:, :1] + 1, 1),
        (lambda x: devices.upload(torch.arange(2), x.device), 3),
        (lambda x: x.view(-1)[1:].unsqueeze(0), 0),
    ],
)
def test_planted_ops_are_counted_and_views_are_not(gpu, monkeypatch, fault, ops):
    def counts():
        return [cost(step).ops for step in steps_of(gpu, "confidence")]

    before = counts()
    plant(monkeypatch, fault)
    assert counts() == [count + ops for count in before]


def test_one_more_op_is_caught(gpu, monkeypatch):
    plant(monkeypatch, lambda x: x[0, 0] + 1)
    with pytest.raises(AssertionError, match=f"{BUDGETS['confidence'].ops + 1} ops"):
        assert_within("confidence", usual(steps_of(gpu, "confidence")))


WAITS = {
    "item": lambda x: x[0, 0].item(),
    "bool": lambda x: bool(x[0, 0]),
    "tolist": lambda x: x[0, :1].tolist(),
    "numpy": lambda x: x[0, :1].numpy(force=True),
    "nonzero": lambda x: x[0, :1].nonzero(),
    "a mask as an index": lambda x: x[0, :1][x[0, :1] > 0],
    "a list as an index": lambda x: x[0][torch.tensor([0, 1])],
    "repeats of unknown size": lambda x: x[0, :1].repeat_interleave(x[0, 1:2]),
    "a copy that is not pinned": lambda x: torch.tensor([1], device=x.device),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_planted_wait_is_caught(gpu, monkeypatch, name):
    plant(monkeypatch, WAITS[name])
    with pytest.raises(AssertionError, match="syncs"):
        assert_within("parallel", usual(steps_of(gpu, "parallel")), ops=9)


def test_a_wait_before_the_work_is_queued_is_caught(gpu):
    inputs = gpu.put(calls.inputs())
    events = gpu.record(lambda: (inputs.offset.item(), mk.sample(inputs.logits)))[1]
    with pytest.raises(AssertionError, match="comes before a kernel"):
        assert_waits(1, events)


def test_a_planted_pass_over_x_is_caught(gpu, monkeypatch):
    plant(monkeypatch, lambda x: x.amax())
    with pytest.raises(AssertionError, match="2 large ops"):
        assert_only_the_copy_of_x_is_large(gpu, mk.FirstHitting(), calls.Dense)
