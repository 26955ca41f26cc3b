"""Streams, devices and CUDA graphs, which no emulator has."""

import functools

import pytest
import torch

from tests.gpu.calls import CALLS, captured, expected, inputs

pytestmark = pytest.mark.parametrize("name", CALLS)


def warmed_up(gpu, name, x, logits):
    """The call, after the first run that compiles and loads its kernels."""
    call = functools.partial(CALLS[name], x, logits, backend=gpu.backend)
    call()
    torch.cuda.synchronize(x.device)
    return call


def test_each_replay_of_a_graph_draws_afresh(gpu, name):
    """Catches a seed that was read on the host, and so frozen into the graph."""
    replay = captured(warmed_up(gpu, name, *map(gpu.put, inputs())))
    draws = [replay() for _ in range(8)]
    assert len({tuple(draw.view(-1).tolist()) for draw in draws}) > 4
    assert all((draw >= 0).all() for draw in draws)


def test_a_graph_follows_its_inputs(gpu, name):
    """Catches scratch or a constant that lives outside the graph, and state left over from the last replay."""
    x, logits = map(gpu.put, inputs())
    seed = torch.zeros((), dtype=torch.int64, device="cuda")
    replay = captured(functools.partial(warmed_up(gpu, name, x, logits), seed=seed))
    for turn in (1, 2, 3):
        fresh_x, fresh_logits = inputs(seed=turn)
        x.copy_(fresh_x), logits.copy_(fresh_logits), seed.fill_(turn)
        torch.cuda.empty_cache()
        assert torch.equal(replay(), expected(name, fresh_x, fresh_logits, turn))


def test_the_graphs_of_torch_compile(gpu, name):
    """Catches a tensor that is cached on the device, which their memory pool refuses."""
    torch.compiler.reset()
    x, logits = inputs()
    compiled = torch.compile(CALLS[name], backend="cudagraphs", fullgraph=True)
    for turn in (1, 2, 3):  # Warm up, record, replay.
        result = compiled(gpu.put(x), gpu.put(logits), seed=gpu.put(torch.tensor(turn)), backend=gpu.backend).cpu()
        assert torch.equal(result, expected(name, x, logits, turn))


def test_a_side_stream(gpu, name):
    """The logits arrive late on that stream, so a kernel on any other would read NaN."""
    x, logits = inputs()
    source, late = gpu.put(logits), gpu.put(logits)
    call, side = warmed_up(gpu, name, gpu.put(x), late), torch.cuda.Stream()
    with torch.cuda.stream(side):
        call(seed=1)  # Allocating on a new stream waits for the device, which would hide the fault.
        late.fill_(torch.nan)
        side.synchronize()
        torch.cuda._sleep(200_000_000)
        late.copy_(source)
        result = call(seed=1).cpu()
    assert torch.equal(result, expected(name, x, logits, 1))


def test_no_call_waits_for_the_device(gpu, name):
    call = warmed_up(gpu, name, *map(gpu.put, inputs()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(2_000_000_000)  # About a second. The mode above sees only PyTorch's own waits.
        asleep = torch.cuda.current_stream().record_event()
        call()
        assert not asleep.query()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()


def test_a_second_gpu(gpu, name):
    """Catches a launch on the current device where the tensor's was meant, and a guard that is not undone."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, logits = inputs()
    with torch.cuda.device(0):
        result = CALLS[name](x.to("cuda:1"), logits.to("cuda:1"), seed=2, backend=gpu.backend)
        assert torch.cuda.current_device() == 0
    assert result.device == torch.device("cuda:1")
    assert torch.equal(result.cpu(), expected(name, x, logits, 2))
