"""Bad input is refused with its cause, before native code can read through it."""

import math

import numpy as np
import pytest
import torch

import mdm_kernels as mk
from tests.rows import f64

LOGITS, X = torch.zeros(2, 3, 5), torch.full((2, 3), 4)


@pytest.mark.parametrize(
    ("logits", "error", "message"),
    [
        ([0.0, 1.0], TypeError, "logits must be a torch.Tensor, got list"),
        (torch.zeros(2, 3, dtype=torch.int64), TypeError, "logits must be float16.*got torch.int64"),
        (torch.zeros(2, 3, dtype=torch.complex64), TypeError, "logits must be float16"),
        (torch.zeros(()), ValueError, r"logits must be \[..., V\]"),
        (torch.zeros(2, 0), ValueError, "1 <= V"),
        (torch.zeros(1, 1).expand(1, 2**26 + 1), ValueError, "V <= 67,108,864"),
        (torch.zeros(1, 2).expand(2**31, 2), ValueError, "at most 2,147,483,647 rows"),
        (torch.eye(3).to_sparse(), TypeError, "dense"),
        (torch.zeros(2, 1, dtype=torch.complex64).conj().imag, ValueError, "lazily negated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_logits(logits, error, message):
    with pytest.raises(error, match=message):
        mk.sample(logits)


@pytest.mark.parametrize("keep_bytes", [0, 8])
@pytest.mark.parametrize("name", ["logits", "seed", "uniforms", "where", "temperature"])
def test_freed_storage_is_not_read(name, keep_bytes):
    """FSDP frees a tensor's storage and leaves its shape."""
    given = {"seed": torch.arange(64), "uniforms": f64(0.5).repeat(64), "where": torch.ones(64).bool()}
    given |= {"logits": torch.zeros(64, 8), "temperature": torch.ones(64)}
    given[name].untyped_storage().resize_(keep_bytes)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        mk.sample(**{"logits": given["logits"], name: given[name]})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temprature": 1}, TypeError, "unexpected keyword argument 'temprature'"),
        ({"temperature": -1}, ValueError, r"temperature must be in \[0, inf\)"),
        ({"temperature": math.nan}, ValueError, "temperature"),
        ({"temperature": math.inf}, ValueError, "temperature"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        (
            {"temperature": torch.ones(3)},
            ValueError,
            r"temperature must have the shape of the first dimensions of \[2, 3\]",
        ),
        ({"temperature": torch.tensor([1, -1.0]), "check": False}, ValueError, "temperature must be in"),
        ({"top_k": -1}, ValueError, "top_k must be at least 0"),
        ({"top_k": 2.0}, TypeError, "top_k.* must be an integer"),
        ({"top_p": 0}, ValueError, r"top_p must be in \(0, 1\]"),
        ({"min_p": 1.5}, ValueError, "min_p"),
        ({"filter_order": "p"}, ValueError, "filter_order must be 'top_k_first' or 'top_p_first'"),
        ({"exclude": [5]}, ValueError, "exclude holds id 5"),
        ({"exclude": [-1]}, ValueError, "exclude"),
        ({"exclude": "1"}, TypeError, "exclude"),
        ({"exclude": torch.ones(5).bool()}, TypeError, "exclude must hold integers"),
        ({"method": "alias"}, ValueError, "method must be"),
        ({"gumbel_cap": 16}, ValueError, "needs method='gumbel'"),
        ({"seed": 2**64}, ValueError, "seed must be at most"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": torch.zeros(2)}, TypeError, "seed must hold integers"),
        ({"seed": torch.arange(3)}, ValueError, "seed must have the shape"),
        ({"seed": torch.arange(2, device="meta")}, ValueError, "seed is on meta"),
        ({"seed": 1, "generator": torch.Generator()}, ValueError, "contradict"),
        ({"generator": 1}, TypeError, "generator must be a torch.Generator"),
        ({"offset": -1}, ValueError, "offset must be at least 0"),
        ({"offset": 2**56}, ValueError, "offset must be at most"),
        ({"check": 1}, TypeError, "check must be"),
        ({"backend": "tpu"}, ValueError, "backend must be 'auto' or one of"),
        ({"backend": "cuda"}, ValueError, "backend 'cuda' cannot run on cpu"),
        ({"where": torch.ones(2, 3)}, TypeError, "where must be a bool tensor"),
        ({"where": torch.ones(2).bool()}, ValueError, r"where must have shape \[2, 3\]"),
        ({"uniforms": torch.zeros(2, 3)}, TypeError, "uniforms must be float64"),
        ({"uniforms": torch.zeros(2).double()}, ValueError, "uniforms must have shape"),
        ({"uniforms": torch.ones(2, 3).double()}, ValueError, r"uniforms must be in \[0, 1\)"),
        ({"uniforms": torch.zeros(2, 3).double(), "method": "gumbel"}, ValueError, "contradicts"),
        ({"uniforms": torch.zeros(2, 3).double(), "seed": 0}, ValueError, "contradicts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        mk.sample(LOGITS, **options)


@pytest.mark.parametrize(
    ("function", "row", "options", "cause"),
    [
        (mk.sample, [0, math.nan], {}, "row 1 of the logits holds NaN at token 1"),
        (mk.sample, [math.inf, 0], {}, r"holds \+inf at token 0"),
        (mk.sample, [-math.inf, -math.inf], {}, "nothing left to draw: every token is -inf"),
        (mk.sample, [-math.inf, 0], {"exclude": [1]}, "nothing left to draw: every token is -inf or excluded"),
        (mk.sample_probs, [1, -1e-30], {}, "row 1 of the weights holds a negative weight at token 1"),
        (mk.sample_probs, [0, -0.0], {}, "nothing left to draw: every token is zero"),
    ],
)
def test_an_invalid_row_is_named_with_its_cause(function, row, options, cause):
    values = torch.tensor([[1.0, 1], row])
    with pytest.raises(ValueError, match=cause):
        function(values, **options)
    assert (function(values, check=False, **options) < 0).tolist() == [False, True]


def flat(x, t):
    return torch.zeros(*x.shape, 5)


def generate(denoiser=flat, x=X, **options):
    return mk.generate(denoiser, x, **{"mask_id": 4, **options})


BAD_CALLS = {
    "x must hold integers": lambda: mk.first_hitting_step(X.float(), LOGITS, mask_id=4),
    r"x must be \[B, L\]": lambda: mk.first_hitting_step(X[0], LOGITS, mask_id=4),
    r"logits must have shape \[2, 3, V\]": lambda: mk.first_hitting_step(X, LOGITS[:, :2], mask_id=4),
    "mask_id must be at most V = 5": lambda: mk.first_hitting_step(X, LOGITS, mask_id=6),
    "mask_id must be at least 0": lambda: mk.first_hit(X, 1.0, mask_id=-1),
    "count must be at least 0": lambda: mk.first_hitting_step(X, LOGITS, mask_id=4, count=torch.tensor([1, -1])),
    r"count must have shape \[2\]": lambda: mk.first_hitting_step(X, LOGITS, mask_id=4, count=[1]),
    "count must be at most": lambda: mk.first_hit(X, 1.0, mask_id=4, count=2**40),
    "one per sequence": lambda: mk.first_hitting_step(X, LOGITS, mask_id=4, seed=X),
    r"t must be in \[0, 1\]": lambda: mk.first_hit(X, torch.tensor([0.5, 2]), mask_id=4),
    "schedule must be a Schedule": lambda: mk.first_hit(X, 1.0, mask_id=4, schedule="cosine"),
    r"positions must be in \[0, L = 3\)": lambda: mk.unmask(X, torch.tensor([[0], [3]]), LOGITS[:, :1], mask_id=4),
    "names a position twice": lambda: mk.unmask(X, torch.tensor([[0, 0], [-1, -1]]), LOGITS[:, :2], mask_id=4),
    r"logits must have shape \[2, 1, V\]": lambda: mk.unmask(X, X[:, :1] * 0, LOGITS, mask_id=4),
    "s must be at most t": lambda: mk.ancestral_step(X, LOGITS, 0.2, 0.5, mask_id=4),
    "remask and eta go together": lambda: mk.ancestral_step(X, LOGITS, 1, 0, mask_id=4, eta=0.1),
    "threshold and factor contradict": lambda: mk.confidence_step(X, LOGITS, mask_id=4, threshold=0.9, factor=1),
    "contradicts rank='entropy'": lambda: mk.Confidence(threshold=0.9, rank="entropy"),
    "contradicts rank='random'": lambda: mk.Confidence(round_to=torch.bfloat16, rank="random"),
    "scores must be 'processed' or 'raw'": lambda: mk.sample_scored(LOGITS, scores="tempered"),
    "steps must be at least 1": lambda: mk.FirstHitting(0),
    "needs steps": lambda: mk.FirstHitting(solver="extrapolation"),
    "either steps or times": lambda: mk.Ancestral(4, times=(1, 0)),
    "strictly falling": lambda: mk.Ancestral(times=(0, 1)),
    "eps must be in": lambda: mk.schedules.Linear(1),
    "contradicts remask": lambda: generate(
        sampler=mk.Ancestral(4, remask="cap", eta=0.1), method="gumbel", gumbel_cap=9
    ),
    "sampler must be a Sampler": lambda: generate(sampler=mk.FirstHitting),
    "denoiser must be callable": lambda: generate(LOGITS),
    r"output must have shape \[2, 3, V\]": lambda: generate(lambda x, t: LOGITS[:1]),
    "return its .logits": lambda: generate(lambda x, t: type("Output", (), {"logits": LOGITS})()),
    "block_length must be at least 1": lambda: generate(block_length=0),
    "padding would be filled in": lambda: generate(pad_id=4),
    r"x\[1\] must be one sequence": lambda: generate(x=[X[0], X]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_steps_and_samplers(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message]()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"seed": 1}], ids=str)
def test_jit_trace_is_refused(options):
    """It would record the allocation of the tokens, and not the kernel that fills them."""
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda logits: mk.sample(logits, **options), LOGITS[0], check_trace=False)


def test_natural_spellings_are_not_bad_input():
    expected = mk.first_hitting_step(X, LOGITS, mask_id=4, count=[1, 2], seed=3)
    spelled = {"mask_id": torch.tensor(4), "count": np.array([1, 2]), "seed": np.int32(3), "exclude": None}
    assert torch.equal(mk.first_hitting_step(X.to(torch.uint16), LOGITS, **spelled), expected)
    assert mk.sample(torch.tensor([0.0, 1]), temperature=torch.tensor(0.0)) == 1
    t = 1 - 9 / 10
    for s in (t - 1 / 10, f64(t - 1 / 10)):  # A hair below 0.
        assert (mk.ancestral_step(X, LOGITS, t, s, mask_id=4) != 4).all()
