"""What a step costs on a GPU, counted on a fake one: PyTorch ops other than views, and waits for the device.

An upload counts as two ops, a pin and a copy. Ops on the host's own tensors count too. A count is not a time.
"""

import contextlib
import itertools

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._bench import confidence, peers
from mdm_kernels._core import devices
from mdm_kernels._decode.decoder import Decoder
from tests.devices import calls
from tests.devices.calls import ADAPTIVE, MASK, OPTIONS, PLANNED, PLANNED_ON_THE_HOST, STEPS, SWAPS, WHOLE_SWAPS

pytestmark = pytest.mark.filterwarnings("ignore:.*(CUDA is not available|autocast).*")

MOST_OPS = 8
#: Long enough that a draw splits its rows, and so allocates a workspace.
WIDE = 4099
LAYOUTS = {
    "even": ([6, 6], None),
    "ragged": ([7, 0, 3, 5], None),
    "ragged in blocks": ([12, 5, 9], 4),
}
#: Strict, so that a case that is mended has to lose its mark.
OVER = pytest.mark.xfail(reason="over the limit; --runxfail lists the ops", raises=AssertionError, strict=True)
DENOISERS = pytest.mark.parametrize("denoiser", [calls.Dense, calls.Sparse])


def cases(names, over=()):
    return [pytest.param(name, marks=[OVER] * (name in over)) for name in names]


def of_kind(kind, events):
    return [event.name for event in events if event.kind == kind]


def assert_few_ops(events):
    ops = of_kind("op", events)
    assert 0 < len(ops) <= MOST_OPS, f"{len(ops)} ops: {' '.join(ops)}"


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
                return super().rows(x, t, positions)

    return Watched(gpu.device, vocabulary)


def by_step(events):
    """The events from each model call to the next, and those after the last."""
    marks = [number for number, event in enumerate(events) if event.kind == "model"]
    assert len(marks) > 2
    return [events[start:end] for start, end in itertools.pairwise(marks)], events[marks[-1] :]


def run(gpu, sampler, denoiser=calls.Dense, layout="ragged in blocks", vocabulary=calls.VOCABULARY, **options):
    masks, block_length = LAYOUTS[layout]
    model = watched(gpu, denoiser, vocabulary)
    x = gpu.put(calls.prompts(masks))
    options = {"mask_id": MASK, "sampler": sampler, "block_length": block_length, "seed": 0, **gpu.put(options)}
    return by_step(gpu.record(lambda: mk.generate(model, x, **options))[1])


def assert_waits_only_at_the_end(steps, last):
    for step in steps:
        assert_waits(0, step)
    assert_waits(2, last)  # To look for invalid rows: how many there are, and then the first.


@DENOISERS
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", PLANNED)
def test_a_planned_run_has_short_steps_and_waits_only_at_its_end(gpu, name, layout, denoiser):
    steps, last = run(gpu, PLANNED[name], denoiser, layout, WIDE)
    for step in steps:
        assert_few_ops(step)
    assert_waits_only_at_the_end(steps, last)


@DENOISERS
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ADAPTIVE)
def test_an_adaptive_run_has_short_steps_that_end_in_one_wait(gpu, name, layout, denoiser):
    for step in run(gpu, ADAPTIVE[name], denoiser, layout, WIDE)[0]:
        assert_few_ops(step)
        assert_waits(1, step)


def test_noise_on_the_ranks_adds_no_wait(gpu):
    assert_waits_only_at_the_end(*run(gpu, mk.Confidence(6, counts="cosine", noise=1.0, anneal=True)))


@pytest.mark.parametrize("name", ["first hitting", "confidence", "threshold"])
def test_steps_stay_short_with_scattered_exclusions(gpu, name):
    """As a tokenizer's special ids are."""
    for denoiser in (calls.Dense, calls.Sparse):
        for step in run(gpu, calls.SAMPLERS[name], denoiser, vocabulary=WIDE, exclude=[0, 3])[0]:
            assert_few_ops(step)


EXTRAS = {
    "guidance": {"guidance": 1.5},
    "a bias": {"bias": torch.linspace(-1, 1, calls.VOCABULARY)},
    "shifted logits and a callback": {"shift_logits": True, "callback": lambda step: None},
    "filters, a mask and exclusions": {
        "top_p": torch.tensor([0.9, 0.8, 1.0]),
        "allowed": torch.arange(calls.VOCABULARY) % 3 > 0,
        "exclude": [1, 4],
    },
}


@DENOISERS
@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("name", ["ancestral", "confidence in steps", "threshold", *PLANNED_ON_THE_HOST])
def test_options_add_no_wait(gpu, name, extra, denoiser):
    steps, last = run(gpu, calls.SAMPLERS[name], denoiser, **EXTRAS[extra])
    if name in ADAPTIVE:
        for step in steps:
            assert_waits(1, step)
    else:
        assert_waits_only_at_the_end(steps, last)


@pytest.mark.parametrize("name", PLANNED_ON_THE_HOST)
def test_remasking_and_second_order_runs_wait_only_at_their_end(gpu, name):
    assert_waits_only_at_the_end(*run(gpu, PLANNED_ON_THE_HOST[name]))


class Enough(Exception):
    pass


def assert_only_the_copy_of_x_is_large(gpu, sampler, denoiser):
    """In the first steps of a run with thousands of masks, whose windows have a dozen."""
    length = 2**14
    model = watched(gpu, denoiser)
    x = gpu.put(calls.prompts([length, 5, length - 3]))

    def stop(state):
        if state.calls == 10:
            raise Enough

    start = len(gpu.events)
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Enough):
        finish = Decoder.finish_call  # A callback would bring a copy of its own.
        patch.setattr(Decoder, "finish_call", lambda self, count: finish(self, count) or stop(self.state))
        mk.generate(model, x, mask_id=MASK, sampler=sampler, block_length=4, seed=0)
    for step in by_step(gpu.events[start:])[0]:
        large = [event.name for event in step if event.kind == "op" and event.size >= length // 4]
        assert large in (["clone"], ["index_select"]), f"{len(large)} large ops: {' '.join(large)}"


@DENOISERS
@pytest.mark.parametrize("name", cases(calls.SAMPLERS, over=PLANNED_ON_THE_HOST))
def test_only_the_copy_of_x_grows_with_the_batch_and_its_length(gpu, name, denoiser):
    assert_only_the_copy_of_x_is_large(gpu, calls.SAMPLERS[name], denoiser)


def events_of(gpu, call, option="plain"):
    """Of a second call, as the first may fill a cache."""
    inputs = gpu.put(calls.inputs(batch=2, length=4, vocabulary=WIDE if option == "plain" else calls.VOCABULARY))
    draw = OPTIONS[option](inputs)
    call(inputs, **draw)
    return gpu.record(lambda: call(inputs, **draw))[1]


@pytest.mark.parametrize(
    "name",
    cases(STEPS | SWAPS, over=["unmask", *calls.OTHER_FAMILIES, *(name for name in STEPS if "ancestral" in name)]),
)
def test_a_step_or_swap_has_few_ops(gpu, name):
    assert_few_ops(events_of(gpu, (STEPS | SWAPS)[name]))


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


@OVER
def test_fast_dllms_own_call_waits_once(gpu):
    assert_waits(1, events_of(gpu, calls.transfer_as_upstream_calls_it))


def whole_swap(gpu, name):
    model = watched(gpu, calls.Dense, WIDE if name.startswith("llada") else calls.VOCABULARY)
    prompt = gpu.put(torch.ones(2, 3, dtype=torch.int64))
    torch.manual_seed(0)
    return by_step(gpu.record(lambda: WHOLE_SWAPS[name](model, prompt))[1])


@pytest.mark.parametrize("name", cases(WHOLE_SWAPS, over=["llada, guidance", "remdm", "sedd"]))
def test_a_swapped_loop_has_short_steps(gpu, name):
    for step in whole_swap(gpu, name)[0]:
        assert_few_ops(step)


@pytest.mark.parametrize("name", WHOLE_SWAPS)
def test_a_swapped_loop_waits_only_at_its_end(gpu, name):
    steps, last = whole_swap(gpu, name)
    for step in steps:
        assert_waits(0, step)
    if name != "remdm":  # It then looks at the masks that its sampler left, which takes several more.
        assert_waits(2, last)


@pytest.mark.parametrize("forms", [confidence._confidence_forms, confidence._llada_forms])
def test_a_graph_can_hold_every_form_that_bench_captures(gpu, forms):
    shape = confidence.Shape(batch=1, prompt=2, block=6, vocabulary=calls.VOCABULARY, mask_id=MASK)
    inputs = gpu.put(calls.inputs(batch=1))
    for form in forms(shape, confidence._half_decoded(shape, gpu.device)):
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
    ask = Decoder.ask
    monkeypatch.setattr(Decoder, "ask", lambda self, call: (fault(self.state.tokens), ask(self, call))[1])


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
        return [len(of_kind("op", step)) for step in run(gpu, mk.Confidence(), calls.Sparse)[0]]

    before = counts()
    plant(monkeypatch, fault)
    assert counts() == [count + ops for count in before]


def test_a_ninth_op_is_caught(gpu, monkeypatch):
    most = max(len(of_kind("op", step)) for step in run(gpu, mk.Confidence())[0])
    plant(monkeypatch, lambda x: [x[0, 0] + 1 for _ in range(MOST_OPS + 1 - most)])
    with pytest.raises(AssertionError, match="9 ops"):
        for step in run(gpu, mk.Confidence())[0]:
            assert_few_ops(step)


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
    with pytest.raises(AssertionError, match="waits"):
        assert_waits_only_at_the_end(*run(gpu, mk.FirstHitting(3), layout="even"))


def test_a_wait_before_the_work_is_queued_is_caught(gpu):
    inputs = gpu.put(calls.inputs())
    events = gpu.record(lambda: (inputs.offset.item(), mk.sample(inputs.logits)))[1]
    with pytest.raises(AssertionError, match="comes before a kernel"):
        assert_waits(1, events)


def test_a_planted_pass_over_x_is_caught(gpu, monkeypatch):
    plant(monkeypatch, lambda x: x.amax())
    with pytest.raises(AssertionError, match="2 large ops"):
        assert_only_the_copy_of_x_is_large(gpu, mk.FirstHitting(), calls.Dense)
