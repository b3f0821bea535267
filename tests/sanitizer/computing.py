"""The simulator with floats and tensor cores, which checks the results of kernels for a GPU that is not here.

NVIDIA's layouts are those of the PTX manual, and kernels that have run on an H100 are right with them. AMD's are
those of `getSingleSubgroupLayout` in IREE's IREEGPUAttrs.cpp. A copy that has not been waited for reads as NaN.
"""

import ctypes
import functools
import re

import ml_dtypes
import numpy as np
from simulator import NOBODY, Finding, Workgroups, bits_of, dispatches_of, signed, simulate

from opgen._jit.compiler import Compiler
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._faults import STATUS_BYTES
from opgen_runtime._launch import Scheduled, variant_of
from opgen_runtime._ops import Operators
from opgen_runtime._program import fixed_commands

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
FUNCTIONS = {
    **dict.fromkeys(("arith.addf", "FAdd"), np.add),
    **dict.fromkeys(("arith.subf", "FSub"), np.subtract),
    **dict.fromkeys(("arith.mulf", "FMul", "mul"), np.multiply),
    **dict.fromkeys(("arith.divf", "div"), np.divide),
    **dict.fromkeys(("math.fma", "GL.Fma"), lambda a, b, c: a.astype(np.float64) * b + c),
    **dict.fromkeys(("ex2", "exp2", "spirv.GL.Exp2"), np.exp2),
    "arith.minnumf": np.fmin,
    "arith.maxnumf": np.fmax,
    "arith.negf": np.negative,
    "math.absf": np.abs,
    **dict.fromkeys(("roundeven", "spirv.GL.RoundEven"), np.rint),
    "rcp": np.reciprocal,
    "min": np.minimum,
    "max": np.maximum,
}
RELATIONS = {
    "olt": np.less,
    "ole": np.less_equal,
    "oeq": np.equal,
    "une": np.not_equal,
    "uno": lambda a, b: np.isnan(a) | np.isnan(b),
}
NAN_WORD = 2**32 - 1


def floats(bits, type):
    return bits.astype(f"u{bits_of(type) // 8}").view(FLOATS[type])


def as_bits(values, type):
    return np.asarray(values).astype(FLOATS[type]).view(f"u{bits_of(type) // 8}").astype(np.uint64)


def halves(words, type):
    """Both floats of each word, along the first axis."""
    words = np.asarray(words)
    return floats(np.stack([words, words >> np.uint64(16)], 1).reshape(-1, *words.shape[1:]), type).astype(np.float64)


class Computing(Workgroups):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        # The copies that are under way, each with how many groups every thread had committed before it.
        self._copies, self._committed = [], np.zeros(self._thread.size, int)

    def _apply(self, op, name, args):
        type = f"f{bits_of(op.result.type)}"
        return as_bits(FUNCTIONS[name](*(floats(it, type) for it in args)), type)

    def constant(self, op, active):
        if op.result.type not in FLOATS:
            return super().constant(op, active)
        return self.uniform(int(op.attr, 16) if "x" in op.attr else int(as_bits(float(op.attr), op.result.type)))

    def arithmetic(self, op, active, *args):
        return self._apply(op, op.attr, args) if op.attr in FUNCTIONS else super().arithmetic(op, active, *args)

    def uncontracted(self, op, active, *args):
        return self._apply(op, op.attr, args)

    def intrinsic(self, op, active, *args):
        if "ballot" in op.attr:
            return args[0].reshape(-1, bits_of(op.result.type)).any(1).repeat(bits_of(op.result.type))
        return self._apply(op, op.attr.split(".")[-2], args)

    def compare(self, op, active, *args):
        if op.args[0].type not in FLOATS:
            return super().compare(op, active, *args)
        return RELATIONS[op.attr[-3:]](*(floats(it, op.args[0].type) for it in args))

    def cast(self, op, active, value, *after):
        source, target = op.args[0].type, op.result.type
        if op.attr in ("arith.extf", "arith.truncf"):
            return as_bits(floats(value, source), target)
        if op.attr.endswith("tofp"):
            return as_bits(signed(value, source) if op.attr == "arith.sitofp" else value, target)
        return floats(value, source).astype(np.int64) if "fpto" in op.attr else super().cast(op, active, value)

    def assembly(self, op, active, *args):
        name, *qualifiers = op.attr[0].split()[0].split(".")
        if name == "prmt":
            both, chosen = args[0] | args[1] << np.uint64(32), int(re.findall(r"\d+", op.attr[0])[-1])
            found = [(both >> 8 * (chosen >> 4 * it & 7) & 255, chosen >> 4 * it & 8) for it in range(4)]
            return sum(((byte >> 7) * 255 if is_sign else byte) << 8 * it for it, (byte, is_sign) in enumerate(found))
        if name == "fma" and (type := qualifiers[-1].removesuffix("x2")) != qualifiers[-1]:
            a, b, c = (halves([it], type) for it in args)
            low, high = as_bits(a * b + c, type)
            return low | high << np.uint64(16)
        if name != "cvt":
            return self._apply(op, name, args)
        target, source = qualifiers[-2:]
        rounded = (as_bits(floats(it, source), target.removesuffix("x2")) for it in args)
        return sum(it << np.uint64(16 * place) for place, it in enumerate(rounded))

    def copy_async(self, op, active, target, source, count):
        words = np.where(count != 0, self._read(active, *self._pointed(source, active)), 0)
        array, at = self._in_workgroup(*self._arrays, target // np.uint64(16), active, True)
        array[at] = NAN_WORD
        self._copies.append((active.copy(), self._committed.copy(), target // np.uint64(16), words))

    def instructions(self, op, active):
        if op.attr == "cp.async.commit_group;":
            self._committed += active
        elif found := re.match(r"cp.async.wait_(?:all|group (\d+))", op.attr):
            for is_pending, group, unit, words in self._copies:
                arrives = is_pending & active & (group < self._committed - int(found[1] or -1))
                array, at = self._in_workgroup(*self._arrays, unit, arrives, True)
                array[at], is_pending[arrives] = words[:, arrives], False
            self._copies = [it for it in self._copies if it[0].any()]

    def warp_assembly(self, op, active, *args):
        if (active.reshape(-1, 32).any(1) != active.reshape(-1, 32).all(1)).any():
            raise Finding("only some threads of a warp make an instruction")
        text = op.attr[0]
        if "vote" in text:
            return args[0].reshape(-1, 32).any(1).repeat(32)
        if text.startswith("wgmma.wait_group"):
            return args
        method = {"ldmatrix": self._ldmatrix, "mma": self._mma, "wgmma": self._wgmma}[text.partition(".")[0]]
        return method(text, active, *args[: op.attr[2]])

    def _ldmatrix(self, text, active, address):
        words = self._read(active, *self._in_workgroup(*self._arrays, address // np.uint64(16), active, False))
        squares = np.ascontiguousarray(words.T, np.uint32).view(np.uint16).reshape(-1, 4, 8, 8)
        squares = np.ascontiguousarray(squares.mT if ".trans" in text else squares).view(np.uint32)
        return [*squares.reshape(-1, 4, 32).swapaxes(0, 1).reshape(4, -1).astype(np.uint64)]

    def _mma(self, text, active, *args):
        type, (warp, lane) = text.split(".")[7], np.divmod(np.arange(active.size), 32)
        group, pair, number = lane // 4, lane % 4 * 2, np.arange(8)[:, None]
        left, right = np.zeros((warp[-1] + 1, 16, 16)), np.zeros((warp[-1] + 1, 16, 8))
        left[warp, group + number // 2 % 2 * 8, pair + number % 2 + number // 4 * 8] = halves(args[:4], type)
        right[warp, pair + number[:4] % 2 + number[:4] // 2 * 8, group] = halves(args[4:6], type)
        found = (left @ right)[warp, group + number[:4] // 2 * 8, pair + number[:4] % 2]
        return [*as_bits(floats(np.stack(args[6:]), "f32") + found, "f32")]

    def _described(self, descriptor, own, is_turned, type):
        """A factor of each group of four warps, with 16 terms and lines of 128 swizzled bytes."""
        fields = descriptor[::128].astype(np.int64)[:, None, None]
        start, leading, stride = (16 * (fields >> it & 2**14 - 1) for it in (0, 16, 32))
        line, term = np.ogrid[:own, :16]
        if is_turned:
            address = start + line // 64 * leading + term // 8 * stride + term % 8 * 128 + line % 64 * 2
        else:
            address = start + line // 8 * stride + line % 8 * 128 + term * 2
        address ^= (address >> 7 & 7) << 4
        ((words, _, _),) = self._arrays.values()
        found = words[address // 4 % 4, self._group[::128, None, None], address // 16]
        return floats(found >> (address % 4 * 8).astype(np.uint64), type).astype(np.float64)

    def _wgmma(self, text, active, left, right, *sums):
        type, turns = text.split(".")[6], [it == "1" for it in re.findall(r"\d+", text)[-2:]]
        left, right = (self._described(*it, type) for it in zip((left, right), (64, 2 * len(sums)), turns))
        (owner, thread), number = np.divmod(np.arange(active.size), 128), np.arange(len(sums))[:, None]
        row, column = thread // 32 * 16 + thread % 32 // 4 + number // 2 % 2 * 8, number // 4 * 8 + thread % 4 * 2
        return [*as_bits(floats(np.stack(sums), "f32") + (left @ right.mT)[owner, row, column + number % 2], "f32")]

    def subgroup_barrier(self, op, active):
        """Whatever a lane of the subgroup has touched is now the others' too."""
        if (active.reshape(-1, 32).any(1) != active.reshape(-1, 32).all(1)).any():
            raise Finding("only some threads of a subgroup reach its barrier")
        arrived, groups = active.reshape(self.groups, -1), np.arange(self.groups)[:, None]
        for _, *users in self._arrays.values():
            for it in users:
                it[(it >= 0) & arrived[groups, it]] = NOBODY

    def zero_matrix(self, op, active, zero):
        """A square of 16 is dealt to the lanes row by row."""
        return np.stack([zero] * 8)

    def load_matrix(self, op, active, memory, first, after):
        lane, ((words, writers, _),) = np.arange(active.size) % 32, self._arrays.values()
        at = self._group, (first.astype(np.int64) + lane // 2 * op.attr[0] + lane % 2)
        if (writers[at][active] != NOBODY).any():
            raise Finding("a matrix is loaded before its barrier")
        squares = halves(words[(slice(None), *at)], "f16").T.reshape(-1, 16, 16)
        return as_bits((squares.mT if op.attr[1] else squares).reshape(-1, 8).T, "f64")

    def multiply_matrices(self, op, active, *matrices):
        a, b, sums = (floats(it, "f64").T.reshape(-1, 16, 16) for it in matrices)
        return as_bits((a @ b + sums).astype(np.float32).reshape(-1, 8).T, "f64")

    def store_matrix(self, op, active, sums, memory, first):
        lane, words = np.arange(active.size) % 32, as_bits(floats(sums, "f64"), "f32")
        for half in range(2):
            unit = first + (lane // 2 * op.attr + lane % 2 * 2 + half).astype(np.uint64)
            array, at = self._in_workgroup(memory, unit, active, True)
            array[at] = words[4 * half : 4 * half + 4, active]

    def wrapped(self, value, type):
        return value if "mma_matrix" in type else super().wrapped(value, type)

    def amd_matrix(self, op, active, a, b, sums):
        (wave, lane), type = np.divmod(np.arange(active.size), 256 // len(sums)), re.search(r"b?f\d+", op.attr[1])[0]
        group, line, number, depth = lane // 16, lane % 16, np.arange(len(sums))[:, None], 4 if type == "f32" else 16
        factors = np.zeros((2, wave[-1] + 1, 16, depth))
        for factor, words in zip(factors, (a, b)):
            held = floats(words, type)[None] if type == "f32" else halves(words, type)
            at = wave, line, (group * len(held) + np.arange(len(held))[:, None]) % depth
            factor[at] = held
            if not np.array_equal(factor[at][:, active], held[:, active], equal_nan=True):
                raise Finding("lanes that must hold the same terms do not")
        row = 2 * number + group if len(held) == 16 else group * len(sums) + number
        return as_bits(floats(sums, "f32") + (factors[0] @ factors[1].mT)[wave, row, line], "f32")


def bytes_of(memory):
    """A CPU gives the status of faults as an address."""
    is_status = isinstance(memory, int)
    return np.frombuffer((ctypes.c_char * STATUS_BYTES).from_address(memory) if is_status else memory, np.uint8)


class Simulated(Operators):
    """Operators on the host's arrays, which a target's kernels work out in the simulator."""

    def __init__(self, target, source=None):
        super().__init__(source or Compiler())
        self.target, self.kernels = parse_target(target), []

    def ready(self, planned, device, launcher):
        variant = variant_of(planned, lambda it: (Scheduled(it, self._source, [self.target]).alternative(),))
        commands = fixed_commands(variant, len(planned.inputs), device)
        return commands.on(self, {it: it[0][0] for it in commands.wanted}, None)

    def __getattr__(self, name):
        """As a launcher, it is the CPU in all but `named_sequence`."""
        return getattr(get_device("cpu"), name)

    def named_sequence(self, commands, names):
        return functools.partial(self._play_all, commands)

    def _play_all(self, commands, memories):
        for kernel, bindings, numbers in commands:
            self.kernels.append(kernel)
            self.launch(kernel, [bytes_of(memories[number])[at:] for number, at in bindings], numbers)

    def launch(self, kernel, buffers, numbers):
        simulate(dispatches_of(kernel, self.target), kernel.schedule.threads, buffers, numbers, Computing)
