"""A denoiser whose output depends on its whole sequence and the time, and the program that torchrun starts."""

import sys

import torch
import torch.distributed as dist

import mdm_kernels as mk

MASK = 11
_TABLE = torch.randn(97, MASK + 1, generator=torch.Generator().manual_seed(0))


def denoiser(x, t):
    context = (x.clamp(min=0) * torch.arange(1, x.shape[1] + 1)).sum(1, keepdim=True)
    return _TABLE[(context + torch.arange(x.shape[1])) % len(_TABLE)] * (2 - t[:, None, None])


def by_sequence(rows, at):
    """A `process` that shows a wrong sequence number, or another sequence's tokens."""
    own = (at.tokens * at.generated)[at.sequence].clamp(min=0).sum(1)
    return rows + _TABLE[(own + 7 * at.sequence + at.position + at.call) % len(_TABLE)]


def cooling(share):
    return 2 - 2 * share


class Cached:
    """Block-causal, in blocks of 2. It runs only through its cache, which goes by the tokens that it has stored."""

    def __call__(self, x, t):
        raise AssertionError("the cache was not used")

    def new_cache(self, kind, rows, length):
        kept = torch.zeros(rows, length, dtype=torch.int64)
        held = torch.zeros(rows, dtype=torch.int64)
        columns = torch.arange(length)

        def cache(x, t, positions, span):
            assert ((positions >= span.start[:, None]) & (positions < span.end[:, None])).all()
            seen = torch.where(columns < held[span.row].minimum(span.start)[:, None], kept[span.row], x)
            kept[span.row] = seen
            held[span.row] = span.start
            context = (seen.clamp(min=0) * (columns + 1)).cumsum(1).gather(1, (positions | 1).clamp(max=length - 1))
            return _TABLE[positions] + _TABLE[context % len(_TABLE)] / 2

        return cache


def prompts(count):
    """Sequences of several lengths. The fourth has no mask."""
    return [[number % MASK] * (1 + number % 3) + [MASK] * ((number * 5 + 6) % 7) for number in range(count)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    result = mk.distributed.generate(denoiser, prompts(5), mask_id=MASK, seed=8)
    torch.save(result.tokens, f"{sys.argv[1]}/{dist.get_rank()}.pt")
    dist.destroy_process_group()
