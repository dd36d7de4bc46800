"""Names what is installed, for messages. No patch decides anything by it."""

import runpy
import sys

from ..version import __version__
from .lookup import find_spec

_INFO = "megatron.core.package_info"


def megatron_release() -> str:
    # Megatron may be half imported, or a checkout with no package metadata.
    if _INFO in sys.modules:
        info = vars(sys.modules[_INFO])
    else:
        path = getattr(find_spec(_INFO), "origin", None)
        info = runpy.run_path(path) if path else {}
    # After the + is the commit of whatever repository holds the files, which may differ by host.
    return f"megatron-core {info.get('__version__', '(version unknown)').partition('+')[0]}"


def versions() -> str:
    return f"mega_adapt {__version__} on {megatron_release()}"


def installed_stack() -> str:
    if find_spec("transformer_engine"):
        return "with Transformer Engine (the TE stack)"
    return "without Transformer Engine (the pip stack)"
