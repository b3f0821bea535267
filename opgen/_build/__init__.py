"""Building bundles: recipe -> sample calls -> kernels for each target -> modules -> zip."""

from .building import EVERY_VENDOR, build, build_recipe, check_output, export_named, program_jobs, save, select
from .exporting import export, export_files, is_model_file
from .processes import worker_processes
from .recipe import BuildItem, Recipe, blaming, read_recipe, read_targets
from .recording import record

__all__ = [
    "EVERY_VENDOR",
    "BuildItem",
    "Recipe",
    "blaming",
    "build",
    "build_recipe",
    "check_output",
    "export",
    "export_files",
    "export_named",
    "is_model_file",
    "program_jobs",
    "read_recipe",
    "read_targets",
    "record",
    "save",
    "select",
    "worker_processes",
]
