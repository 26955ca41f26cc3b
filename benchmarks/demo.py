"""`python -m benchmarks.demo`: the embedded model writes text, and our sampler is timed beside PyTorch's usual one."""

import functools
from collections.abc import Callable

import torch

import mdm_kernels as mk
from mdm_kernels._bench import cell, inputs, peers, report, timing
from mdm_kernels.backends import _registry

_CPU = torch.device("cpu")
_PROMPTS = ("In the beginning", "And the king said", "Blessed are")
_LOOKAHEAD = 8


def main(rows: int = 256, vocabulary: int = 50_257, seconds: float = 0.4) -> None:
    backend, model = mk.backends.available(_CPU)[0], mk.models.load()
    instruction_set = getattr(_registry.load(backend), "instruction_set", None)
    detail = f" ({instruction_set}, threads: {torch.get_num_threads()})" if instruction_set else ""
    print(f"Backend: {backend}{detail}\n")

    prompts = [model.prompt(text) for text in _PROMPTS]
    write = functools.partial(model.generate, prompts, temperature=0.8, method="gumbel", seed=0)
    written = write()
    print(f"The embedded model, by first hitting at temperature 0.8, in {written.nfe} calls:\n")
    for tokens in written.tokens:
        print(f"  {report.printable(' '.join(model.decode(tokens).split()))}\n", flush=True)
    ahead = write(lookahead=_LOOKAHEAD)
    is_same = torch.equal(ahead.tokens, written.tokens)
    text = "the same text" if is_same else "another text, as the network's rounding changed a token"
    saving = f"{report.figure(written.nfe / ahead.nfe)} times fewer"
    print(f"With lookahead={_LOOKAHEAD}: {text}, in {ahead.nfe} calls, {saving}.\n", flush=True)

    bank = inputs.Bank("zipf", inputs.synthetic("zipf", vocabulary, 8), torch.float32)
    rotation = inputs.Rotation(bank, rows, inputs.Arena(_CPU))
    cell.compare_with_reference(mk.sample, rotation.first)
    ours, usual = "mk.sample", "PyTorch: softmax and float32 Gumbel"
    samplers: dict[str, tuple[str, Callable[[torch.Tensor], torch.Tensor]]] = {
        peers.READ: ("", functools.partial(torch.amax, dim=-1)),
        ours: ("yes", mk.sample),
        usual: ("no", peers.gumbel_float32),
    }
    timers = {name: timing.timer(function, rotation.take, _CPU) for name, (_, function) in samplers.items()}
    timed = timing.interleave(timers, seconds, _CPU)
    print(f"Sampling from {rows:,} rows of V = {vocabulary:,} float32 logits:\n")
    lines = [[name, exact, report.duration(timed[name].median)] for name, (exact, _) in samplers.items()]
    print(report.table(["sampler", "exact", "median time"], lines))
    ratio = report.figure(timed[usual].median / timed[ours].median)
    print(f"\nPyTorch's sampler takes {ratio} times as long as mk.sample. `mdm-kernels bench` times your own shapes.")


if __name__ == "__main__":
    main()
