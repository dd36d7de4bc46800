"""The `lora` feature: the trainers' adapters, inside our linear op and our experts' GEMMs.

The blocks and the experts read an adapter themselves. These patches serve every other caller.
"""

from ..._engine import Feature, Patch, deferred_imports

with deferred_imports(__name__):  # they import torch
    from . import agreeing as _agreeing
    from . import wrappers as _wrappers

_PEFT = "megatron.bridge.peft"
_ADAPTER = f"{_PEFT}.utils:ParallelLinearAdapter"
_MAPPINGS = "megatron.core.tensor_parallel.mappings"

LORA = Feature(
    "lora",
    swaps=True,
    patches=(
        Patch(
            "LoRALinear.forward",
            (f"{_PEFT}.lora_layers",),
            _wrappers.as_one_op,
            mode="watch",
            eager=True,
            apart=True,
            fingerprints=("1a6625f8", "d8c8c61d"),  # Megatron-Bridge 0.5.1 and 0.8.0
            calls=(
                f"{_PEFT}.adapter_wrapper:AdapterWrapper.base_linear_forward",
                f"{_PEFT}.adapter_wrapper:AdapterWrapper.adapter_forward",
                f"{_ADAPTER}.forward",
                f"{_ADAPTER}._sequence_parallel_input_regather_eligibility",
                f"{_ADAPTER}._log_sequence_parallel_input_regather_fallback",
                f"{_PEFT}.utils:pad_seq_to_mult",
                f"{_PEFT}.utils:unpad_seq_to_mult",
                f"{_PEFT}.utils:GroupedExpertLinearAdapter.forward",
                f"{_MAPPINGS}:gather_from_sequence_parallel_region",
                f"{_MAPPINGS}:scatter_to_sequence_parallel_region",
            ),
        ),
        Patch(
            "LoraParallelLinear.forward",
            ("mcore_bridge.tuners.lora",),
            _wrappers.as_one_op,
            mode="watch",
            eager=True,
            apart=True,
            fingerprints=("f5222fa2",),  # mcore-bridge 1.6.5
        ),
        Patch(
            "TransformerBlock.__call__",
            ("megatron.core.transformer.transformer_block",),
            _agreeing.before_each_pass,
            mode="watch",
            apart=True,
            together=("tp",),
            optional=True,
        ),
    ),
)
