"""The guard and the doctor's graphs, with real streams."""

import torch

from mdm_kernels.backends import _guard
from mdm_kernels.cli import _doctor, _doctor_cases


def test_the_guard_passes_and_does_not_wait_for_the_users_stream(gpu):
    device = torch.device("cuda", torch.cuda.current_device())
    for _ in range(33):  # Loading a kernel or allocating may wait for the device, on each stream of PyTorch's pool.
        assert _guard.fault(gpu.kernels, device) is None
    generator_state = torch.cuda.get_rng_state()
    torch.cuda._sleep(4_000_000_000)  # About two seconds.
    asleep = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert _guard.fault(gpu.kernels, device) is None
        assert not asleep.query()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)


def test_the_doctors_cases_replay(gpu):
    device = torch.device("cuda", torch.cuda.current_device())
    for name, case in _doctor_cases.capturable().items():
        assert _doctor._check_replay(gpu.backend, device, "reference", case) is None, name
