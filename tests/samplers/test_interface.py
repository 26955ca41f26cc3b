"""What a user's own sampler can do with `Run` and `Prediction`, and the options that follow a sequence."""

import math

import pytest
import torch

import mdm_kernels as mk
from tests.rows import rng
from tests.samplers.test_generate import MASK, Network, WithHead, X, each_sampler, run


class Policy(mk.samplers.Sampler):
    def __init__(self, decode):
        self.decode = decode

    def decode(self, run):
        raise NotImplementedError


def decoded(policy, network=None, **options):
    return mk.generate(network or Network(), X, mask_id=MASK, sampler=Policy(policy), seed=0, **options)


def slot_numbers(run):
    return torch.arange(run.masked.shape[1]).expand_as(run.masked)


def test_a_plan_gives_what_its_calls_do_one_by_one():
    """Call numbers need not be dense, and a plan may leave slots for later."""

    def one_by_one(run):
        for group in (1, 0, 2):
            wanted = run.masked & (slot_numbers(run) % 3 == group)
            with run.predict(wanted, (wanted * slot_numbers(run) / 8).amax(1)) as prediction:
                prediction.reveal()

    def planned(run):
        calls = torch.tensor([70, 5, -1])[slot_numbers(run) % 3]
        run.follow(calls.masked_fill(~run.masked, -1), slot_numbers(run) / 8)
        assert torch.equal(run.masked, run.blocks.exists & (calls < 0))
        run.follow(run.masked.long() - 1, slot_numbers(run) / 8)

    torch.testing.assert_close(decoded(planned, WithHead()), decoded(one_by_one))


def test_blocks_describe_the_slots():
    def look(run):
        blocks = run.blocks
        assert (blocks.length, blocks.exists.sum(1).tolist()) == (4, [6, 1, 0])
        assert (blocks.index[0].tolist(), blocks.sizes[0].tolist()) == ([0, 0, 0, 0, 1, 1], [4, 4, 4, 4, 2, 2])
        assert blocks.share(7)[0].tolist() == [4, 4, 4, 4, 3, 3]
        assert blocks.share(7, one_token_or_more=True)[0].tolist() == [4, 4, 4, 4, 2, 2]
        calls = blocks.calls(blocks.spread(blocks.share(3)))
        assert calls[:2].tolist() == [[0, 0, 1, 1, 2, 2], [0, -1, -1, -1, -1, -1]]
        run.follow(calls, torch.ones_like(calls))

    assert decoded(look, block_length=4).nfe == 3


def test_uniforms_can_be_had_entry_by_entry():
    def look(run):
        some = run.uniforms_at(torch.tensor([[1], [0]]), torch.tensor([0, 5]), torch.tensor(9))
        assert torch.equal(some, run.uniforms(9)[[1, 0]][:, [0, 5]])
        mk.FirstHitting().decode(run)

    decoded(look)


def test_a_sampler_can_read_and_change_the_rows():
    allowed, bias = torch.arange(7) != 2, torch.arange(7.0)

    def reverse(run):
        with run.predict(run.masked.clone(), 0.0) as prediction:
            expected = (Network()(X, torch.zeros(3))[X == MASK].double() + bias).index_fill(1, banned, -math.inf)
            assert torch.equal(prediction.logits(run.masked), expected)
            prediction.transform(lambda rows, slots: rows + 99 * (torch.arange(7) == slots[:, None] % 2))
            prediction.reveal()

    banned = torch.tensor([2, MASK])
    result = decoded(reverse, allowed=allowed, bias=bias)
    assert result.tokens[X == MASK].tolist() == [0, 1, 0, 1, 0, 1, 0]


def keeps_a_prediction(run):
    with run.predict(run.window(), 1.0) as prediction:
        pass
    prediction.reveal()


def inside(method):
    def policy(run):
        with run.predict(run.window(), 1.0) as prediction:
            method(prediction, run)
            prediction.reveal()

    return policy


def calls_first(run):
    inside(lambda *_: None)(run)
    mk.Confidence().decode(run)


def freed(rows, _):
    copy = rows.clone()
    copy.untyped_storage().resize_(0)
    return copy


def lazily_negated(rows, _):
    return torch.complex(rows, rows).conj().imag


MISUSES = {
    "a transform does not hold its data": inside(lambda prediction, run: prediction.transform(freed)),
    "-1 at each slot that is not masked": lambda run: run.follow(slot_numbers(run), slot_numbers(run)),
    r"times must have shape \[3, 6\]": lambda run: run.follow(run.masked.long() - 1, torch.ones(3)),
    r"slots must be in \[0, 6\), got 6": lambda run: run.uniforms_at(*torch.tensor([0, 6, 0])),
    "steps must be at least 1": lambda run: run.reveal_best(slot_numbers(run), slot_numbers(run)),
    "no model call may come before it": calls_first,
    "this prediction is closed": keeps_a_prediction,
    "needs gumbel_cap": inside(lambda prediction, run: prediction.race(run.masked, torch.ones(3))),
    "a transform must have shape": inside(lambda prediction, run: prediction.transform(lambda rows, _: rows[:, 1:])),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(message):
    with pytest.raises(ValueError, match=message):
        decoded(MISUSES[message])


@pytest.mark.parametrize(("process", "message"), [(freed, "does not hold its data"), (lazily_negated, "negated view")])
def test_rows_that_a_kernel_cannot_read_are_refused(process, message):
    with pytest.raises(ValueError, match=f"the result of process .*{message}"):
        decoded(mk.FirstHitting().decode, process=process)


def test_a_prediction_is_not_drawn_with_the_options_of_a_narrower_one():
    widths = iter([70_000, 7])

    def nested(prediction, run):
        with run.predict(run.window(), 1.0):
            pass

    with pytest.raises(ValueError, match="has changed V"):
        decoded(inside(nested), lambda x, t: torch.zeros(*x.shape, next(widths)), allowed=torch.tensor([True]))


def test_a_sampler_that_overwrites_masked_cannot_hide_masks():
    def forgets(run):
        run.masked &= slot_numbers(run) < 3
        inside(lambda *_: None)(run)

    with pytest.raises(RuntimeError, match="3 masks left"):
        decoded(forgets)


@pytest.mark.parametrize("seed", range(6))
def test_lookahead_leaves_stop_to_the_end_for_a_sampler_that_remasks(seed):
    class Twice(mk.samplers.Sampler):
        remasks = True

        def decode(self, run):
            slots = slot_numbers(run)
            run.follow(slots.masked_fill(~run.masked, -1), slots / 8)
            run.remask(slots < 2)
            run.follow(slots.masked_fill(~run.masked, -1), slots / 8)

    plain, ahead = (
        mk.generate(Network(), X, mask_id=MASK, sampler=Twice(), stop=[2], seed=seed, lookahead=k) for k in (1, 4)
    )
    torch.testing.assert_close(ahead[:3], plain[:3])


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
