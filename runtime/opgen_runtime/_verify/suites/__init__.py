"""The named suites. Each is a module with `checks(kind)`, where `kind` is cpu, cuda, rocm or vulkan."""

import importlib
import shlex

from ..._errors import check_choice
from ..runner import Check

SUITES = (
    "quick",
    "types",
    "softmax",
    "prelu",
    "soft-margin-loss",
    "reduce-extreme",
    "giant",
    "transform",
    "large-index",
    "top-k",
    "cumsum",
    "layer-norm",
    "cross-entropy",
    "attention",
    "conv",
    "products",
)


def suite_checks(name: str, kind: str) -> list[Check]:
    """The checks of a suite, each with the flags that select it alone."""
    name = check_choice("suite", name.lower().replace("_", "-"), SUITES)
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    return [
        check._replace(flags=check.flags or shlex.join(["--suite", name, "--only", check.name]))
        for check in module.checks(kind)
    ]
