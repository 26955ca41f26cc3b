"""Calls that between them start every kernel. They share one format and length, since Triton compiles for each."""

import torch
from torch.utils._pytree import tree_map

import mdm_kernels as mk
from tests.rows import mixed_logits, rng

VOCABULARY = 50258
MASK = VOCABULARY - 1

CALLS = {
    "inverse_cdf": lambda x, logits, **draw: mk.sample(logits, exclude=[3, MASK], **draw),
    "gumbel": lambda x, logits, **draw: mk.sample(logits, method="gumbel", **draw),
    "top_p": lambda x, logits, **draw: mk.sample(logits, top_k=5000, top_p=0.9, **draw),
    "scored": lambda x, logits, **draw: mk.sample_scored(logits, **draw).token,
    "short": lambda x, logits, **draw: mk.sample(logits[..., -33:].clamp(min=-1000), **draw),
    "first_hitting": lambda x, logits, **draw: mk.first_hitting_step(x, logits, mask_id=MASK, count=3, **draw),
    "ancestral": lambda x, logits, **draw: mk.ancestral_step(x, logits, 1.0, 0.4, mask_id=MASK, **draw),
    "confidence": lambda x, logits, **draw: mk.confidence_step(x, logits, mask_id=MASK, count=3, **draw),
}


def inputs(batch=4, length=8, seed=0):
    """x [B, L], mostly masks, and bf16 logits for it, on the CPU."""
    x = torch.where(torch.rand(batch, length, generator=rng(seed)) < 0.8, MASK, 7)
    return x, mixed_logits(batch * length, VOCABULARY, torch.bfloat16, seed).view(batch, length, VOCABULARY)


def expected(name, x, logits, seed):
    return CALLS[name](x, logits, seed=seed, backend="reference")


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay():
        graph.replay()
        return tree_map(torch.Tensor.cpu, result)

    return replay
