"""Runs a GPU kernel's operations in NumPy, all threads in step, to find stray accesses and races without a GPU.

Integers are exact. Floats are not computed, since no address or barrier hangs on their values.
`computing.py` adds them.
"""

import functools
import re
from unittest import mock

import numpy as np

from opgen._codegen import scheduled
from opgen_runtime._arrays import DTYPES

NOBODY, SEVERAL = -1, -2
# A pointer has the number of its binding above this bit.
BINDING_BIT = 40
WITHOUT_ACCESS = ("prefetch", "await_earlier_kernels", "exit_unless_zero", "cuda_assertion", "rocm_assertion")
RELATIONS = {"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal}
ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.floor_divide,
    "rem": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
}


class Finding(AssertionError):
    pass


def dispatches_of(kernel, target):
    """The operations of each dispatch, as the templates would get them."""
    with mock.patch.object(scheduled, "render", lambda _, dispatches, **others: dispatches):
        return [it.operations for it in scheduled.scheduled_form(kernel, target)]


@functools.cache
def bits_of(type):
    """Of a scalar, or of the scalars in a vector or a memref."""
    return 64 if type == "index" else int(re.search(r"[if](\d+)", type)[1])


def signed(value, type):
    return (value << np.uint64(64 - bits_of(type))).view(np.int64) >> 64 - bits_of(type)


class Workgroups:
    """A value has 64 bits for each thread of each workgroup, and a vector a leading axis for its lanes."""

    def __init__(self, groups, threads, buffers, words):
        self._group, self._thread = np.divmod(np.arange(groups * threads), threads)
        self.groups, self.buffers, self.words = groups, buffers, [0, *words]
        self.values = {}
        # For each array in workgroup memory: its contents, and who has written and read each place since a barrier.
        self._arrays = {}

    def run(self, operations, active):
        for op in operations:
            args = [self.values.get(it) for it in op.args]  # A barrier's token has no value.
            if op.macro in ("loop", "when"):
                self.values.update(zip(op.results, getattr(self, op.macro)(op, active, *args)))
            elif op.macro not in WITHOUT_ACCESS:
                value = getattr(self, op.macro, self.float_operation)(op, active, *args)
                if op.results:
                    self.values[op.result] = self.wrapped(value, op.result.type)

    def wrapped(self, value, type):
        if not isinstance(value, np.ndarray):
            return value
        return value.astype(np.uint64) & np.uint64(2 ** bits_of(type) - 1)

    def uniform(self, number):
        return np.full(self._thread.size, number % 2**64, np.uint64)

    def block(self, op, active, before):
        self.run(op.body, active)
        return [np.where(active, self.values[it], old) for it, old in zip(op.yields, before)]

    def when(self, op, active, condition, *otherwise):
        active = active & (condition != 0)
        return self.block(op, active, otherwise) if active.any() else otherwise

    def loop(self, op, active, counter, stop, step, *carried):
        type = op.args[0].type
        while (active := active & (signed(counter, type) < signed(stop, type))).any():
            self.values.update(zip(op.block_args, [counter, *carried]))
            carried, counter = self.block(op, active, carried), counter + step
        return carried

    def float_operation(self, op, active, first, *others):
        assert op.macro in ("assembly", "intrinsic", "uncontracted"), f"{op.macro} is not simulated"
        return first

    def constant(self, op, active):
        return self.uniform(op.attr == "true" if op.result.type[0] == "f" or op.result.type == "i1" else int(op.attr))

    def thread(self, op, active):
        return self._thread

    def group(self, op, active):
        return self._group

    def push_constant(self, op, active):
        return self.uniform(self.words[op.attr[0]])

    def arithmetic(self, op, active, *args):
        if "f" in op.result.type:
            return args[0]
        name, sign = re.fullmatch(rf"arith\.({'|'.join(ARITHMETIC)})([su]?)i?", op.attr).groups()
        return ARITHMETIC[name](*(signed(it, op.result.type) if sign == "s" else it for it in args))

    def high_product(self, op, active, a, b):
        return a * b >> np.uint64(32)

    def compare(self, op, active, *args):
        is_signed = op.attr.startswith("arith.cmpi s")
        return RELATIONS.get(op.attr[-2:], np.not_equal)(
            *(signed(it, op.args[0].type) if is_signed else it for it in args)
        )

    def select(self, op, active, condition, if_true, if_false):
        return np.where(condition != 0, if_true, if_false)

    def cast(self, op, active, value, *after):
        return signed(value, op.args[0].type) if op.attr == "arith.extsi" else value

    def index(self, op, active, value):
        return value

    def index_further(self, op, active, value):
        return value + np.uint64(op.attr)

    def vector(self, op, active, *lanes):
        return np.stack(lanes)

    def slice(self, op, active, vector):
        return vector[op.attr[0]]

    def field(self, op, active, words):
        return words[op.attr]

    def shuffle(self, op, active, value, distance):
        partner = np.arange(value.size) ^ distance.astype(np.int64)
        if not active[partner[active]].all():
            raise Finding("a thread shuffles with one that is elsewhere")
        return value[np.where(active, partner, 0)]

    def barrier(self, op, active):
        arrived = active.reshape(self.groups, -1)
        if (arrived.any(1) != arrived.all(1)).any():
            raise Finding("only some threads of a workgroup reach a barrier")
        for _, writers, readers in self._arrays.values():
            writers[arrived[:, 0]] = readers[arrived[:, 0]] = NOBODY

    def binding(self, op, active):
        return op.attr.binding

    def pointer(self, op, active, binding):
        return self.uniform(binding << BINDING_BIT if isinstance(binding, int) else 0)

    def shared(self, op, active):
        shape = self.groups, int(re.search(r"\d+", op.result.type)[0])
        lanes = map(int, re.findall(r"vector<(\d+)", op.result.type))
        self._arrays[op.result] = np.zeros((*lanes, *shape), np.uint64), np.full(shape, NOBODY), np.full(shape, NOBODY)
        return op.result

    def _in_workgroup(self, name, index, active, writes):
        """The array and the places of the active threads."""
        (contents, writers, readers), thread = self._arrays[name], self._thread[active]
        if (index[active] >= contents.shape[-1]).any():
            raise Finding(f"an access leaves {name.type}")
        at, own = (self._group[active], index[active].astype(np.int64)), writers if writes else readers
        earlier = own[at]
        own[at] = np.where((earlier == NOBODY) | (earlier == thread), thread, SEVERAL)
        own[tuple(it[own[at] != thread] for it in at)] = SEVERAL
        for others in (writers, readers) if writes else (writers,):
            if ((others[at] != NOBODY) & (others[at] != thread)).any():
                raise Finding(f"threads race for {name.type}")
        return contents, (..., *at)

    def _in_buffer(self, binding, start, active, bits, lanes):
        """The buffer as words, and the places of each lane of the active threads. `start` counts bytes."""
        buffer, size = self.buffers[binding], bits // 8
        if (start[active] % np.uint64(size * lanes)).any():
            raise Finding(f"an access to binding {binding} is not aligned")
        if (end := int(start[active].max()) + size * lanes) > buffer.size:
            raise Finding(f"an access to binding {binding} ends {end - buffer.size} bytes past it")
        words = buffer[: buffer.size // size * size].view(f"u{size}")
        return words, start[active].astype(np.int64) // size + np.arange(lanes)[:, None]

    def _placed(self, memory, type, index, active, writes):
        if not isinstance(memory, int):
            return self._in_workgroup(memory, index, active, writes)
        lanes = int(type.partition("<")[2].partition("x")[0] or 1)
        words, at = self._in_buffer(memory, index * np.uint64(lanes * bits_of(type) // 8), active, bits_of(type), lanes)
        return words, at if lanes > 1 else at[0]

    def _read(self, active, array, at):
        values = np.zeros((*array[at].shape[:-1], active.size), np.uint64)
        values[..., active] = array[at]
        return values

    def load(self, op, active, memory, index, *after):
        return self._read(active, *self._placed(memory, op.result.type, index, active, False))

    def store(self, op, active, value, memory, index):
        array, at = self._placed(memory, op.args[0].type, index, active, True)
        array[at] = value[..., active]

    def _pointed(self, address, active):
        return self._in_buffer(
            int(address[active][0]) >> BINDING_BIT, address % np.uint64(2**BINDING_BIT), active, 32, 4
        )

    def hinted_load(self, op, active, address):
        return self._read(active, *self._pointed(address, active))

    def hinted_store(self, op, active, address, *words):
        array, at = self._pointed(address, active)
        array[at] = np.stack(words)[:, active]

    def _accumulate(self, active, address, values, dtype):
        binding, words = int(address[active][0]) >> BINDING_BIT, np.stack(values, 1)[active]
        terms = np.ascontiguousarray(words, f"u{max(dtype.itemsize, 4 * (len(values) > 1))}").view(dtype).T
        array, at = self._in_buffer(
            binding, address % np.uint64(2**BINDING_BIT), active, 8 * dtype.itemsize, len(terms)
        )
        np.add.at(array.view(dtype), at, terms)

    def cuda_accumulate(self, op, active, address, *values):
        self._accumulate(active, address, values, DTYPES[op.attr])

    def llvm_accumulate(self, op, active, address, value):
        self._accumulate(active, address, [value], DTYPES[op.attr[0]])

    def vulkan_accumulate(self, op, active, memory, index, value):
        array, at = self._placed(memory, op.args[2].type, index, active, True)
        np.add.at(array, at, value[active].astype(array.dtype))

    def copy_async(self, op, active, target, source, count):
        """It counts as written at once, which misses only a wait that is too short."""
        self._pointed(source, active)
        self._in_workgroup(*self._arrays, target // np.uint64(16), active, True)

    def warp_assembly(self, op, active, *args):
        if op.attr[0].startswith("ldmatrix"):
            self._in_workgroup(*self._arrays, args[0] // np.uint64(16), active, False)
        return self.uniform(1) if "vote" in op.attr[0] else [self.uniform(0)] * 128

    def broadcast(self, op, active, value):
        return np.stack([value] * int(re.search(r"\d+", op.result.type)[0]))

    def amd_matrix(self, op, active, a, b, sums):
        return sums

    def instructions(self, op, active):
        pass

    def atomic_add(self, op, active, memory, value, after):
        counts, totals = np.cumsum(active.reshape(self.groups, -1), 1, np.uint64), self._arrays[memory][0]
        earlier = totals + counts - np.uint64(1)
        totals += counts[:, -1:]
        return earlier.ravel()


def simulate(dispatches, threads, buffers, numbers, kind=Workgroups):
    """Raises a `Finding`. `numbers` are those of the module's `main`."""
    for operations, groups in zip(dispatches, numbers):
        machine = kind(groups, threads, buffers, numbers[len(dispatches) + 1 :])
        with np.errstate(all="ignore"):
            machine.run(operations, np.ones(groups * threads, bool))
