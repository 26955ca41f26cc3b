"""The tools must not flatter anyone. Times are checked against made-up clocks, never against the real one."""

import contextlib
import functools
import itertools
import math
import sys
import types

import numpy as np
import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._bench import cell, inputs, memory, peers, report, timing
from mdm_kernels._bench.peers import Contender
from mdm_kernels.testing import assert_law

CPU = torch.device("cpu")
BRIEF = cell.Budget(1e-4)
EAGER_PEERS = peers.peers(CPU)
needs_linux = pytest.mark.skipif(memory.peak(list, CPU)[1] is None, reason="this system does not give peak memory")


def rotation(rows=2048, vocabulary=33, dtype=torch.float32, span=None, distribution="zipf"):
    bank = inputs.Bank(distribution, inputs.synthetic(distribution, vocabulary, 8), dtype)
    return inputs.Rotation(bank, rows, CPU, span)


def results(contenders, source, budget=BRIEF):
    torch.manual_seed(0)
    return {result["name"]: result for result in cell.measure(contenders, source, budget, peaks=False)["results"]}


@pytest.mark.parametrize("takes", ["logits", "probs"])
@pytest.mark.parametrize("number", range(len(EAGER_PEERS)), ids=[peer.name for peer in EAGER_PEERS])
def test_each_baseline_draws_the_softmax_and_leaves_its_input_alone(number, takes, monkeypatch):
    monkeypatch.setattr(peers, "_BLOCK", 2)  # So that the row has whole blocks, and a part of one.
    monkeypatch.setattr(peers, "_CHUNK_LOGITS", 2**15)
    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float64):
        row = torch.tensor([0.0, -math.inf, 1.0, -2.0, 0.5], dtype=dtype)
        row = row if takes == "logits" else row.exp()
        rows = row.repeat(20_000, 1)
        assert_law(
            peers.peers(CPU, takes)[number].function(rows), row.double().softmax(0) if takes == "logits" else row
        )
        assert (rows == row).all()


def test_only_eager_float64_baselines_are_marked_exact():
    exact = {peer.name for peer in peers.peers(CPU, compiled=True) if peer.inexact is None}
    assert exact == {"Gumbel float64", "cumsum float64", "two-level float64", "NumPy Gumbel float64"}


def test_a_read_is_the_fastest_of_several(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def costing(seconds, name):
        return Contender(name, "yardstick", lambda rows: setattr(clock, "now", clock.now + seconds))

    reads = [costing(seconds, one.name) for seconds, one in zip([3, 1, 2, 4], peers.yardsticks(CPU), strict=True)]
    found = results([*reads, costing(5, "other")], rotation(4))
    assert {name: result["reads"] for name, result in found.items()} == {"one read: x @ v": 1, "other": 5}


@pytest.mark.parametrize("distribution", inputs.DISTRIBUTIONS)
def test_right_samplers_pass_the_check(distribution):
    contenders = [*peers.ours(mk.backends.available(CPU), variants=True), *EAGER_PEERS]
    found = results(contenders, rotation(1100, dtype=torch.bfloat16, distribution=distribution))
    assert [result.get("problem") for result in found.values()] == [None] * len(contenders)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda logits: logits.argmax(-1), "wrong: its tokens do not follow"),
        (lambda logits: torch.randint(33, logits.shape[:1]), "wrong: its tokens do not follow"),
        (lambda logits: torch.full(logits.shape[:1], 33), "wrong: it drew a token outside"),
        (lambda logits: logits.argmax(-1, keepdim=True), "wrong: it returned"),
        (lambda logits: 1 / 0, "failed: ZeroDivisionError"),
    ],
)
def test_a_wrong_peer_is_not_timed_and_costs_the_others_nothing(function, problem):
    found = results([Contender("planted", "peer", function), EAGER_PEERS[0]], rotation())
    assert found["planted"]["problem"].startswith(problem) and "seconds" not in found["planted"]
    assert found[EAGER_PEERS[0].name]["seconds"] > 0


def test_one_wrong_token_in_the_last_row_stops_our_kernel_from_being_timed():
    def planted(logits, **options):
        tokens = mk.sample(logits, **options)
        if options.get("backend") != "reference":
            tokens[-1] = (tokens[-1] + 1) % 33
        return tokens

    assert results([Contender("planted", "ours", planted)], rotation(5000))["planted"]["problem"].startswith("wrong")


def test_a_peer_that_would_not_fit_is_never_called(monkeypatch):
    source, calls = rotation(), []
    monkeypatch.setattr(memory, "available", lambda device: 10 * source.first.numel())
    found = results([Contender("large", "peer", calls.append, bytes_per_logit=24)], source)
    assert found["large"]["problem"].startswith("would not fit") and not calls


def test_a_slow_peer_is_scaled_up_from_a_part_of_the_rows_and_marked(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def costing(seconds_per_row, logits):
        clock.now += seconds_per_row * len(logits)
        return peers.search(logits.softmax(-1))

    read = Contender(peers.READ, "yardstick", functools.partial(costing, 1e-4))
    slow = Contender("slow", "peer", functools.partial(costing, 1e-2), slow=True)
    record = cell.measure([read, slow], rotation(1000, 1024), cell.Budget(0.01, longest_call=1.0))
    read, slow = record["results"]
    assert slow["scaled_from_rows"] < 1000 and "peak_bytes" not in slow
    assert (slow["seconds"], slow["reads"], slow["runs"]) == (10, 100, 1)
    assert (read["seconds"], read["gb_per_second"], read["runs"]) == (0.1, 0.04096, 3)
    assert "~10.0 s | one run" in report.cell_table(record) and "scaled up" in report.cell_table(record)


def test_contenders_take_turns_and_the_median_ignores_warm_up_and_outliers():
    order = []

    def fake(name, times):
        return lambda calls: order.append(name) or next(times)

    timers = {
        "steady": fake("steady", itertools.repeat(0.01)),
        "noisy": fake("noisy", itertools.chain([0.04, 9.0], itertools.repeat(0.02))),
    }
    timed = timing.interleave(timers, 0.4, CPU)
    assert (timed["steady"].median, timed["noisy"].median) == (0.01, 0.02)
    assert sum(before != after for before, after in itertools.pairwise(order)) > timed["noisy"].runs


@pytest.mark.parametrize("rows", [1, 3, 21])
def test_inputs_do_not_repeat_within_the_span_and_hold_the_banks_rows(rows):
    source = rotation(rows, span=2**15)
    count = len(source.copies)
    taken = source.take(count + 1)
    starts = [one.data_ptr() for one in taken]
    assert len(set(starts)) == count and starts[-1] == starts[0]
    assert max(starts) - min(starts) >= 2**15 - 2 * max(512, source.first.nbytes)
    assert torch.equal(source.first, source.bank.rows[torch.arange(rows) % 8])
    assert (torch.cat(taken)[:, None] == source.bank.rows).all(-1).any(-1).all()


def test_distributions_are_what_the_docs_say():
    flat, zipf, peaked = (inputs.synthetic(name, 1000, 4).softmax(-1) for name in inputs.DISTRIBUTIONS)
    ranked = zipf.sort(descending=True).values
    assert flat.max() < 2e-3 and torch.allclose(peaked.amax(-1), torch.tensor(0.99), atol=1e-3)
    assert torch.allclose(ranked[:, 9] / ranked[:, 0], torch.tensor(10**-1.1)) and len(zipf.argmax(-1).unique()) > 1


@needs_linux
@pytest.mark.parametrize("allocate", [lambda: torch.ones(2**21).sum(), lambda: np.ones(2**20).sum()])
def test_peak_memory_sees_a_freed_temporary_each_time_and_then_forgets_it(allocate):
    for _ in range(3):  # From the second time on, malloc would reuse resident pages.
        assert 7 * 2**20 < memory.peak(allocate, CPU)[1] < 13 * 2**20
    assert memory.peak(list, CPU)[1] < memory.RESOLUTION


@needs_linux
def test_peak_memory_sees_the_kernels_own_scratch():
    logits = torch.randn(1, 2**20) / 10
    assert memory.peak(lambda: mk.sample(logits, top_p=0.9), CPU)[1] > memory.RESOLUTION


@pytest.mark.slow
def test_nothing_is_compiled_once_a_baseline_is_prepared(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    for peer, rows in itertools.product(peers.peers(CPU, compiled=True), (1, 9)):
        source = rotation(rows)
        function = peers.prepared(peer, source.first)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert all(function(logits).shape == (rows,) for logits in source.take(3))


def test_flashinfer_takes_part_on_a_gpu_if_it_is_installed(monkeypatch, tmp_path):
    gpu = torch.device("cuda", 0)
    (tmp_path / "flashinfer").mkdir()
    (tmp_path / "flashinfer" / "sampling.py").write_text("def sampling_from_logits(x): return x.argmax(-1).int()")
    (tmp_path / "flashinfer" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    try:
        stand_in = peers.peers(gpu)[-1]
        assert results([stand_in], rotation())["FlashInfer"]["problem"].startswith("wrong: its tokens")
    finally:
        for name in ("flashinfer", "flashinfer.sampling"):
            sys.modules.pop(name, None)
    assert not any("NumPy" in peer.name for peer in peers.peers(gpu))


def test_graph_replay_on_a_mock_gpu_evicts_outside_the_events_and_divides_by_the_calls(monkeypatch):
    log = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            log.append("event")

        def synchronize(self):
            log.append("wait")

        def elapsed_time(self, end):
            return 8.0  # Milliseconds.

    @contextlib.contextmanager
    def capture(graph, stream):
        log.append("begin")
        yield
        log.append("end")

    stream = types.SimpleNamespace(wait_stream=lambda other: None)
    mocks = {
        "Event": Event,
        "graph": capture,
        "CUDAGraph": lambda: types.SimpleNamespace(replay=lambda: log.append("replay")),
        "stream": contextlib.nullcontext,
        **dict.fromkeys(("Stream", "current_stream"), lambda device: stream),
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    on_gpu = [types.SimpleNamespace(device=torch.device("cuda", 0))] * 2
    run = timing.graph_timer(lambda logits: log.append("call"), on_gpu, lambda: log.append("evict"))
    assert run(100) == 0.004
    assert log == ["call", "call", "begin", "call", "call", "end", "evict", "event", "replay", "event", "wait"]


def test_a_failed_capture_is_reported_beside_the_other_replays(monkeypatch):
    def mock_graph(function, on_device, evict):
        assert len({logits.data_ptr() for logits in on_device}) == len(on_device) > 1
        evict()
        seconds = function(on_device[0])
        return lambda calls: seconds

    monkeypatch.setattr(timing, "graph_timer", mock_graph)
    source = rotation(4)
    record = cell.measure(EAGER_PEERS[:2], source, BRIEF, peaks=False)
    found = dict(zip("ab", record["results"], strict=True))
    cell.replay({"a": lambda logits: 1 / 0, "b": lambda logits: 2e-5}, source, BRIEF, found)
    table = report.cell_table(record)
    assert "Gumbel float32, in a graph: failed: ZeroDivisionError" in table and found["b"]["graph"]["seconds"] == 2e-5
