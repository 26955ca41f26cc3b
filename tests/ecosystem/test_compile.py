"""The draws and steps as registered ops: opcheck, whole graphs, dynamic shapes and fresh noise."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mdm_kernels as mk
from mdm_kernels._ops.sample import score_rows
from mdm_kernels.compat._block_refinement import refine
from tests.ecosystem.calls import CALLS, assert_same, differ, every_call, inputs

pytestmark = pytest.mark.slow
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole_graph(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def no_recompile(enforced=True):
    return torch._dynamo.config.patch(error_on_recompile=enforced)


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "mdm_kernels":
            self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


def test_every_op_passes_opcheck():
    """Catches a fake with the wrong shape, dtype or strides, an output that aliases an input, and a changed input."""
    x, logits = inputs()
    with OurOps() as recorded:
        every_call(x.T.contiguous().T, logits.requires_grad_(), seed=torch.arange(3), offset=5)
        mk.compat.fast_dllm.get_transfer_index(logits, 0.5, "low_confidence", (x == 18).T.contiguous().T, x, None, 0.2)
        score_rows(logits, {"seed": 0}, where=x >= 0, given=x.T.contiguous().T)
        refine(x.T.contiguous().T, logits, (x == 18).T.contiguous().T, x[:, 0], 0.3, 0.2, {"seed": 1})
        mk.log_prob(logits, x).sum().backward()
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("mdm_kernels::")}
    assert {op.name().partition(".")[0] for op, _ in recorded.seen} == {name.partition(".")[0] for name in registered}
    for op, arguments in recorded.seen:
        torch.library.opcheck(op, arguments)


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this torch has no such tag")
@pytest.mark.parametrize("check", [False, True])
def test_only_an_op_that_waits_is_kept_out_of_cuda_graphs(check):
    x, logits = inputs()
    with OurOps() as recorded:
        for name in CALLS.keys() - {"first_hit_and_unmask"}:
            CALLS[name](x, logits, check=check)
        mk.unmask(x, x[:, :1] * 0, logits[:, :1], mask_id=18, check=check)
    assert len(recorded.seen) == len(CALLS) + 1  # A step that edits is two ops.
    assert {torch.Tag.cudagraph_unsafe in op.tags for op, _ in recorded.seen} == {check}


@each_call
def test_an_offset_in_a_tensor_leaves_no_number_that_changes(call):
    """Inductor records a CUDA graph for each distinct integer argument."""
    x, logits = inputs()
    compiled = whole_graph(call)
    numbers = []
    for offset in (0, 1, 2**40):
        with no_recompile(offset > 0):
            assert_same(
                compiled(x, logits, seed=3, offset=torch.tensor(offset)), call(x, logits, seed=3, offset=offset)
            )
        with OurOps() as recorded:
            call(x, logits, seed=3, offset=torch.tensor(offset))
        numbers.append([value for _, arguments in recorded.seen for value in arguments if not torch.is_tensor(value)])
    assert numbers[0] == numbers[1] == numbers[2]


def test_options_for_each_row_compile():
    def draw(x, logits, top_p, allowed):
        options = {"top_k": [0, 5, 2], "top_p": top_p, "allowed": allowed, "bias": logits[0, 0], "seed": 1}
        return mk.sample(logits, **options), mk.confidence_step(x, logits, mask_id=18, **options)

    x, logits = inputs()
    compiled = whole_graph(draw)
    for top_p in (0.5, 0.6, 0.7, 0.8, torch.tensor([0.5, 1, 0.9])):
        assert_same(compiled(x, logits, top_p, logits[0] > -1), draw(x, logits, top_p, logits[0] > -1))


@each_call
def test_one_graph_serves_every_shape_seed_and_offset(call):
    """Catches a graph break, a size or seed baked into the graph, and a recompile at each step of a loop."""
    compiled = whole_graph(call, dynamic=True)
    compiled(*inputs(), seed=11, offset=2)
    for shape, seed, offset in [((4, 9, 33), -5, 0), ((5, 6, 300), 2**63 - 1, 2**56 - 1)]:
        x, logits = inputs(*shape)
        with no_recompile():
            assert_same(compiled(x, logits, seed=seed, offset=offset), call(x, logits, seed=seed, offset=offset))


def test_a_loop_over_times_and_offsets_stops_recompiling():
    """A float baked into the graph would pass the recompile limit, which fullgraph=True turns into an error."""

    def step(x, logits, t, s, offset):
        hit = mk.first_hit(x, t, mask_id=18, seed=7, offset=offset)
        return hit, mk.ancestral_step(x, logits, t, s, mask_id=18, seed=7, offset=offset)

    compiled = whole_graph(step)
    x, logits = inputs()
    for offset in range(12):
        t, s = 1 - offset / 12, 1 - (offset + 1) / 12
        with no_recompile(offset >= 2):
            assert_same(compiled(x, logits, t, s, offset), step(x, logits, t, s, offset))


def test_a_changing_temperature_stops_recompiling():
    compiled = whole_graph(lambda logits, temperature: mk.sample(logits, temperature=temperature, seed=1))
    logits = inputs(8, 40)[1]
    for step in range(12):
        temperature = 1.1 - step / 10 if step < 11 else 0.0
        with no_recompile(step >= 2):
            assert_same(compiled(logits, temperature), mk.sample(logits, temperature=temperature, seed=1))


def test_seeds_past_int64_work_once_the_seed_is_dynamic():
    compiled = whole_graph(lambda logits, seed: mk.sample(logits, seed=seed))
    logits = inputs()[1]
    for seed in (1, 2, 2**64 - 1, 2**63, -(2**63)):
        assert_same(compiled(logits, seed), mk.sample(logits, seed=seed))


def test_tensors_of_seeds_counts_and_uniforms_compile():
    """Catches a look at a tensor's values while tracing."""

    def calls(x, logits, seeds, u):
        hit = mk.first_hit(x, u[:, 0], mask_id=18, count=[1, 3, 2], seed=seeds)
        greedy = mk.confidence_step(x, logits, mask_id=18, count=seeds, temperature=0, seed=seeds)
        return every_call(x, logits, seed=seeds), hit, greedy, mk.sample(logits, uniforms=u)

    arguments = (*inputs(), torch.tensor([3, 1, 2]), torch.linspace(0.1, 0.9, 21, dtype=torch.float64).view(3, 7))
    assert_same(whole_graph(calls)(*arguments), calls(*arguments))


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_first_hit_compiles_with_a_width_that_depends_on_its_counts():
    """Catches indexing that makes the compiler assume a width."""

    def hit(x, counts):
        return mk.first_hit(x, 0.5, mask_id=18, count=counts, seed=1)

    compiled, x = whole_graph(hit), inputs()[0]
    for counts in torch.tensor([[1, 3, 2], [0, 1, 1], [9, 0, 0], [0, 0, 0]]):
        assert_same(compiled(x, counts), hit(x, counts))


def two_calls(x, logits):
    return [mk.sample(logits), mk.first_hitting_step(x, logits, mask_id=18)]


@pytest.mark.parametrize(
    ("backend", "calls"), [("aot_eager", every_call), pytest.param("inductor", two_calls, marks=pytest.mark.toolchain)]
)
def test_equal_calls_without_a_seed_stay_independent(backend, calls):
    """Catches merged calls, and a seed that was drawn once while tracing."""

    def twice(x, logits):
        # The loss makes this a training graph, where the compiler merges equal calls of an op.
        return calls(x, logits), calls(x, logits), logits.square().sum()

    compiled = torch.compile(twice, backend=backend, fullgraph=True)
    x, logits = inputs(4, 40)
    logits.requires_grad_()
    torch.manual_seed(0)
    first, second, _ = compiled(x, logits)
    later = compiled(x, logits)[0]
    for one, other, another in zip(first, second, later, strict=True):
        assert differ(one, other) and differ(one, another)
    torch.manual_seed(0)
    assert_same(compiled(x, logits)[0], first)


@pytest.mark.toolchain
def test_inductor_gives_the_eager_tokens():
    """Catches a fake whose strides are not the op's, which Inductor relies on."""

    def step(x, logits, offset):
        logits = logits.transpose(0, 1)
        x = mk.ancestral_step(x.T, logits, 0.5, 0.25, mask_id=18, seed=3, offset=offset)
        return mk.first_hitting_step(x, logits, mask_id=18, seed=4), mk.sample_scored(logits, seed=5, offset=offset)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for batch, offset in [(3, 2), (5, 9)]:
        assert_same(compiled(*inputs(batch), offset), step(*inputs(batch), offset))


def test_an_invalid_row_in_a_graph_gives_minus_one_or_raises_with_check():
    logits = torch.tensor([[0.0, -math.inf], [math.nan, 0.0]])
    assert whole_graph(lambda rows: mk.sample(rows))(logits).tolist() == [0, -1]
    with pytest.raises(ValueError, match="row 1 of the logits holds NaN"):
        whole_graph(lambda rows: mk.sample(rows, check=True))(logits)


def test_export_keeps_the_ops_and_their_dynamic_sizes():
    """Export runs our Python on symbolic sizes, which are not of type int."""

    class Step(torch.nn.Module):
        def forward(self, x, logits, seeds):
            return mk.first_hitting_step(x, logits, mask_id=logits.shape[2] - 1, count=x.shape[1] // 2, seed=seeds)

    free = torch.export.Dim.DYNAMIC
    shapes = ({0: free, 1: free}, {0: free, 1: free, 2: free}, {0: free})
    exported = torch.export.export(Step(), (*inputs(), torch.arange(3)), dynamic_shapes=shapes, strict=False)
    arguments = (*inputs(5, 10, 40), torch.arange(5))
    assert_same(exported.module()(*arguments), Step()(*arguments))
