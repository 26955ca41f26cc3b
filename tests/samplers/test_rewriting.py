"""A sampler of one's own that reads and rewrites generated tokens."""

import math

import pytest
import torch

import mdm_kernels as mk
from tests.samplers.test_generate import MASK, Network, WithHead, X
from tests.samplers.test_interface import Policy, slot_numbers


class Rewriter(Policy):
    remasks = True


def rewritten(policy, network=None, x=X, **options):
    return mk.generate(network or Network(), x, mask_id=MASK, sampler=Rewriter(policy), seed=0, **options)


def fill_with_slot_numbers(run):
    run.fill(run.masked, slot_numbers(run))


FILLED = torch.tensor([[1, 2, *range(6)], [0] * 8, [3] * 8])
LOGITS = Network()(FILLED, torch.zeros(3))[..., :MASK].double()


@pytest.mark.parametrize("network", [Network, WithHead])
@pytest.mark.parametrize(
    ("scores", "temperature", "scale"), [("processed", 0.5, 2), ("raw", 0.5, 1), ("filtered", 0, 1)]
)
def test_stats_describe_the_rows_of_known_slots(network, scores, temperature, scale):
    def look(run):
        fill_with_slot_numbers(run)
        assert run.tokens().tolist() == [[*range(6)], [0, *[-1] * 5], [-1] * 6]
        with run.predict(run.blocks.exists, 0.0) as prediction:
            stats = prediction.stats(slot_numbers(run) > 0, scores=scores)
            assert prediction.vocabulary == 7
            prediction.reveal()
        logits = LOGITS[0, 3:] * scale
        logprobs = logits.log_softmax(1)
        expected = {
            "tokens": run.tokens()[0, 1:],
            "logprob": logprobs[range(5), run.tokens()[0, 1:]],
            "entropy": -(logprobs * logprobs.exp()).sum(1),
            "margin": -logprobs.exp().topk(2).values.diff()[:, 0],
            "log_normaliser": logits.logsumexp(1),
            "argmax": logits.argmax(1),
            "present_logprob": logprobs[range(5), range(1, 6)],
        }
        for name, values in expected.items():
            torch.testing.assert_close(getattr(stats, name)[0, 1:], values, rtol=0, atol=1e-12)
            assert (getattr(stats, name)[:, 0].nan_to_num(-1) == -1).all()

    assert not torch.equal(rewritten(look, network(), temperature=temperature).tokens, FILLED)


def test_a_mask_has_no_present_log_probability():
    def look(run):
        with run.predict(run.window(), 0.0) as prediction:
            assert prediction.stats().present_logprob.isnan().all()
            prediction.reveal()

    rewritten(look)


def test_the_record_is_that_of_the_last_write():
    def rewrite(run):
        fill_with_slot_numbers(run)
        with run.predict(run.blocks.exists, 0.0):
            pass
        with run.predict(run.blocks.exists, 0.0) as prediction:
            prediction.write(slot_numbers(run) >= 4, torch.ones_like(slot_numbers(run)))

    result = rewritten(rewrite)
    assert result.tokens[0].tolist() == [1, 2, 0, 1, 2, 3, 1, 1]
    assert result.order[0].tolist() == [-1, -1, 0, 0, 0, 0, 1, 1]
    assert result.logprobs[0].tolist() == pytest.approx([0] * 6 + LOGITS[0, 6:].log_softmax(1)[:, 1].tolist())


def test_a_cache_is_told_when_an_earlier_block_is_opened_again():
    spans = []

    class Cached(WithHead):
        def new_cache(self, kind, rows, length):
            return lambda x, t, positions, span: spans.append(span) or self.logits_at(x, t, positions)

    def go_back(run):
        fill_with_slot_numbers(run)
        for block in (2, 0, 1):
            with run.predict(run.blocks.index == block, 0.0) as prediction:
                prediction.reveal()

    rewritten(go_back, Cached(), X[:1], block_length=2)
    assert [(int(span.start), int(span.end)) for span in spans] == [(6, 8), (2, 4), (4, 6)]


def test_a_sampler_can_say_how_far_it_has_come():
    def halfway(run):
        with run.predict(run.window(), 0.0, progress=torch.tensor([0.5, 0.25, 0.0])) as prediction:
            prediction.reveal()

    shares = []
    rewritten(halfway, temperature=lambda share: shares.append(share) or 1.0)
    assert shares == [0.25, 0.5]


def writes(token):
    def policy(run):
        with run.predict(run.window(), 0.0) as prediction:
            prediction.write(run.masked, torch.full(run.masked.shape, token))

    return policy


def asks_for_everything(run):
    with run.predict(torch.ones_like(run.masked), 0.0):
        pass


MISUSES = {
    "other than the mask, got 6": writes(MASK),
    "other than the mask, got -1": lambda run: run.fill(run.masked, slot_numbers(run) - 1),
    "below V = 7, got 7": writes(7),
    r"tokens must have shape \[3, 6\]": lambda run: run.fill(run.masked, torch.tensor([1])),
    "for any that exist": asks_for_everything,
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(message):
    with pytest.raises(ValueError, match=message):
        rewritten(MISUSES[message])


def test_known_slots_need_remasks():
    def undeclared(run):
        fill_with_slot_numbers(run)
        with run.predict(run.blocks.exists, 0.0):
            pass

    with pytest.raises(ValueError, match="with remasks = True"):
        mk.generate(Network(), X, mask_id=MASK, sampler=Policy(undeclared))


def test_a_rewrite_cannot_hide_an_invalid_row():
    def broken_at_first(x, t):
        return Network()(x, t) * torch.where(t > 0, math.nan, 1)[:, None, None]

    def twice(run):
        with run.predict(run.blocks.exists, 1.0) as prediction:
            prediction.reveal()
        with run.predict(run.blocks.exists, 0.0) as prediction:
            prediction.write(run.blocks.exists, slot_numbers(run))

    with pytest.raises(ValueError, match="held NaN"):
        rewritten(twice, broken_at_first, check=False)
