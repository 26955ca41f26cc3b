"""What a user's own sampler can do with `State` and `Logits`, and the options that follow a sequence."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels.samplers import Planned, Query, Sampler
from tests.rows import rng
from tests.samplers.test_generate import MASK, Network, WithHead, X, each_sampler, run

COLUMNS = torch.arange(6).expand(3, 6)  # In the shape of X's masks, and of its windows.


def own(base=Sampler, **members):
    """A sampler with these methods, which take no `self`."""
    methods = {name: staticmethod(value) if callable(value) else value for name, value in members.items()}
    return type("Own", (base,), methods)()


def reveal_all(state, logits):
    logits.reveal()


def decoded(sampler, network=None, x=X, **options):
    return mk.generate(network or Network(), x, mask_id=MASK, sampler=sampler, seed=0, **options)


def test_a_plan_gives_what_its_steps_do_one_by_one():
    """Its numbers need not be dense, and a step's time is the highest of its masks'."""

    def query(state):
        wanted = (state.masks() >= 0) & (torch.tensor([1, 0, 2])[state.step, None] == COLUMNS % 3)
        wanted[1, 0] = True  # The only mask of its sequence.
        return Query(state.masks().where(wanted, -1), (wanted * COLUMNS / 8).amax(1))

    planned = own(Planned, plan=lambda state, blocks: (torch.tensor([70, 5, 2**32 - 1])[COLUMNS % 3], COLUMNS / 8))
    torch.testing.assert_close(decoded(planned, WithHead()), decoded(own(query=query, update=reveal_all)))


def test_blocks_describe_the_masks():
    def plan(state, blocks):
        assert (blocks.length, blocks.exists.sum(1).tolist()) == (4, [6, 1, 0])
        assert (blocks.index[0].tolist(), blocks.sizes[0].tolist()) == ([0, 0, 0, 0, 1, 1], [4, 4, 4, 4, 2, 2])
        assert blocks.share(7)[0].tolist() == [4, 4, 4, 4, 3, 3]
        assert blocks.share(7, one_token_or_more=True)[0].tolist() == [4, 4, 4, 4, 2, 2]
        return blocks.spread(blocks.share(3)), torch.ones(3, 6)

    result = decoded(own(Planned, plan=plan), block_length=4)
    assert result.nfe == 3 and result.order[0, 2:].tolist() == [0, 0, 1, 1, 2, 2]


def test_a_uniform_belongs_to_its_position():
    def update(state, logits):
        some = state.uniforms(state.window[:, [5, 0]], torch.tensor([9, 4]).expand(3, 2))
        assert some[0].tolist() == [state.uniforms(state.window, 9)[0, 5], state.uniforms(state.window, 4)[0, 0]]
        logits.reveal()

    decoded(own(update=update))


def test_a_sampler_can_read_and_change_the_rows():
    allowed, bias, banned = torch.arange(7) != 2, torch.arange(7.0), torch.tensor([2, MASK])

    def update(state, logits):
        expected = (Network()(X, torch.ones(3))[X == MASK].double() + bias).index_fill(1, banned, -math.inf)
        assert torch.equal(logits.values()[logits.positions >= 0], expected)
        logits.transform(lambda rows, _, column: rows + 99 * (torch.arange(7) == column[:, None] % 2))
        logits.reveal()

    result = decoded(own(update=update), allowed=allowed, bias=bias)
    assert result.tokens[X == MASK].tolist() == [0, 1, 0, 1, 0, 1, 0]
    with pytest.raises(ValueError, match="rows of its own making"):
        mk.replay(Network(), result, mask_id=MASK)


def inside(method):
    return own(update=lambda state, logits: method(logits) or logits.reveal())


def asking(positions, t=1.0):
    return own(query=lambda state: Query(positions(state), t), update=reveal_all)


def freed(rows, *_):
    copy = rows.clone()
    copy.untyped_storage().resize_(0)
    return copy


def lazily_negated(rows, _):
    return torch.complex(rows, rows).conj().imag


MISUSES = {
    "a transform does not hold its data": inside(lambda logits: logits.transform(freed)),
    "a transform must have shape": inside(lambda logits: logits.transform(lambda rows, *_: rows[:, 1:])),
    r"where must have shape \[3, 6\]": inside(lambda logits: logits.reveal(torch.ones(3, dtype=torch.bool))),
    r"count must have shape \[3\]": inside(lambda logits: logits.reveal_best(COLUMNS)),
    r"the result of update must have shape \[3\]": own(update=lambda state, logits: COLUMNS > 0),
    r"steps must be in \[0, 2\^32\)": own(Planned, plan=lambda state, blocks: (COLUMNS - 1, COLUMNS)),
    r"times must have shape \[3, 6\]": own(Planned, plan=lambda state, blocks: (COLUMNS, torch.ones(3))),
    "Own asked for a position that is not a mask": asking(lambda state: COLUMNS),
    "not a mask of the current block": asking(lambda state: state.window + 99),
    r"positions must have shape \[3, n\]": asking(lambda state: state.window[0]),
    "a query's t must": asking(lambda state: state.window, torch.ones(2)),
    "writes tokens in init": own(init=lambda state, blocks: state.write(state.window, COLUMNS), update=reveal_all),
    "a query's progress must": own(query=lambda state: Query(state.window, 1, torch.ones(1, 3)), update=reveal_all),
    r"must hold tensors \[B, ...\] only, got 0": own(init=lambda state, blocks: {"count": 0}, update=reveal_all),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(message):
    with pytest.raises(ValueError, match=message):
        decoded(MISUSES[message])


@pytest.mark.parametrize(("process", "message"), [(freed, "does not hold its data"), (lazily_negated, "negated view")])
def test_rows_that_a_kernel_cannot_read_are_refused(process, message):
    with pytest.raises(ValueError, match=f"the result of process .*{message}"):
        decoded(mk.FirstHitting(), process=process)


def test_a_step_is_not_drawn_with_the_options_of_a_narrower_one():
    widths = iter([7, 70_000])
    with pytest.raises(ValueError, match="allowed must have 70000 flags"):
        decoded(mk.FirstHitting(), lambda x, t: torch.zeros(*x.shape, next(widths)), allowed=torch.arange(7) > 0)


@pytest.mark.parametrize("seed", range(3))
def test_lookahead_leaves_stop_to_the_end_for_a_sampler_that_remasks(seed):
    def update(state, logits):
        logits.reveal(logits.positions == state.masks().where(state.masks() >= 0, 99).amin(1, keepdim=True))
        state.remask(state.window[:, :2].where((state.block_step == 3)[:, None], -1))

    options = {"mask_id": MASK, "sampler": own(update=update, remasks=True), "stop": [2], "seed": seed}
    plain, ahead = (mk.generate(Network(), X, lookahead=k, **options) for k in (1, 4))
    torch.testing.assert_close(ahead[:3], plain[:3])
    assert plain.nfe == 8


@each_sampler
@pytest.mark.parametrize("network", [Network, WithHead])
def test_options_for_each_position_follow_their_sequence(name, network):
    """The short sequence comes first, so the others move up in the batch when it finishes."""
    x = torch.tensor([[0, MASK, 0, 0, 0, 0], [1, *[MASK] * 5], [MASK] * 6])
    allowed = torch.rand(3, 6, 7, generator=rng()) < 0.5
    allowed[..., 3] = True
    bias = torch.randn(3, 6, 7, generator=rng(1))
    own = {"top_k": [0, 2, 3], "top_p": torch.tensor([1, 0.9, 0.8]), "temperature": [[1.0] * 6, [0.5] * 6, [2.0] * 6]}
    seeds = torch.tensor([4, 5, 6])
    together = run(name, x, network=network(), allowed=allowed, bias=bias, seed=seeds, guidance=0.5, **own)
    for n in range(3):
        x0 = x[n : n + 1]

        def by_hand(x, t, n=n, x0=x0):
            cond = Network()(x, t).double()
            uncond = Network()(x.masked_fill(x0 != MASK, MASK), t).double()
            return (cond + 0.5 * (cond - uncond) + bias[n]).masked_fill(~allowed[n], -math.inf)

        numbers = {"top_k": own["top_k"][n], "top_p": own["top_p"][n].item(), "temperature": own["temperature"][n][0]}
        alone = run(name, x0, network=by_hand, seed=seeds[n : n + 1], **numbers)
        torch.testing.assert_close([part[n] for part in together[:3]], [part[0] for part in alone[:3]])


@each_sampler
def test_an_empty_allowed_set_names_its_sequence_and_position(name):
    allowed = torch.ones(3, 8, 7, dtype=torch.bool)
    allowed[0, 5] = False
    with pytest.raises(ValueError, match="position 5 of sequence 0 has nothing to draw: no token is allowed"):
        run(name, X, allowed=allowed)


@pytest.mark.parametrize("sampler", [mk.Confidence(3), mk.Confidence(threshold=0.3)], ids=str)
@pytest.mark.parametrize("temperature", [0, 1])
def test_confidence_reads_each_candidate_once(sampler, temperature, monkeypatch):
    """Catches a second draw of the revealed rows, for their tokens or their log-probabilities."""
    from mdm_kernels.backends._reference import draw

    read, whole = [], draw._draw_chunk
    monkeypatch.setattr(draw, "_draw_chunk", lambda x, *rest: read.append(len(x)) or whole(x, *rest))
    network = Network()
    mk.generate(network, X, mask_id=MASK, sampler=sampler, temperature=temperature, backend="reference")
    assert read == [int((x == MASK).sum()) for x, _ in network.calls]


@pytest.mark.parametrize("lookahead", [1, 3])
@pytest.mark.parametrize("x", [X[:1], X], ids=["alone", "in a batch"])
def test_a_sampler_may_change_what_it_is_given_in_place(x, lookahead):
    def query(state):
        positions = state.masks()
        state.window.fill_(-1)
        return Query(positions, state.carry)

    def update(state, logits):
        for given in (logits.positions, state.masks(), state.window, state.step):
            given.zero_()
        logits.reveal_best(1)
        state.masks_left.zero_()
        state.carry *= 0.5

    def careful(state, logits):
        logits.reveal_best(1)
        state.carry = state.carry * 0.5

    def init(state, blocks):
        return torch.ones(len(x))

    result = decoded(own(init=init, query=query, update=update), x=x, lookahead=lookahead)
    expected = decoded(own(init=init, query=lambda state: Query(state.masks(), state.carry), update=careful), x=x)
    torch.testing.assert_close(result[:3], expected[:3])
    torch.testing.assert_close(mk.replay(Network(), result, mask_id=MASK), result.logprobs, rtol=0, atol=1e-4)
