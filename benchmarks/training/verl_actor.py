"""verl's own Megatron engine and PPO loss, around a model that the caller has built.

verl would build the model through a bridge package from a checkpoint. Everything after that is
verl's: packing, microbatches, the forward step, the loss and the optimizer's step. Its engine
imports on megatron-core 0.19 and older.
"""

import functools
import tempfile
from typing import Any

import torch
from tensordict import TensorDict
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen2Config
from verl.models.mcore.model_forward_fused import patch_fused_forward
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.workers.config import (
    ActorConfig,
    HFModelConfig,
    McoreEngineConfig,
    McoreOptimizerConfig,
)
from verl.workers.engine.megatron import MegatronEngineWithLMHead
from verl.workers.utils.losses import ppo_loss

ENTROPY_BONUS = 0.01
PPO_LOSS = functools.partial(
    ppo_loss,
    ActorConfig(
        strategy="megatron", rollout_n=1, use_dynamic_bsz=True, entropy_coeff=ENTROPY_BONUS
    ),
)


@functools.cache
def _model_config() -> HFModelConfig:
    """The engine reads only the architecture's name and the padding token from it."""
    with tempfile.TemporaryDirectory() as folder:
        Qwen2Config(architectures=["Qwen2ForCausalLM"]).save_pretrained(folder)
        tokenizer = Tokenizer(models.BPE({"<pad>": 0}, []))
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(
            folder
        )
        return HFModelConfig(path=folder)


def engine_for(model: Any, optimizer: Any = None, **options: Any) -> MegatronEngineWithLMHead:
    """`options` are those of verl's `McoreEngineConfig`."""
    size = model.config.tensor_model_parallel_size
    config = McoreEngineConfig(tensor_model_parallel_size=size, **options)
    engine = MegatronEngineWithLMHead(
        _model_config(), config, McoreOptimizerConfig(), CheckpointConfig()
    )
    engine.module, engine.optimizer, engine.tf_config = [model], optimizer, model.config
    if config.use_fused_kernels:
        patch_fused_forward(model)
    return engine


def rollouts(prompts: list[Tensor], responses: list[Tensor], **values: Any) -> TensorDict:
    """One microbatch. A list in `values` has a tensor for each response; the rest are settings."""
    sequences = [torch.cat(pair) for pair in zip(prompts, responses, strict=True)]
    masks = [torch.ones_like(response) for response in responses]
    lists = {"input_ids": sequences, "prompts": prompts, "responses": responses}
    lists |= {"response_mask": masks, "loss_mask": masks}
    lists |= {name: value for name, value in values.items() if isinstance(value, list)}
    jagged = functools.partial(torch.nested.as_nested_tensor, layout=torch.jagged)
    batch = TensorDict({name: jagged(each) for name, each in lists.items()}, [len(prompts)])
    tensordict_utils.assign_non_tensor(
        batch,
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=len(prompts),
        global_batch_size=len(prompts),
        **{name: value for name, value in values.items() if name not in lists},
    )
    return batch
