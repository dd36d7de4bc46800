"""Makes megatron-core train faster. Import it above your Megatron imports."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import patches as _patches
from ._engine.applying import configure, register_patch
from ._engine.applying import start as _start
from ._engine.patch import PatchError
from ._engine.report import status
from ._engine.stock import stock
from ._workers.on_ray import follow_verl_to_its_workers as _follow_verl_to_its_workers
from ._workers.on_ray import ray_runtime_env
from .version import __version__ as __version__

if _TYPE_CHECKING:
    from . import ops as ops

__all__ = ["PatchError", "configure", "ray_runtime_env", "register_patch", "status", "stock"]


def __getattr__(name: str) -> object:
    if name == "ops":  # on first use, since it loads torch
        return _importlib.import_module(".ops", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_start(_patches.FEATURES)
_follow_verl_to_its_workers()
