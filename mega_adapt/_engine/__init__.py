"""Applies patches and reports on them. It knows modules and functions, and no tensor."""

from .deferred import deferred_imports
from .patch import Patch, PatchError, Setting
from .process import feature_named
from .record import Feature, NotNeeded, Record

__all__ = [
    "Feature",
    "NotNeeded",
    "Patch",
    "PatchError",
    "Record",
    "Setting",
    "deferred_imports",
    "feature_named",
]
