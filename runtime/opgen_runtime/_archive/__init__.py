"""A bundle's file and its programs. docs/formats.md describes the file. Nothing here plans a call."""

from .cases import POSITION, Filling, Samples, StoredCase, StoredCases, cases_members
from .file import (
    FORMAT,
    MANIFEST,
    MANIFEST_CHECKSUM,
    MAX_BUNDLE_BYTES,
    MAX_JSON_BYTES,
    MAX_MODULE_BYTES,
    WEIGHTS,
    BundleFile,
    checksum,
    device_for,
    module_member,
    seal,
    target_stem,
    usable_targets,
)
from .programs import Programs, StoredProgram, signature_member, steps_member

__all__ = [
    "FORMAT",
    "MANIFEST",
    "MANIFEST_CHECKSUM",
    "MAX_BUNDLE_BYTES",
    "MAX_JSON_BYTES",
    "MAX_MODULE_BYTES",
    "POSITION",
    "WEIGHTS",
    "BundleFile",
    "Filling",
    "Programs",
    "Samples",
    "StoredCase",
    "StoredCases",
    "StoredProgram",
    "cases_members",
    "checksum",
    "device_for",
    "module_member",
    "seal",
    "signature_member",
    "steps_member",
    "target_stem",
    "usable_targets",
]
