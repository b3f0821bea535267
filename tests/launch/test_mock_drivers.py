"""Both launchers on stand-ins for CUDA's driver and HIP's runtime, each installed under its versioned name only."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("mock_drivers")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.parametrize(
    ("kind", "name"), [("cuda", "libcuda.so.1"), ("rocm", "libamdhip64.so.7")], ids=["nvidia", "amd"]
)
def test_the_launchers_on_a_mock(tmp_path, kind, name):
    options = ["-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}", *["-DHIP"] * (kind == "rocm")]
    subprocess.run(["cc", *options, FOLDER / "driver.c", "-o", tmp_path / name, "-ldl"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "MOCK_KIND": kind, "MOCK_LIBRARY": name}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", FOLDER / "scenarios.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
