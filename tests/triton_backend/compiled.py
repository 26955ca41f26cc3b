"""Compiles the Triton kernels with no GPU, through the launcher and Triton's own JIT, and reads the machine code.

Import this only in a process without TRITON_INTERPRET.
"""

import collections
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property

import torch
import triton
from triton.backends.compiler import GPUTarget

from mdm_kernels._core.kernels import Request, Rows, Scores
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from mdm_kernels.backends._triton import Triton
from mdm_kernels.backends._triton._plan import Machine

KEYS = RngKeys(1)
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([^;]+);")


class _Driver:
    """As much of a driver as compiling needs."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps a cache for each device.

    def get_current_stream(self, device):
        return 0


@dataclass(frozen=True)
class Instruction:
    address: int
    conditional: bool
    text: str

    @property
    def opcode(self):
        return self.text.split()[0]

    @property
    def target(self):
        """Where it branches to, or None."""
        return int(self.text.rpartition("0x")[2].split()[0], 16) if self.opcode.startswith("BRA") else None


class Kernel:
    def __init__(self, compiled, plan):
        self.compiled = compiled
        self.plan = plan

    def _dump(self, flag):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, flag, cubin.name]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    @cached_property
    def resources(self):
        """REG, STACK, LOCAL and so on."""
        return {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", self._dump("-res-usage"))}

    @cached_property
    def instructions(self):
        found = _INSTRUCTION.findall(self._dump("-sass"))
        return [Instruction(int(address, 16), bool(guard), text.strip()) for address, guard, text in found]

    @cached_property
    def hot_loop(self):
        """The shortest way round the outermost loop that avoids inner ones. In the scan that is a tile with no edge."""
        code = self.instructions
        place = {instruction.address: n for n, instruction in enumerate(code)}
        backward = [(place[i.target], n) for n, i in enumerate(code) if i.target is not None and i.target < i.address]
        start, end = max(backward, key=lambda loop: loop[1] - loop[0])
        inner = {n for first, last in backward if start < first and last < end for n in range(first, last + 1)}
        came_from, queue = {start: None}, collections.deque([start])
        while end not in came_from:
            n = queue.popleft()
            target = code[n].target
            falls = target is None or code[n].conditional or "," in code[n].text
            for after in [n + 1] * falls + ([] if target is None else [place[target]]):
                if after not in came_from and n < after <= end and after not in inner:
                    came_from[after] = n
                    queue.append(after)
        path = [end]
        while came_from[path[-1]] is not None:
            path.append(came_from[path[-1]])
        return [code[n] for n in reversed(path)]

    @property
    def tokens_per_thread(self):
        """In one round of the scan's loop."""
        return self.plan.rows * self.plan.abreast * self.plan.block // (32 * self.plan.warps)


def compile_launch(backend, architecture, kernel, plan, arguments):
    triton.runtime.driver.set_active(_Driver(architecture))
    entry_point = sys.modules[kernel.__module__.rpartition(".")[0] + "._entry"].entry_point  # A mutant has its own.
    return entry_point(kernel).warmup(*arguments, plan, grid=(1,), **backend.options(plan))


def compiler(architecture, only=None, backend=Triton):
    """The backend, with each launch replaced by its compilation, and a dict that gets name -> Kernel."""
    kernels = {}

    class Compiler(backend):
        def machine(self, device):
            return Machine(processors=132)

        def launch(self, device, kernel, plan, programs, *arguments):
            if only is None or kernel.__name__ in only:
                compiled = compile_launch(self, architecture, kernel, plan, arguments)
                kernels[kernel.__name__] = Kernel(compiled, plan)

    return Compiler(), kernels


def compile_draw(architecture, dtype, vocabulary, params=None, scores=Scores.NONE, *, step=1, terms=None, **options):
    backend, kernels = compiler(architecture, **options)
    values = torch.empty(2, vocabulary * step, dtype=dtype)[:, ::step]
    backend.draw(Rows(values, 2, **terms or {}), params or SamplingParams(), KEYS, Request(scores))
    return kernels
