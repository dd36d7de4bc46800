"""The `rl` feature: our log-probs and entropy behind the RL frameworks' own functions."""

from collections.abc import Callable
from typing import Any

from ..._engine import Feature, Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import for_nemo_rl as _nemo_rl
    from . import for_slime as _slime
    from . import for_swift as _swift
    from . import for_verl as _verl

_MEGATRONS_LOSS = "megatron.core.tensor_parallel:vocab_parallel_cross_entropy"
_VERL = "verl.utils.megatron.tensor_parallel"
_VERL_ENTROPY = f"{_VERL}:_VocabParallelEntropy.forward"
_VERL_KERNELS = "verl.utils.kernel.kernels"
_NEMO_RL = "nemo_rl.distributed.model_utils"
_SLIME = "slime.utils.ppo_utils"
_SWIFT = "swift.megatron.trainers.vocab_parallel_utils"


def _patch(
    target: str, wrapper: Callable[..., Any], read: dict[str, str], calls: tuple[str, ...] = ()
) -> Patch:
    """`read` has the fingerprint of each version that the wrapper suits, and its releases."""
    home, name = target.split(":")
    versions: dict[str, Any] = {"fingerprints": (*read,), "calls": calls}
    return Patch(name, (home,), wrapper, "watch", apart=True, together=("tp",), **versions)


RL = Feature(
    "rl",
    swaps=True,
    patches=(
        _patch(
            f"{_VERL}:vocab_parallel_log_probs_from_logits",
            _verl.log_probs,
            {"9dea47cf": "0.7.0 to 0.9.1"},
            calls=(_MEGATRONS_LOSS,),
        ),
        _patch(
            f"{_VERL}:vocab_parallel_entropy",
            _verl.entropy,
            {"50ac7654": "0.7.0 to 0.9.1"},
            calls=(_VERL_ENTROPY,),
        ),
        _patch(
            f"{_VERL}:vocab_parallel_entropy_with_chunking",
            _verl.chunked_entropy,
            {"7d1aef39": "0.9.0 to 0.9.1"},
            calls=(_VERL_ENTROPY,),
        ),
        _patch(
            "verl.workers.engine.megatron.transformer_impl"
            ":MegatronEngineWithLMHead._lm_head_logits_processor",
            _verl.logits_processor,
            {"00e1e4a3": "0.9.0 to 0.9.1"},
            calls=(
                f"{_VERL}:vocab_parallel_log_probs_from_logits",
                f"{_VERL}:vocab_parallel_entropy",
                f"{_VERL}:vocab_parallel_entropy_with_chunking",
                _VERL_ENTROPY,
                _MEGATRONS_LOSS,
            ),
        ),
        _patch(
            "verl.utils.kernel.linear_cross_entropy:linear_cross_entropy",
            _verl.fused_head,
            {"34555a1f": "0.7.1 to 0.9.1"},
            calls=(
                f"{_VERL_KERNELS}:efficient_entropy_forward",
                f"{_VERL_KERNELS}:efficient_entropy_backward",
            ),
        ),
        _patch(
            "verl.utils.experimental.torch_functional:FusedLinearForPPO.forward",
            _verl.chunked_head,
            {"ddb64e3d": "0.9.0", "560e28d0": "0.9.1"},
            calls=("verl.utils.experimental.torch_functional:FusedLinearForPPOFunction.forward",),
        ),
        _patch(
            f"{_SLIME}:calculate_log_probs_and_entropy",
            _slime.log_probs_and_entropy,
            {"bd6ad710": "0.3.1, commit 624b824a"},
            calls=(
                f"{_SLIME}:_calculate_log_probs_and_entropy_chunk",
                f"{_SLIME}:_VocabParallelLogProbEntropy.forward",
            ),
        ),
        _patch(
            f"{_SWIFT}:compute_logps_and_entropy_from_logits",
            _swift.log_probs_and_entropy,
            {"62e1c0d8": "4.5.3 to 4.6.0"},
            calls=(
                f"{_SWIFT}:vocab_parallel_gather_logps",
                f"{_SWIFT}:vocab_parallel_log_softmax",
                f"{_SWIFT}:vocab_parallel_entropy",
                _MEGATRONS_LOSS,
            ),
        ),
        _patch(
            f"{_NEMO_RL}:DistributedLogprob.apply",
            _nemo_rl.log_probs,
            {"d6fb297b": "0.6.0, commit 7ea279ab"},
            calls=(f"{_NEMO_RL}:DistributedLogprob.forward",),
        ),
        _patch(
            f"{_NEMO_RL}:ChunkedDistributedLogprob.apply",
            _nemo_rl.chunked_log_probs,
            {"a5a5c8c3": "0.6.0, commit 7ea279ab"},
            calls=(f"{_NEMO_RL}:ChunkedDistributedLogprob.forward",),
        ),
        _patch(
            f"{_NEMO_RL}:ChunkedDistributedEntropy.apply",
            _nemo_rl.negative_entropy,
            {"67e65396": "0.6.0, commit 7ea279ab"},
            calls=(f"{_NEMO_RL}:ChunkedDistributedEntropy.forward",),
        ),
    ),
)
