"""The launcher declares CUDA's functions, constants and structures itself. They agree with the toolkit's header."""

import re

import pytest
from from_c import FOLDER, needs, run

RUNTIME = FOLDER.parents[1] / "opgen/_c/runtime"
CONSTANTS = {
    "DRIVER_OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
    "DRIVER_NOT_FOUND": "CUDA_ERROR_NOT_FOUND",
    "CAPTURE_MODE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "STREAM_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
    "HOST_PORTABLE_AND_MAPPED": "CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP",
    "PROGRAMMATIC_STREAM_SERIALIZATION": "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
    "MAX_DYNAMIC_SHARED_BYTES": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "CAPABILITY_MAJOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
    "CAPABILITY_MINOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    "MOST_SHARED_BYTES_OF_A_BLOCK": "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
}
FIELDS = {"block": "blockDimX", "shared_bytes": "sharedMemBytes", "stream": "hStream", "count": "numAttrs"}
# The second macro has the header declare each function under the name that the driver exports.
CHECKS = """
#include <cstddef>
#include <cstdint>
#include <type_traits>
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
typedef uintptr_t Memory;
{own}
template <class A, class B> constexpr bool alike() {{
  if constexpr (std::is_same_v<A, void *>) return std::is_pointer_v<B>;
  else if constexpr (std::is_same_v<A, const void *>) return std::is_pointer_v<B>;
  else if constexpr (std::is_pointer_v<A>) return alike<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  else return sizeof(A) == sizeof(B);
}}
template <class... A, class... B> constexpr bool agree(int (*)(A...), CUresult (*)(B...)) {{
  return (alike<A, B>() && ...);
}}
#define OWN(name, parameters) static_assert(agree((int(*) parameters) nullptr, name), #name);
#define SHARED(name, cuda, hip, parameters) OWN(cuda, parameters)
DRIVER_FUNCTIONS(SHARED)
CUDA_FUNCTIONS(OWN)
"""


@needs("nvcc")
@pytest.mark.no_compile
def test_cudas_declarations(tmp_path):
    text = "".join((RUNTIME / it).read_text() for it in ("streams.h", "streams.c", "cuda.c"))
    own = re.findall(r"#define \w+_FUNCTIONS(?:.*\\\n)*.*|^enum .*|typedef struct \{[^}]*\} LaunchConfig;", text, re.M)
    facts = [f"int({ours}) == int({theirs})" for ours, theirs in CONSTANTS.items()]
    facts += [f"offsetof(LaunchConfig, {it}) == offsetof(CUlaunchConfig, {FIELDS[it]})" for it in FIELDS]
    source = CHECKS.format(own="\n".join(own)) + "".join(f"static_assert({it});\n" for it in facts)
    (tmp_path / "checks.cpp").write_text(source)
    run("nvcc", "-std=c++17", "-c", tmp_path / "checks.cpp", "-o", tmp_path / "checks.o")
