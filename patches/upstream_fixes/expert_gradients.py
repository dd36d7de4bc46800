"""An expert's gradients are reduced over the ranks that hold that expert, and over no others.

Every release marks a sequential expert's second bias for a sum over the tensor-parallel group,
whose ranks hold other experts, or have been summed already. Releases to 0.18 also reduce the
experts with the dense weights whenever there is no expert parallelism, though the two may have
different tensor-parallel sizes.
"""

from collections.abc import Callable
from typing import Any

from ..._engine import Record


def marking_the_experts(original: Callable[..., None], record: Record) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        config = self.config
        size = config.expert_tensor_parallel_size
        is_split_otherwise = size != config.tensor_model_parallel_size
        if (is_split_otherwise or config.expert_model_parallel_size > 1) and record.takes():
            for parameter in self.experts.parameters():
                parameter.allreduce = False  # which means the experts' data-parallel group
                if size == 1:
                    parameter.sequence_parallel = False
        if size == 1 and config.add_bias_linear and record.takes():
            for expert in getattr(self.experts, "local_experts", ()):
                # Else a collective of one rank returns a view, to which the bias cannot be added.
                if hasattr(expert.linear_fc2, "explicit_expert_comm"):
                    expert.linear_fc2.explicit_expert_comm = True

    return __init__
