"""Front ends for oneDNN's and MIOpen's own test commands. Each turns upstream's text into cases."""

from .batch import Batch
from .benchdnn import FAILURES, run_batch
from .miopen import run_command
from .miopen_flags import parse_command, usage
from .selection import Selection
from .sources import Found
from .words import Splicer, Word

__all__ = [
    "FAILURES",
    "Batch",
    "Found",
    "Selection",
    "Splicer",
    "Word",
    "parse_command",
    "run_batch",
    "run_command",
    "usage",
]
