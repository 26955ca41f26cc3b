"""The short way for plain calls gives what the usual one does. Naming a backend takes the usual one."""

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._ops import registration
from mdm_kernels.backends import _registry

pytest.importorskip("mdm_kernels.backends._cpu_native")

LOGITS = torch.randn(3, 9, 12, generator=torch.Generator().manual_seed(0)) * 2
X = torch.where(torch.arange(27).view(3, 9) % 4 > 0, 11, 2)
CALLS = {
    "sample": lambda **draw: mk.sample(LOGITS, **draw),
    "a count": lambda **draw: mk.confidence_step(
        X, LOGITS, mask_id=11, count=3, rank="margin", round_to=torch.bfloat16, **draw
    ),
    "a threshold": lambda **draw: mk.confidence_step(X.T.contiguous().T, LOGITS, mask_id=11, threshold=0.4, **draw),
}
DRAWS = [{}, {"temperature": 0}, {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "seed": 5, "offset": 2}]


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("name", CALLS)
def test_the_tokens_and_the_use_of_torchs_generator_are_the_same(name, draw, monkeypatch):
    def results(**more):
        torch.manual_seed(0)
        return CALLS[name](**draw, **more), CALLS[name](**draw, **more), torch.rand(1)

    usual = results(backend="reference")
    monkeypatch.setattr(registration, "select", None)  # Only the usual way needs it.
    torch.testing.assert_close(results(), usual)


def test_an_invalid_row_is_still_named():
    logits = LOGITS.clone()
    logits[1, 2, 3] = torch.nan
    with pytest.raises(ValueError, match=r"row \(1, 2\) of the logits holds NaN"):
        mk.confidence_step(X, logits, mask_id=11)


def test_a_call_that_names_its_backend_does_not_look_for_another():
    _registry.select.cache_clear()
    mk.sample(LOGITS, backend="reference")
    assert [name for name, _ in _registry._selected] == ["reference"]
