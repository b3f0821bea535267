"""Running part of a test where it cannot disturb later ones."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest


def with_jax(function):
    """Some seconds after JAX has used a GPU, a thread of its own waits for its streams, and so spoils any capture."""
    pytest.importorskip("jax")
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
        process.submit(function).result(timeout=300)
