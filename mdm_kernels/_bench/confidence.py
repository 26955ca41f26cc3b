"""A confidence step and a LLaDA step, beside their plain PyTorch forms. Each is halfway through its block."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import mdm_kernels as mk
from mdm_kernels._bench import inputs, plain
from mdm_kernels._bench.peers import Contender
from mdm_kernels.backends import _registry
from mdm_kernels.compat import fast_dllm, llada


class Step(NamedTuple):
    name: str
    batch: int
    prompt: int
    block: int
    vocabulary: int
    mask_id: int
    temperature: float

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.prompt + self.block, self.vocabulary

    def rotation(self, device: torch.device) -> inputs.Rotation:
        logits = inputs.varied(self.batch * self.shape[1], self.vocabulary)
        logits[:, self.mask_id] = -1e4
        return inputs.Rotation(inputs.Bank("varied", logits, torch.bfloat16), len(logits), device)


CONFIDENCE = Step("confidence step", batch=8, prompt=0, block=32, vocabulary=50_258, mask_id=50_257, temperature=1.0)
#: The defaults of LLaDA's `generate`: one block of 128, greedy, with one token for each step.
LLADA = Step("LLaDA step", batch=1, prompt=64, block=128, vocabulary=126_464, mask_id=126_336, temperature=0.0)


def contenders(step: Step, device: torch.device, backends: list[str]) -> Iterator[Contender]:
    """A greedy step is also taken by our drop-in replacements for LLaDA and Fast-dLLM."""
    prompt, block, mask_id, temperature = step.prompt, step.block, step.mask_id, step.temperature
    start = torch.zeros(step.shape[:2], dtype=torch.int64, device=device)
    start[:, prompt:] = mask_id
    x = start.clone()
    x[:, prompt + 1 :: 2] = 0
    own_step = functools.partial(mk.confidence_step, mask_id=mask_id, temperature=temperature, seed=1)
    reference = functools.partial(own_step, backend="reference")

    def ours(name: str, function: Callable[[Tensor], Tensor], expected: Any = None, **details: Any) -> Contender:
        expected = _on_rows(expected or functools.partial(reference, x), step)
        function = _on_rows(function, step)
        return Contender(name, "ours", function, is_right=lambda rows: function(rows).equal(expected(rows)), **details)

    def transfer(logits: Tensor) -> Tensor:
        tokens, kept = fast_dllm.get_transfer_index(logits, 0.0, "low_confidence", x == mask_id, x, 1, mask_id=mask_id)  # type: ignore[arg-type]
        return torch.where(kept, tokens, x)

    def run(logits: Tensor) -> Tensor:
        """The tokens halfway and at the end."""
        seen = []

        def model(tokens: Tensor, attention_mask: None) -> SimpleNamespace:
            seen.append(tokens)
            return SimpleNamespace(logits=logits)

        last = llada.generate(model, x[:, :prompt], None, block, block, block, mask_id=mask_id)
        return torch.cat([seen[block // 2], last])

    def run_at_once(logits: Tensor) -> Tensor:
        """The logits never change, so k steps reveal what one does with a count of k."""
        return torch.cat([reference(start, logits, count=count) for count in (block // 2, block)])

    for backend in backends:
        own = functools.partial(own_step, x, backend=backend)
        yield ours(f"confidence_step ({backend})", own, capturable=not _registry.copies_to_host(backend, device))
    if not temperature:
        yield ours("fast_dllm.get_transfer_index", transfer)
        yield ours("llada.generate, mean of a run", run, run_at_once, capturable=False, steps=block)
    for rows, score in plain.SCORERS.items():
        for name, propose in (plain.DRAWN if temperature else plain.GREEDY).items():
            form = functools.partial(plain.step, x, mask_id=mask_id, score=score, propose=propose, start=prompt)
            yield Contender(
                f"PyTorch, {rows} of the block, {name}",
                "peer",
                _on_rows(form, step),
                "its confidences are rounded to bfloat16" if propose is plain.greedy_rounded else None,
                capturable=score is plain.score_every_row,
                is_right=lambda _: True,
            )


def _on_rows(form: Callable[[Tensor], Tensor], step: Step) -> Callable[[Tensor], Tensor]:
    """A form takes logits [B, L, V] and returns the next x. A race hands out rows [B L, V]."""
    return lambda rows: form(rows.view(step.shape))
