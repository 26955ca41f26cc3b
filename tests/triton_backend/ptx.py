"""Runs the PTX that Triton compiles, on CPU memory, with NumPy. It knows only the instructions that our kernels need.

A program's threads run in step, and programs one after another, so this shows the compiler's work but not races.
"""

import ctypes
import operator
import re

import numpy as np

U64 = np.uint64
_TYPES = {f"{k}{n}": np.dtype(f"{c}{n // 8}") for k, c in zip("busf", "uuif", strict=True) for n in (16, 32, 64)} | {
    "pred": np.dtype("u1"),
    "b8": np.dtype("u1"),
    "u8": np.dtype("u1"),
    "s8": np.dtype("i1"),
}
_FIRST_ADDRESS = 4096
_MEMORY = np.frombuffer((ctypes.c_uint8 * 2**48).from_address(_FIRST_ADDRESS), np.uint8)


def _high_product(a, b):
    return a.astype(object) * b.astype(object) >> 8 * a.itemsize


def _divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def _fma(a, b, c):
    """Good to 64 bits, which leaves libdevice's functions within an ulp."""
    return a.astype(np.longdouble) * b + c


_PLAIN = {
    "mov": lambda a: a, "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": _divide, "rem": np.fmod,
    "mad": lambda a, b, c: a * b + c, "fma": _fma, "neg": operator.neg, "abs": np.abs, "min": np.fmin, "max": np.fmax,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert, "rcp": lambda a: 1 / a,
    "ex2": np.exp2, "popc": lambda a: np.array([int(n).bit_count() for n in a]),
}  # fmt: skip


def parse(ptx):
    """The instructions, as (guard, opcode parts, operands), and the place of each label."""
    body = re.sub(r"//.*|\.(?:loc|pragma)\s.*", "", ptx[ptx.index(".entry") :])
    body = body[body.index("{") + 1 :].partition("\n}\n\t.file")[0].partition(".file")[0].partition(".section")[0]
    code, labels = [], {}
    for statement in body.split(";")[:-1]:
        statement = statement.lstrip("{} \t\n")
        while label := re.match(r"([$\w]+):(?!:)[\s{}]*", statement):
            labels[label[1]], statement = len(code), statement[label.end() :]
        if not statement.startswith("."):
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.S).groups()
            operands = re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", rest)
            operands = [re.findall(r"[^{},\s]+", each) if each[0] == "{" else each for each in operands]
            code.append((guard, opcode.replace("::cta", "").split("."), operands))
    return code, labels


class Program:
    """Every register is a uint64 for each thread. `on` picks the threads that run the current instruction."""

    def __init__(self, threads, parameters, shared_bytes, specials):
        self.threads, self.parameters, self.on = np.arange(threads), parameters, slice(None)
        self.shared = np.full(shared_bytes, 0xA5, np.uint8)
        self.registers = {name: np.full(threads, value, U64) for name, value in {**specials, "global_smem": 0}.items()}
        self.registers["%tid.x"] = self.threads.astype(U64)

    def register(self, name):
        if name not in self.registers:
            if name[0] in "-0123456789":
                value = int(name[2:], 16) if name[:2] in ("0f", "0d") else int(name.rstrip("U"), 0)
            else:
                value = 0xA5A5A5A5A5A5A5A5
            self.registers[name] = np.full(len(self.threads), value % 2**64, U64)
        return self.registers[name]

    def get(self, name, kind="b32"):
        bits = self.register(name)[self.on]
        return bits.astype(f"u{_TYPES[kind].itemsize}").view(_TYPES[kind]) if kind != "pred" else bits & U64(1)

    def put(self, name, values, kind="b32"):
        values = np.asarray(values).astype(_TYPES[kind])
        self.register(name)[self.on] = values.view(f"u{values.itemsize}") if kind[0] == "f" else values.astype(U64)

    def holds(self, guard):
        return (self.register(guard.lstrip("!")) & U64(1)).astype(bool) ^ guard.startswith("!")

    def run(self, code, labels):
        """The threads that are furthest behind go first, but a barrier waits for all."""
        end, places = len(code), np.zeros(len(self.threads), np.int64)
        collective = np.array([op[0] in ("bar", "shfl", "redux", "ldmatrix", "stmatrix") for _, op, _ in code] + [True])
        while (at := places.min()) < end:
            if collective[at] and (places != at).any():
                free = places[~collective[places]]
                assert len(free) or code[at][1][:2] != ["bar", "sync"], "threads wait at different barriers"
                at = free.min() if len(free) else at
            active = places == at
            everyone = active.all()
            while True:
                guard, opcode, operands = code[at]
                chosen = active & self.holds(guard) if guard else active
                at += 1
                if opcode[0] in ("bra", "ret"):
                    places[active] = at
                    places[chosen] = labels[operands[0]] if operands else end
                    break
                self.on = slice(None) if everyone and not guard else chosen
                if not guard or chosen.any():
                    getattr(self, f"do_{opcode[0]}", self.arithmetic)(opcode, *operands)
                if not everyone:
                    places[active] = at
                    break

    def arithmetic(self, opcode, result, *inputs):
        kind = opcode[-1]
        values = [self.get(name, kind) for name in inputs]
        if "wide" in opcode:
            kind = f"{kind[0]}{int(kind[1:]) * 2}"
            values = [value.astype(_TYPES[kind]) for value in values[:2]] + [self.get(n, kind) for n in inputs[2:]]
        special = _high_product if "hi" in opcode else np.maximum if opcode[:2] == ["max", "NaN"] else None
        value = (special or _PLAIN[opcode[0]])(*values)
        if kind == "f32":
            value = value.astype(np.float32)
            value = np.where(np.isnan(value), np.uint32(0x7FFFFFFF).view(np.float32), value)  # A GPU's only NaN.
            value = np.where(np.abs(value) < 2.0**-126, value * 0, value) if "ftz" in opcode else value
        self.put(result, value, kind)

    def do_mov(self, opcode, result, source):
        if isinstance(result, str) and isinstance(source, str):
            return self.put(result, self.get(source, opcode[-1]), opcode[-1])
        parts = source if isinstance(result, str) else result
        width = int(opcode[-1][1:]) // len(parts)
        if parts is source:
            pieces = [self.get(name, f"b{width}").astype(U64) << U64(n * width) for n, name in enumerate(parts)]
            return self.put(result, sum(pieces), "b64")
        for n, name in enumerate(parts):
            self.put(name, self.get(source, "b64") >> U64(n * width), f"b{width}")

    def do_cvt(self, opcode, result, source):
        value = self.get(source, opcode[-1])
        value = np.floor(value) if "rmi" in opcode else np.rint(value) if "rni" in opcode else value
        self.put(result, value, opcode[-2])

    def do_setp(self, opcode, result, a, b):
        a, b = self.get(a, opcode[-1]), self.get(b, opcode[-1])
        unordered = (a != a) | (b != b)
        if opcode[1] in ("nan", "num"):
            return self.put(result, unordered == (opcode[1] == "nan"))
        self.put(result, np.where(unordered, opcode[1].endswith("u"), getattr(operator, opcode[1][:2])(a, b)))

    def do_selp(self, opcode, result, a, b, choice):
        self.put(result, np.where(self.get(choice, "pred"), self.get(a, "b64"), self.get(b, "b64")), "b64")

    def do_shl(self, opcode, result, value, count):
        value, shift = self.get(value, opcode[-1]), np.left_shift if opcode[0] == "shl" else np.right_shift
        self.put(result, shift(value, np.minimum(self.get(count), 64).astype(value.dtype)), opcode[-1])

    do_shr = do_shl

    def _pair(self, low, high):
        return self.get(high).astype(U64) << U64(32) | self.get(low)

    def do_shf(self, opcode, result, low, high, count):
        assert opcode[2] == "wrap"
        pair, count = self._pair(low, high), self.get(count) & 31
        self.put(result, pair << count >> U64(32) if opcode[1] == "l" else pair >> count)

    def do_prmt(self, opcode, result, low, high, selector):
        assert len(opcode) == 2
        pair, value = self._pair(low, high), 0
        for n in range(4):
            choice = self.get(selector) >> 4 * n & 15
            byte = pair >> (choice & 7) * 8 & U64(255)
            value = value | np.where(choice & 8, (byte >> U64(7)) * U64(255), byte) << U64(8 * n)
        self.put(result, value)

    def do_bfe(self, opcode, result, value, start, length):
        value, width = self.get(value, opcode[-1]), int(opcode[-1][1:])
        self.put(result, value << width - int(start) - int(length) >> width - int(length), opcode[-1])

    def _bytes(self, opcode, address, size):
        """The memory, and each thread's places in it."""
        base, _, offset = address[1:-1].replace(" ", "").partition("+")
        starts = self.get(base, "s64" if "global" in opcode else "s32").astype(np.int64) + int(offset or 0)
        assert (starts % size == 0).all(), f"misaligned {'.'.join(opcode)}"
        places = starts[:, None] + np.arange(size)
        return (_MEMORY, places - _FIRST_ADDRESS) if "global" in opcode else (self.shared, places)

    def do_ld(self, opcode, results, address):
        results, kind = [results] if isinstance(results, str) else results, opcode[-1]
        if "param" in opcode:
            bits = self.parameters[int(re.search(r"_(\d+)\]", address)[1])]
            return self.put(results[0], np.frombuffer(bits, _TYPES[kind])[0], kind)
        memory, places = self._bytes(opcode, address, len(results) * _TYPES[kind].itemsize)
        for name, values in zip(results, memory[places].view(_TYPES[kind]).T, strict=True):
            self.put(name, values, kind)

    def do_st(self, opcode, address, sources):
        sources = [sources] if isinstance(sources, str) else sources
        values = np.stack([self.get(name, opcode[-1]) for name in sources], 1).view(np.uint8)
        memory, places = self._bytes(opcode, address, values.shape[1])
        memory[places] = values
        assert (memory[places] == values).all(), "threads store different values at one address"

    def do_atom(self, opcode, result, address, amount):
        assert opcode[-2:] == ["add", "u32"] and len(self.get(amount)) == 1
        memory, places = self._bytes(opcode, address, 4)
        old = memory[places].view(np.uint32)
        memory[places] = (old + self.get(amount)).view(np.uint8)
        self.put(result, old[0])

    def do_bar(self, opcode, *operands):
        pass

    def do_shfl(self, opcode, result, source, step, clamp, members):
        thread, step = self.threads[self.on], self.get(step).astype(np.int64) & 31
        assert len(thread) % 32 == 0 and clamp == ("0" if opcode[2] == "up" else "31")
        lane = thread % 32
        other = {"bfly": lane ^ step, "idx": step, "up": np.where(lane >= step, lane - step, lane)}[opcode[2]]
        self.put(result, self.register(source)[thread - lane + other])

    def do_redux(self, opcode, result, source, members):
        assert (self.get(members) == 2**32 - 1).all()
        reduce = {"add": np.sum, "min": np.min, "max": np.max}[opcode[2]]
        self.put(result, reduce(self.get(source, opcode[-1]).reshape(-1, 32), 1).repeat(32), opcode[-1])

    def do_ldmatrix(self, opcode, first, second):
        """Lane 8 m + r names row r of matrix m, and lane 4 r + c holds word c of that row."""
        assert "trans" not in opcode
        names, address = (first, second) if opcode[0] == "ldmatrix" else (second, first)
        base, _, offset = address[1:-1].partition("+")
        thread = self.threads[self.on]
        for m, name in enumerate(names):
            rows = self.register(base)[thread // 32 * 32 + 8 * m + thread % 32 // 4].astype(np.int32) + int(offset or 0)
            places = (rows + thread % 4 * 4)[:, None] + np.arange(4)
            if opcode[0] == "ldmatrix":
                self.put(name, self.shared[places].view(np.uint32)[:, 0])
            else:
                self.shared[places] = self.get(name)[:, None].view(np.uint8)

    do_stmatrix = do_ldmatrix


def launch(ptx, programs, threads, shared_bytes, addresses):
    """Run a kernel. As a driver does, it takes from each address as many bytes as the PTX declares."""
    declared = re.findall(r"\.param \.[a-z](\d+)", ptx[ptx.index(".entry") :].partition("{")[0])
    parameters = [ctypes.string_at(addresses[n], int(bits) // 8) for n, bits in enumerate(declared)]
    code, labels = parse(ptx)
    with np.errstate(all="ignore"):
        for program in reversed(range(programs)):
            specials = {"%ctaid.x": program, "%nctaid.x": programs}
            Program(threads, parameters, shared_bytes, specials).run(code, labels)
