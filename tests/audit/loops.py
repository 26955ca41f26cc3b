"""Decoding loops as papers write them, in plain PyTorch, each with switches that plant a fault."""

import torch


def gumbel(*shape, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype).log_().neg_().log_().neg_()


def fresh(logits, step):
    return gumbel(*logits.shape)


def at_random(logits, drawn):
    return torch.rand(drawn.shape)


def by_entropy(logits, drawn):
    return (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def by_confidence(logits, drawn):
    return logits.softmax(-1).gather(2, drawn[..., None])[..., 0]


def from_the_left(logits, drawn):
    return -torch.arange(drawn.shape[1]).float().expand(drawn.shape)


def top_few(denoiser, x, mask_id, *, steps=4, rank=at_random, edit=None, noise=fresh, stop_after=None):
    """Each step draws every position, and keeps an equal share of the masks."""
    count = -(-int((x[0] == mask_id).sum()) // steps)
    for step in range(stop_after or steps):
        logits = denoiser(x, torch.ones(len(x)))
        logits = edit(logits) if edit else logits
        drawn = (logits + noise(logits, step)).argmax(-1)
        best = rank(logits, drawn).masked_fill(x != mask_id, -torch.inf).topk(count).indices
        x = torch.where(x == mask_id, x.scatter(1, best, drawn.gather(1, best)), x)
    return x


def ancestral(denoiser, x, mask_id, *, steps=8, dtype=torch.float64, reuse=False):
    """The mask's column stands for staying masked. Only masked rows are read."""
    kept = torch.rand(*x.shape, mask_id + 1, dtype=dtype) if reuse else None
    for left in range(steps, 0, -1):
        is_mask = x == mask_id
        weights = denoiser(x)[is_mask].softmax(-1).to(dtype)
        weights[:, mask_id] = left - 1
        uniform = kept[is_mask] if reuse else torch.rand_like(weights)
        x[is_mask] = weights.div_(uniform.log_().neg_()).argmax(-1)
    return x


def one_by_one(denoiser, x, mask_id, *, reuse=False):
    """A position a call, from the left, with one uniform number for each draw."""
    uniform = torch.rand(len(x), 1, dtype=torch.float64)
    for position in (x[0] == mask_id).nonzero()[:, 0]:
        uniform = uniform if reuse else torch.rand_like(uniform)
        totals = denoiser(x).logits[:, position].double().softmax(-1).cumsum(-1)
        x[:, position] = (totals < uniform * totals[:, -1:]).sum(-1)
    return x


def shuffling(denoiser, x, mask_id):
    """Each call has a random half of the unfinished sequences, in a random order."""
    while len(unfinished := (x == mask_id).any(1).nonzero()[:, 0]):
        some = unfinished[torch.randperm(len(unfinished))[: len(unfinished) // 2 + 1]]
        logits = denoiser(x[some])
        is_due = (x[some] == mask_id) & (torch.rand(x[some].shape) < 0.6)
        x[some] = torch.where(is_due, (logits + fresh(logits, 0)).argmax(-1), x[some])
    return x


def best_of_the_batch(denoiser, x, mask_id, *, steps=4):
    """It ranks the masks of the whole batch together, so a sequence's pace depends on the others."""
    count = int((x == mask_id).sum()) // steps
    for _ in range(steps):
        logits = denoiser(x)
        drawn = (logits + fresh(logits, 0)).argmax(-1)
        best = by_entropy(logits, drawn).masked_fill(x != mask_id, -torch.inf).flatten().topk(count).indices
        x.view(-1)[best] = drawn.view(-1)[best]
    return x


def top_k(k):
    return lambda logits: torch.full_like(logits, -torch.inf).scatter(2, *reversed(logits.topk(k)))


def top_p(p):
    def edit(logits):
        ranked, ids = logits.softmax(-1).sort(descending=True)
        is_cut = ranked.cumsum(-1) - ranked > p
        return logits.masked_fill(is_cut.scatter(2, ids, is_cut), -torch.inf)

    return edit


def enumerated_kl(oracle, steps):
    """Of the sampler that reveals position i in step `steps[i]`, summed over every sequence."""
    sequences = torch.cartesian_prod(*[torch.arange(oracle.mask_id)] * len(steps))
    steps = torch.tensor(steps)
    logs = 0
    for step in steps.unique():
        rows = oracle(sequences.masked_fill(steps >= step, oracle.mask_id))
        logs = logs + rows.gather(2, sequences[..., None])[:, steps == step].sum((1, 2))
    return float((logs.exp() * (logs - oracle.log_prob(sequences))).sum())
