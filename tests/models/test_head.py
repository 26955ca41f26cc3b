"""The output head runs on the rows that are asked for, or else on a bounded number at a time."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import head
from mdm_kernels.models import MaskedLM, _wrapper, load
from tests.models import families, test_masked_lm

VOCAB_SIZE = 5003  # No other dimension has this size.


class LogitSizes(TorchDispatchMode):
    """How many rows of logits each new tensor holds."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not any(value.alias_info for value in op._schema.returns)
        if is_new and result.shape[-1:] == (VOCAB_SIZE,) and op is not torch.ops.aten._unsafe_view.default:
            self.rows.append(result.numel() // VOCAB_SIZE)
        return result


def make(folder, architecture):
    if architecture.endswith("ForMaskedLM"):
        (folder / "vocab.txt").write_text("\n".join(test_masked_lm.WORDS))
        network = test_masked_lm.network(architecture, vocab_size=VOCAB_SIZE, max_position_embeddings=80)
        return MaskedLM(network, families.transformers.BertTokenizer.from_pretrained(folder)).requires_grad_(False)
    return load(
        families.save(folder, families.network(architecture, vocab_size=VOCAB_SIZE)), family="other", mask_id=4
    ).denoiser


def rows_made(denoiser, batch, length, count):
    x = torch.randint(6, 13, (batch, length), generator=torch.Generator().manual_seed(0))
    with LogitSizes() as sizes:
        logits = denoiser.logits_at(x, None, torch.arange(count).expand(batch, -1))
    return sorted(sizes.rows), logits


@pytest.mark.parametrize("architecture", ["BertForMaskedLM", "RoFormerForMaskedLM", "Qwen3"])
def test_nothing_but_the_result_grows_with_the_batch_or_the_length(tmp_path, architecture):
    denoiser = make(tmp_path, architecture)
    rows_made(denoiser, 1, 4, 1)  # The first call may try the head out.
    assert rows_made(denoiser, 4, 8, 2)[0] == rows_made(denoiser, 4, 64, 2)[0] == [8]
    assert rows_made(denoiser, 5, 64, 61)[0] == [5 * 61]


@pytest.mark.parametrize("architecture", ["MobileBertForMaskedLM", "Gemma2"])
def test_a_head_that_cannot_be_parted_runs_on_a_few_sequences_at_a_time(tmp_path, monkeypatch, architecture):
    denoiser = make(tmp_path, architecture)
    unchunked = rows_made(denoiser, 9, 30, 2)[1]
    monkeypatch.setattr(_wrapper, "CHUNK_LOGITS", 64 * VOCAB_SIZE)
    rows, logits = rows_made(denoiser, 9, 30, 2)
    assert 60 <= max(rows) <= 64
    torch.testing.assert_close(logits, unchunked, atol=1e-4, rtol=1e-4)


def test_gradients_pass_through_the_chunks(tmp_path, monkeypatch):
    denoiser = make(tmp_path, "Gemma2").requires_grad_(True)
    x = torch.tensor([[6, 4, 7, 8, 4], [7, 4, 4, 8, 9]])

    def gradients():
        return torch.autograd.grad(denoiser(x).square().mean(), denoiser.parameters())

    whole = gradients()
    monkeypatch.setattr(_wrapper, "CHUNK_LOGITS", 2 * VOCAB_SIZE)
    torch.testing.assert_close(gradients(), whole)


def test_another_thread_can_run_the_model_meanwhile(tmp_path):
    denoiser = make(tmp_path, "Qwen3")
    ours, theirs = torch.tensor([[6, 4]]), torch.tensor([[7, 8, 4]])
    expected = [denoiser(theirs), denoiser(ours)]
    results = []

    def run_another(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: results.append(denoiser(theirs)))
        thread.start()
        thread.join()

    hook = denoiser.model.get_input_embeddings().register_forward_hook(run_another)
    results.append(denoiser(ours))
    torch.testing.assert_close(results, expected)


def test_the_benchmark_runs(capsys):
    head.main(["--quick"])
    assert capsys.readouterr().out.count("\n| 2 | ") == 2
