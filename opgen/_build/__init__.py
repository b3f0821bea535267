"""Building bundles: recipe -> sample calls -> kernels for each target -> modules -> zip."""

from .building import build, build_recipe, check_output, export_named, program_jobs, save, select
from .exporting import export
from .processes import worker_processes
from .recipe import BuildItem, Recipe, blaming, read_recipe, read_targets
from .recording import record

__all__ = [
    "BuildItem",
    "Recipe",
    "blaming",
    "build",
    "build_recipe",
    "check_output",
    "export",
    "export_named",
    "program_jobs",
    "read_recipe",
    "read_targets",
    "record",
    "save",
    "select",
    "worker_processes",
]
