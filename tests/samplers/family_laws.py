"""The laws of the other families' samplers, enumerated from each one's own definition, for small tables of logits."""

import itertools
import math
from collections import defaultdict

import torch

LENGTH, TOKENS = 3, 2
MASK = TOKENS
_TABLE = 1.5 * torch.randn(*[TOKENS + 1] * LENGTH, LENGTH, TOKENS, generator=torch.Generator().manual_seed(5)).double()


def denoiser(x, t):
    """An unrelated row for every state and position, known or not. It also depends on the time."""
    return _TABLE[x.unbind(1)] + t.double()[:, None, None] * torch.tensor([0.0, 1.0])


def scores(state, t):
    return denoiser(torch.tensor([state]), torch.tensor([t]))[0].exp()


def probabilities(state, t):
    weights = scores(state, t)
    return (weights / weights.sum(1, keepdim=True)).tolist()


def independent(laws):
    """Each outcome, with its chance, of one law for each position."""
    for outcome in itertools.product(*(law.items() for law in laws)):
        if chance := math.prod(one for _, one in outcome):
            yield tuple(value for value, _ in outcome), chance


def draws(p):
    return independent([dict(enumerate(row)) for row in p])


def run_chain(start, steps, move, tokens=lambda state: state):
    """`move(state, step)` yields each next state with its chance."""
    states = start if isinstance(start, dict) else {start: 1.0}
    for step in range(steps):
        following = defaultdict(float)
        for state, chance in states.items():
            for after, one in move(state, step):
                following[after] += chance * one
        states = following
    law = torch.zeros((TOKENS,) * LENGTH, dtype=torch.float64)
    for state, chance in states.items():
        law[tokens(state)] += chance
    return law


def best(keys, count, noise):
    """Each set of the `count` highest of keys {position: number} plus Gumbel noise: a draw without replacement."""
    if not noise:
        yield sorted(keys, key=lambda position: -keys[position])[:count], 1.0
        return
    for order in itertools.permutations(keys, count):
        weights = {position: math.exp(key / noise) for position, key in keys.items()}
        chance = 1.0
        for position in order:
            chance *= weights[position] / sum(weights.values())
            del weights[position]
        yield order, chance


ALL_MASKS = (MASK,) * LENGTH
ALL_NOISE = dict.fromkeys(itertools.product(range(TOKENS), repeat=LENGTH), TOKENS**-LENGTH)


def noisy_confidence(counts, noises, confidence):
    """`confidence(row, token)`."""

    def move(state, step):
        p = probabilities(state, state.count(MASK) / LENGTH)
        for drawn, chance in draws(p):
            keys = {n: confidence(p[n], drawn[n]) for n in range(LENGTH) if state[n] == MASK}
            for chosen, one in best(keys, counts[step], noises[step]):
                yield tuple(drawn[n] if n in chosen else state[n] for n in range(LENGTH)), chance * one

    return run_chain(ALL_MASKS, len(counts), move)


def rescoring(masks, fresh, eta=1.0, noise=0.0):
    """A state also has the score that each token was drawn with. `masks` are those left after each step."""

    def move(both, step):
        state, old = both
        p = probabilities(state, state.count(MASK) / LENGTH)
        for drawn, chance in draws(p):
            own = [math.log(p[n][drawn[n]]) if fresh or state[n] == MASK else old[n] for n in range(LENGTH)]
            keys = {n: own[n] * (1 if state[n] == MASK else eta) for n in range(LENGTH)}
            for kept, one in best(keys, LENGTH - masks[step], noise):
                after = [MASK if n not in kept else drawn[n] if state[n] == MASK else state[n] for n in range(LENGTH)]
                yield (
                    (tuple(after), tuple(0 if fresh or n not in kept else own[n] for n in range(LENGTH))),
                    chance * one,
                )

    return run_chain((ALL_MASKS, (0,) * LENGTH), len(masks), move, lambda both: both[0])


def editing(threshold, extra_steps):
    """One reveal for each call. A state also says whether it is final."""

    def move(both, step):
        state, is_final = both
        if is_final:
            yield both, 1.0
            return
        p = probabilities(state, state.count(MASK) / LENGTH)
        for drawn, chance in draws(p):
            first = max((n for n in range(LENGTH) if state[n] == MASK), key=lambda n: p[n][drawn[n]], default=None)
            changes = [n == first or (state[n] != MASK and p[n][drawn[n]] >= threshold) for n in range(LENGTH)]
            after = tuple(drawn[n] if changes[n] else state[n] for n in range(LENGTH))
            yield (after, after == state), chance

    return run_chain((ALL_MASKS, False), LENGTH + extra_steps, move, lambda both: both[0])


def remdm(rates, again, by_confidence=None):
    """`again[step]` is the chance of remasking. With `by_confidence(p)`, known tokens share it by that weight."""

    def move(state, step):
        rate, following = rates[step : step + 2]
        p = probabilities(tuple(token for token, _ in state), rate)
        reveal = (rate - following + (0 if by_confidence else again[step] * (1 - rate))) / rate
        total = sum(weight for _, weight in state)

        def law(n):
            if state[n][0] != MASK:
                lost = again[step] * (state[n][1] / total if by_confidence else 1)
                return {state[n]: 1 - lost, (MASK, 0): lost}
            shown = {
                (token, by_confidence(one) if by_confidence else 0): reveal * one for token, one in enumerate(p[n])
            }
            return {(MASK, 0): 1 - reveal, **shown}

        return independent([law(n) for n in range(LENGTH)])

    return run_chain(((MASK, 0),) * LENGTH, len(again), move, lambda state: tuple(token for token, _ in state))


def sedd(times, factors, shift):
    """A mask becomes z with weight c s(z), and stays with what is left of 1, if anything."""

    def move(state, step):
        weights = scores(state, times[step]) * math.exp(shift)

        def law(n):
            if state[n] != MASK:
                return {state[n]: 1.0}
            moves = weights[n] * (factors[step] if step < len(factors) else 1e30)
            row = torch.cat([moves, (1 - moves.sum(0, keepdim=True)).clamp(min=0)])
            return dict(enumerate((row / row.sum()).tolist()))

        return independent([law(n) for n in range(LENGTH)])

    return run_chain(ALL_MASKS, len(factors) + 1, move)


def uniform(times, clean_first):
    """With alpha = 1 - t. With `clean_first`, the posterior is that of one drawn clean token."""

    def posterior(own, p, alpha_t, alpha_s):
        ratio = alpha_t / alpha_s
        row = [
            (ratio * (z == own) + (1 - ratio) / TOKENS) * (alpha_s * p[z] + (1 - alpha_s) / TOKENS) for z in range(2)
        ]
        return torch.tensor(row, dtype=torch.float64) / sum(row)

    def move(state, step):
        alphas = (1 - times[step], 1 - times[step + 1])
        laws = []
        for own, p in zip(state, probabilities(state, times[step]), strict=True):
            mixed = sum(p[clean] * posterior(own, [clean == 0, clean == 1], *alphas) for clean in range(TOKENS))
            laws.append(dict(enumerate((mixed if clean_first else posterior(own, p, *alphas)).tolist())))
        return independent(laws)

    return run_chain(ALL_NOISE, len(times) - 1, move)


def entropy(row):
    return -sum(one * math.log(one) for one in row)


def entropy_bound(steps, bound, stop_entropy):
    """A state also has the argmax of the call before, and whether it is final."""

    def move(whole, step):
        state, before, is_final = whole
        p = probabilities(state, 1 - step / steps)
        argmax = tuple(row.index(max(row)) for row in p)
        entropies = [entropy(row) for row in p]
        if is_final or step == steps - 1 or (argmax == before and sum(entropies) / LENGTH < stop_entropy):
            yield (state if is_final else argmax, None, True), 1.0
            return
        is_kept = [sum(other for other in entropies if other < own) <= bound for own in entropies]
        for after, chance in draws(
            [row if kept else [1 / TOKENS] * TOKENS for row, kept in zip(p, is_kept, strict=True)]
        ):
            yield (after, argmax, False), chance

    start = {(state, None, False): chance for state, chance in ALL_NOISE.items()}
    return run_chain(start, steps, move, lambda whole: whole[0])
