"""A file or folder per feature. Only this package knows Megatron's names.

Each feature's table loads at `import mega_adapt`, so it imports neither torch nor Megatron.
"""

from .._engine import Feature
from . import layers, te_compat
from .attention import ATTENTION
from .aux_losses import AUX_LOSSES
from .compare import COMPARE
from .cpu import CPU
from .fp8 import FP8
from .grad_buckets import GRAD_BUCKETS
from .head import HEAD
from .lora import LORA
from .losses import LOSSES
from .moe import MOE
from .optimizer import OPTIMIZER
from .parallel_state import PARALLEL_STATE
from .pipeline_layers import PIPELINE_LAYERS
from .recompute import RECOMPUTE
from .rl import RL
from .sequence_parallel import SEQUENCE_PARALLEL
from .startup import STARTUP
from .te_compat.trainer_imports import Finder
from .upstream_fixes import UPSTREAM_FIXES

LAYERS = Feature(
    "layers",
    swaps=True,
    patches=(*layers.PATCHES, *te_compat.PATCHES),
    finder=Finder(),
    quiets=("Apex is not installed. Falling back to Torch Norm",),
)
FEATURES = (
    LOSSES,
    HEAD,
    GRAD_BUCKETS,
    ATTENTION,
    OPTIMIZER,
    LAYERS,
    MOE,
    RECOMPUTE,  # ahead of upstream_fixes, which decides whether there is a checkpoint at all
    LORA,
    PIPELINE_LAYERS,
    SEQUENCE_PARALLEL,
    AUX_LOSSES,
    PARALLEL_STATE,
    UPSTREAM_FIXES,
    FP8,  # after the other patches of te_checkpoint, which it then never calls
    RL,
    CPU,
    COMPARE,
    STARTUP,
)
