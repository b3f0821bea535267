"""The runtime's arithmetic, its unpacking and its patch of SPIR-V, each against what Python does."""

import ctypes
import itertools
import math
import os
import random
import re
import struct
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
from from_c import FOLDER, need_vulkans_headers, needs, run

import opgen._c
import opgen_runtime
from opgen._c.numbers import Numbers
from opgen._c.tables import Tables
from opgen_runtime._arrays import DTYPES, is_float
from opgen_runtime._devices import kernels_in
from opgen_runtime._devices.spirv import preserving_subnormals
from opgen_runtime._extents import OPERATIONS, REAL_FUNCTIONS, evaluator
from opgen_runtime._program import ScalarOperand, scalar_encoder

pytestmark = [needs("cc"), pytest.mark.slow]

RUNTIME = Path(opgen._c.__file__).with_name("runtime")
INTEGERS = [0, 1, -1, 2, 3, -7, 126, 127, 257, 65520, 2**24 + 1, 2**32, -(2**48) - 1, 2**52 + 1]
ON_WHOLE_NUMBERS = ("floor_divide", "bit_length", "two_to_the", "isqrt")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Its expressions are every operation on whole and real operands, and each type's bits of a number."""
    need_vulkans_headers()
    tables = Tables()
    numbers = Numbers(tables)
    a, b = numbers.extent(0), numbers.extent(1)
    wholes = [a, b, numbers.product([a, 2**70 + 1])]
    reals = [
        numbers.apply("divide", a, b),
        numbers.apply("multiply", a, 2.0**-30),
        numbers.apply("divide", b, 2.0**135),
    ]
    expressions = [
        numbers.apply(op, *operands)
        for op, (count, _) in OPERATIONS.items()
        for operands in itertools.product(wholes + reals * (op not in ON_WHOLE_NUMBERS), repeat=count)
        if wholes[2] not in operands or (op != "divide" and not set(operands) & set(reals))
    ]
    places = {numbers.place(it): it for it in expressions}
    scalars = [ScalarOperand(name, it) for name, dtype in DTYPES.items() for it in [a] + reals * is_float(dtype)]
    words = [(it, numbers.words(it)) for it in scalars]
    folder = tmp_path_factory.mktemp("parts")
    table = f"static const Expression expressions[] = {{{''.join(tables['expressions'].lines())}}};"
    text = f'#include "parts.c"\n{table}\nconst Bundle og_bundle = {{.expressions = expressions}};\n'
    (folder / "main.c").write_text(text)
    flags = [
        "-shared",
        "-fPIC",
        "-iquote",
        RUNTIME,
        "-iquote",
        FOLDER,
        "-fsanitize=undefined",
        "-fsanitize-undefined-trap-on-error",
    ]
    run("cc", *flags, folder / "main.c", "-o", folder / "parts.so", "-lm")
    return types.SimpleNamespace(c=ctypes.CDLL(folder / "parts.so"), expressions=places, words=words)


def evaluate(parts, place, extents):
    whole, real = ctypes.create_string_buffer(16), ctypes.c_double()
    kind = parts.c.evaluate(place, (ctypes.c_int64 * 2)(*extents), whole, ctypes.byref(real))
    return [int.from_bytes(whole.raw, "little", signed=True), real.value, None][kind]


def test_every_operation_gives_pythons_value(parts):
    for extents in itertools.product(INTEGERS, repeat=2):
        value = evaluator(dict(enumerate(extents)))
        for place, it in parts.expressions.items():
            got, wanted = evaluate(parts, place, extents), value(it)
            if got is None:
                assert abs(wanted) >= 2**126.9, (it.op, extents)
            elif it.op in (*REAL_FUNCTIONS, "power") and math.isfinite(wanted):
                assert abs(got - wanted) <= 2 * math.ulp(wanted), (it.op, extents)
            else:
                assert repr(got) == repr(wanted if isinstance(wanted, float) else int(wanted)), (it.op, extents)


@pytest.mark.filterwarnings("ignore:overflow")
def test_scalars_have_pythons_bits(parts):
    draw = random.Random(0)
    pairs = [(draw.randrange(-(2**bits), 2**bits), 2 ** draw.randrange(40)) for bits in range(1, 46) for _ in range(40)]
    for extents in [*pairs, *((a, b) for a in INTEGERS for b in INTEGERS if a or b)]:
        value = evaluator(dict(enumerate(extents)))
        for scalar, places in parts.words:
            own = value(scalar.value)
            own = own if is_float(DTYPES[scalar.dtype]) else np.int64(own).astype(DTYPES[scalar.dtype])
            wanted = [it % 2**32 for it in scalar_encoder((scalar.dtype,))([own])]
            assert [evaluate(parts, it, extents) % 2**32 for it in places] == wanted, (scalar.dtype, own)


@pytest.mark.parametrize("level, strategy", [(0, 0), (1, 0), (9, 0), (9, zlib.Z_FIXED), (9, zlib.Z_HUFFMAN_ONLY)])
def test_every_kind_of_deflated_block_is_unpacked(parts, level, strategy):
    noise, text = random.Random(0).randbytes(70_000), b"".join(it.read_bytes() for it in sorted(RUNTIME.iterdir()))
    for data in b"a", bytes(100_000), text, text[:9999] + noise + noise[-32_000:] + text:
        packer = zlib.compressobj(level, wbits=-15, strategy=strategy)
        packed, out = packer.compress(data) + packer.flush(), ctypes.create_string_buffer(len(data))
        parts.c.unpack(packed, len(packed), len(data), out)
        assert out.raw == data


def test_spirv_is_asked_to_keep_subnormals_as_python_asks_it(parts, tmp_path):
    def instructions(code):
        """Without the debugging text, whose room Python takes."""
        at, found = 20, []
        while at < len(code):
            opcode, words = struct.unpack_from("<2H", code, at)
            found += [code[at : at + 4 * words]] * (opcode not in (4, 5))
            at += 4 * words
        return found

    program = opgen.export(lambda x: x * x, (np.ones(5, np.float32),))
    (stored,) = opgen_runtime.load(
        opgen.save({"f": program}, tmp_path / "f.opgen", ["cpu", "vulkan:nvidia"])
    ).programs.values()
    module = stored.program_on(stored.file.targets[1]).variants[0].steps[0].alternatives[0].module
    code = kernels_in(stored.file.module(module), 1)[0].image
    for widths in (), (32,), (16, 32, 64):
        out = ctypes.create_string_buffer(len(code) + 100)
        words = parts.c.with_subnormals(code, ctypes.c_size_t(len(code) // 4), sum(widths), out)
        assert sorted(instructions(out.raw[: 4 * words])) == sorted(instructions(preserving_subnormals(code, widths)))
        opcodes = (
            [it[:2] for it in instructions(each)]
            for each in (out.raw[: 4 * words], preserving_subnormals(code, widths))
        )
        assert next(opcodes) == next(opcodes)


VENDORS = {
    "nvidia": ("cuda.c", "cuda.h", "/usr/local/cuda/include", "-D__CUDA_API_VERSION_INTERNAL"),
    "amd": ("hip.c", "hip/hip_runtime_api.h", "/opt/rocm/include", "-D__HIP_PLATFORM_AMD__"),
}


@needs("c++")
@pytest.mark.parametrize("vendor", VENDORS)
def test_the_drivers_functions_are_declared_as_in_the_vendors_header(vendor, tmp_path):
    """Each parameter has the size that the vendor gives it, and so has what it points to, unless that is opaque."""
    source, header, folder, flag = VENDORS[vendor]
    folders = [folder, "/usr/include", *os.environ.get("CPATH", "").split(":")]
    if not (
        found := [it for it in folders if Path(it, header).exists() and (it, vendor) != ("/usr/include", "nvidia")]
    ):
        pytest.skip(f"{header} is not installed")
    text = ((RUNTIME / "streams.h").read_text() + (RUNTIME / source).read_text()).replace("\\\n", "")
    declared = re.findall(
        rf"F\((?:\w+, )*({'cu' if vendor == 'nvidia' else 'hip'}[A-Z]\w+),(?:\s*hip\w+,)?\s*(\([^()]*\))\)", text
    )
    assert len(declared) > 30
    checks = "".join(f'static_assert(alike({name}, (int (*){own})0), "{name}");\n' for name, own in declared)
    (tmp_path / "check.cpp").write_text(f"""
        #include <{header}>
        #include <stdint.h>
        #include <type_traits>
        using Memory = uintptr_t;
        using LaunchConfig = void;
        using Properties = void;
        template <class T, class = void> constexpr int size = 0;
        template <class T> constexpr int size<T, std::enable_if_t<std::is_scalar_v<T>>> = sizeof(T);
        template <class A, class B, int a = size<std::remove_pointer_t<A>>, int b = size<std::remove_pointer_t<B>>>
        constexpr bool fits = sizeof(A) == sizeof(B) && (!a || !b || a == b);
        template <class R, class... A, class... B, std::enable_if_t<sizeof...(A) == sizeof...(B), int> = 0>
        constexpr bool alike(R (*)(A...), int (*)(B...)) {{ return (fits<A, B> && ...); }}
        {checks}""")
    run(
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-w",
        f"-I{found[0]}",
        flag,
        "-D__HIP_DISABLE_CPP_FUNCTIONS__",
        tmp_path / "check.cpp",
    )
