"""A sampler of one's own that reads and rewrites generated tokens."""

import math

import pytest
import torch

from mdm_kernels.samplers import Query
from tests.samplers.test_generate import MASK, Network, WithHead, X
from tests.samplers.test_interface import COLUMNS, decoded, own, reveal_all


def fill_with_columns(state, blocks):
    state.write(blocks.positions, COLUMNS[: len(blocks.positions)])


def rewriter(update, **members):
    """It starts from FILLED, and asks for its whole block."""
    usual = {"remasks": True, "init": fill_with_columns, "query": lambda state: Query(state.window, 0.0)}
    return own(update=update, **usual | members)


FILLED = torch.tensor([[1, 2, *range(6)], [0] * 8, [3] * 8])
LOGITS = Network()(FILLED, torch.zeros(3))[..., :MASK].double()


@pytest.mark.parametrize("network", [Network, WithHead])
@pytest.mark.parametrize(
    ("scores", "temperature", "scale"), [("processed", 0.5, 2), ("raw", 0.5, 1), ("filtered", 0, 1)]
)
def test_stats_describe_the_rows_of_known_positions(network, scores, temperature, scale):
    def look(state, logits):
        assert state.tokens_at(state.window).tolist() == [[*range(6)], [0, *[-1] * 5], [-1] * 6]
        stats = logits.stats(COLUMNS > 0, scores=scores)
        assert logits.vocabulary == 7
        logits.reveal()
        rows = LOGITS[0, 3:] * scale
        logprobs = rows.log_softmax(1)
        expected = {
            "tokens": state.tokens[0, 3:],
            "logprob": logprobs[range(5), state.tokens[0, 3:]],
            "entropy": -(logprobs * logprobs.exp()).sum(1),
            "margin": -logprobs.exp().topk(2).values.diff()[:, 0],
            "log_normaliser": rows.logsumexp(1),
            "argmax": rows.argmax(1),
            "present_logprob": logprobs[range(5), range(1, 6)],
        }
        for name, values in expected.items():
            torch.testing.assert_close(getattr(stats, name)[0, 1:], values, rtol=0, atol=1e-12)
            assert (getattr(stats, name)[:, 0].nan_to_num(-1) == -1).all()

    assert not torch.equal(decoded(rewriter(look), network(), temperature=temperature).tokens, FILLED)


def test_a_mask_has_no_present_log_probability():
    def look(state, logits):
        assert logits.stats().present_logprob.isnan().all()
        logits.reveal()

    decoded(own(update=look))


def test_the_record_is_that_of_the_last_write():
    def rewrite(state, logits):
        is_second = state.block_step == 1
        logits.write((COLUMNS >= 4) & is_second[:, None], torch.ones_like(COLUMNS))
        return is_second

    result = decoded(rewriter(rewrite))
    assert result.tokens[0].tolist() == [1, 2, 0, 1, 2, 3, 1, 1]
    assert result.order[0].tolist() == [-1, -1, 0, 0, 0, 0, 1, 1]
    assert result.logprobs[0].tolist() == pytest.approx([0] * 6 + LOGITS[0, 6:].log_softmax(1)[:, 1].tolist())


@pytest.mark.parametrize(
    ("earlier", "spans"), [(-1, [(2, 4), (4, 6), (6, 8)]), (3, [(2, 4), (4, 6), (3, 8)])], ids=["final", "rewritten"]
)
def test_a_cache_is_told_of_the_block_and_of_an_earlier_token_that_changed(earlier, spans):
    """Also in a step that asks for no row."""
    seen = []

    class Cached(WithHead):
        def new_cache(self, kind, rows, length):
            return lambda x, t, positions, span: seen.append(span) or self.logits_at(x, t, positions)

    def update(state, logits):
        state.write(torch.tensor([[earlier if state.step == 1 else -1]]), torch.tensor([[5]]))

    decoded(rewriter(update, query=lambda state: Query(torch.tensor([[-1]]), 0.0)), Cached(), X[:1], block_length=2)
    assert [(int(span.start), int(span.end)) for span in seen] == spans


def test_a_sampler_can_say_how_far_it_has_come():
    halfway = own(query=lambda state: Query(state.masks(), 0.0, torch.tensor([0.5, 0.25, 0.0])), update=reveal_all)
    shares = []
    decoded(halfway, temperature=lambda share: shares.append(share) or 1.0)
    assert sorted(shares) == [0.25, 0.5]


def writes(token):
    return own(update=lambda state, logits: logits.write(COLUMNS >= 0, torch.full((3, 6), token)))


MISUSES = {
    "other than the mask, got 6": writes(MASK),
    "below V = 7, got 7": writes(7),
    "other than the mask, got -1": rewriter(lambda state, logits: state.write(state.window, COLUMNS - 1)),
    r"tokens must have shape \[3, 6\]": rewriter(lambda state, logits: state.write(state.window, torch.tensor([1]))),
    "not a mask of the current block": rewriter(reveal_all, query=lambda state: Query(COLUMNS, 0.0)),
    "With remasks = True": own(
        query=lambda state: Query(state.window, 0.0), update=lambda state, logits: logits.reveal(COLUMNS == 0)
    ),
    "writes tokens in init, so it must set remasks = True": rewriter(reveal_all, remasks=False),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(message):
    with pytest.raises(ValueError, match=message):
        decoded(MISUSES[message])


def test_a_rewrite_cannot_hide_an_invalid_row():
    def twice(state, logits):
        logits.reveal()
        state.write(state.window, COLUMNS)

    with pytest.raises(ValueError, match=r"h(olds|eld) NaN"):
        decoded(rewriter(twice), lambda x, t: Network()(x, t) * math.nan, check=False)
