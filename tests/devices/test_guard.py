"""On its first use of a GPU, `backend="auto"` checks the backend. Here the GPU is a fake, and its kernels the CPU's."""

import threading
from collections import Counter
from unittest import mock

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Backend
from mdm_kernels.backends import _cases, _guard, _registry
from mdm_kernels.backends._cpu import Cpu
from tests.devices.rehearsal import STATE, Recorded, rehearsal

LOGITS = _cases.varied_logits(4, vocabulary=300)
WANTED = mk.sample(LOGITS, seed=3, backend="reference")
pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.skipif("cpu" not in mk.backends.available(), reason="needs the compiled CPU backend"),
]


class Right(Cpu):
    runs_on_host = False


def off_by_one(kernel):
    def spoiled(self, *arguments):
        result = getattr(Right, kernel)(self, *arguments)
        if kernel == "select":
            arguments[3].canvas.tokens[0] += 1
        (result if isinstance(result, torch.Tensor) else result[0]).view(-1)[0] += 1
        return result

    return type("Wrong", (Right,), {kernel: spoiled})


def raising(error):
    return type("Crashing", (Right,), {"draw": mock.Mock(side_effect=error)})


class DecidesInFloat32(Right):
    def draw(self, rows, params, keys, request):
        uniforms = None if request.uniforms is None else request.uniforms.float().double()
        return super().draw(rows, params, keys, request._replace(uniforms=uniforms))


class RanksInFloat32(Right):
    def select(self, rows, params, keys, request, rule, window, drawn):
        return super().select(rows, params, keys, request, rule._replace(round_to=2), window, drawn)


def draw(gpu, **options):
    """The tokens, and how many events of each kind the call had."""
    logits = gpu.put(LOGITS)
    tokens, events = gpu.record(lambda: mk.sample(logits, seed=3, **options))
    return gpu.get(tokens), Counter(event.kind for event in events)


def test_right_kernels_are_checked_once_at_the_cost_that_the_manual_states():
    with rehearsal(Recorded) as gpu:
        tokens, first = draw(gpu)
        _, second = draw(gpu)
    assert torch.equal(tokens, WANTED)
    assert (first["kernel"], first["wait"]) == (1 + 12, 12)
    assert (second["kernel"], second["wait"]) == (1, 0)


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        *((off_by_one(name), "") for name in sorted(Backend.__abstractmethods__ - {"problem_with"})),
        (DecidesInFloat32, "u near an edge"),
        (RanksInFloat32, "near ties"),
        (raising(KeyError("no kernel")), "u near an edge: KeyError"),
    ],
)
def test_a_wrong_backend_is_passed_over_with_one_warning(wrong, reason):
    with rehearsal(wrong, triton=Right) as gpu:
        with pytest.warns(RuntimeWarning, match=f"passing over its cuda backend on cuda:0.*{reason}"):
            assert torch.equal(draw(gpu)[0], WANTED)
        assert draw(gpu)[1]["wait"] == 0
        assert mk.backends.available(gpu.device)[0] == "triton"
        assert not _registry.copies_to_host("auto", gpu.device)
        assert isinstance(_registry.select("cuda", gpu.device), wrong)


def test_the_next_backend_is_checked_too_and_compiled_code_learns_of_the_copy():
    with rehearsal(off_by_one("draw"), triton=off_by_one("flip_coins")) as gpu:
        assert not _registry.copies_to_host("auto", gpu.device)
        assert not gpu.events
        with pytest.warns(RuntimeWarning) as caught:
            assert torch.equal(draw(gpu)[0], WANTED)
        assert _registry.copies_to_host("auto", gpu.device)
    assert len(caught) == 3
    assert "using its cpu backend" in str(caught[2].message)
    assert "triton: it failed its first check (flipping coins" in str(caught[2].message)


def test_a_verdict_outlasts_a_warning_that_was_made_an_error():
    with rehearsal(off_by_one("draw"), triton=Right) as gpu:
        with pytest.raises(RuntimeWarning):
            draw(gpu)
        assert torch.equal(draw(gpu)[0], WANTED)


@pytest.mark.parametrize("during", ["capture", "trace", "compilation", "transform"])
def test_the_check_waits_for_a_call_that_nothing_records(during):
    with rehearsal(off_by_one("flip_coins"), triton=Right) as gpu:
        recording = {
            "capture": mock.patch.object(gpu, "is_capturing", True),
            "trace": mock.patch.object(devices, "_dispatch_modes", lambda: 1),
            "compilation": mock.patch.object(devices, "is_compiling", lambda: True),
            "transform": torch._functorch.eager_transforms.grad_increment_nesting(),
        }
        with recording[during]:
            unchecked = _registry.select("auto", gpu.device)
        assert unchecked is _registry.load("cuda")
        assert not gpu.events
        with pytest.warns(RuntimeWarning, match="flipping coins"):
            assert _registry.select("auto", gpu.device) is _registry.load("triton")


def test_a_named_backend_and_the_switch_skip_the_check():
    with rehearsal(off_by_one("flip_coins")) as gpu:
        assert draw(gpu, backend="cuda")[1]["kernel"] == 1
        with mock.patch.dict("os.environ", MDM_KERNELS_GUARD="0"):
            assert draw(gpu)[1]["kernel"] == 1


def test_a_full_device_condemns_no_backend():
    with rehearsal(Right) as gpu:
        with (
            mock.patch.object(Right, "flip_coins", side_effect=torch.OutOfMemoryError),
            pytest.raises(torch.OutOfMemoryError),
        ):
            draw(gpu)
        assert draw(gpu)[1]["kernel"] == 1 + 12


def test_it_keeps_off_the_users_stream_and_may_wait_where_they_may_not():
    seen = set()

    class Watched(Right):
        def run(self, *arguments):
            seen.add((STATE.stream == "the user's", STATE.sync_debug_mode))
            return super().run(*arguments)

    with rehearsal(Watched) as gpu, mock.patch.object(STATE, "sync_debug_mode", 2):
        _registry.select("auto", gpu.device)
        assert (STATE.stream, STATE.sync_debug_mode) == ("the user's", 2)
    assert seen == {(False, 0)}


def test_the_users_defaults_do_not_matter_and_their_generator_is_left_alone():
    _cases.kernel_cases.cache_clear()
    _guard._wanted.cache_clear()
    generator_state = torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            assert _guard.fault(Cpu(), devices.CPU) is None
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_threads_share_one_check_and_none_gets_ahead_of_it():
    began, others_asked = threading.Event(), threading.Barrier(4)
    chosen = []

    def fault(backend, _device):
        if not began.is_set():
            began.set()
            others_asked.wait(60)
        return "planted" if backend is _registry.load("cuda") else None

    def ask(is_first):
        if not is_first:
            began.wait(60)
            others_asked.wait(60)
        chosen.append(_registry.select("auto", gpu.device))

    with (
        rehearsal(Right, triton=Right) as gpu,
        mock.patch.object(_guard, "fault", side_effect=fault) as checks,
        pytest.warns(RuntimeWarning) as caught,
    ):
        threads = [threading.Thread(target=ask, args=(number == 0,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert chosen == [_registry.load("triton")] * 4
    assert (checks.call_count, len(caught)) == (2, 1)
