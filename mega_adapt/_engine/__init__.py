"""Applies patches and reports on them. It knows modules and functions, and no tensor."""

from .deferred import deferred_imports
from .patch import Feature, Patch, PatchError
from .record import Record
from .settings import Setting

__all__ = ["Feature", "Patch", "PatchError", "Record", "Setting", "deferred_imports"]
