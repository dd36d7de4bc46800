"""Names the Megatron release in messages. No patch decides anything by it."""

import runpy
import sys

from ..._engine.lookup import find_spec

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
