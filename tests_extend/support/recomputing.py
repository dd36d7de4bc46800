"""A tiny GPT's gradients, with what it took to get them."""

import collections
import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from mega_adapt.kernels.moe import in_torch, in_triton
from mega_adapt.ops.linear.op import LinearFunction
from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe import moe_utils

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.gpt import FUSED, LLAMA, running_sizes, tiny_config, tiny_gpt
from tests_extend.support.reference import counting

LAYERS, LENGTH, VOCABULARY = 2, 16, 64
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
MOE = {
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_aux_loss_coeff": 0.1,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": True,
}


class Marked(torch.Tensor):
    """As a user's tracing tool makes them."""


class Model:
    """Two that have the same shapes have the same weights. Those differ by name and by shard."""

    def __init__(
        self, te_spec=True, edit=None, packed=False, vocabulary=VOCABULARY, length=LENGTH, **options
    ):
        sizes = running_sizes("tensor_model", "expert_model", "expert_tensor", "context")
        usual = {"num_layers": LAYERS, "hidden_size": 32, "ffn_hidden_size": 64, **LLAMA, **FUSED}
        usual["sequence_parallel"] = sizes["tensor_model_parallel_size"] > 1
        self.config = tiny_config(**usual | sizes | {"num_attention_heads": 4} | options)
        torch.compiler.set_stance("force_eager")  # stock's fusions would take seconds to compile
        torch.manual_seed(0)
        self.gpt = tiny_gpt(self.config, vocabulary, length, te_spec)
        self.gpt.to(DEVICE, self.config.params_dtype)
        if edit:
            edit(self.gpt)
        for index, (name, weight) in enumerate(self.gpt.to(DEVICE).named_parameters()):
            is_split = getattr(weight, "tensor_model_parallel", False)
            shard = parallel_state.get_tensor_model_parallel_rank() * is_split
            if ".experts." in name:
                shard = parallel_state.get_expert_tensor_parallel_rank() * is_split
                shard += (
                    2 * parallel_state.get_expert_model_parallel_rank() * ("adapter" not in name)
                )
            draw = torch.Generator().manual_seed(100 * index + shard)
            weight.data.copy_(0.2 * torch.randn(weight.shape, generator=draw) + ("norm" in name))
        buckets = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True)
        self.ddp = distributed.DistributedDataParallel(self.config, buckets, self.gpt)
        self.packed, self.vocabulary, self.length = packed, vocabulary, length

    def forward(self, is_first=True):
        rank = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        draw = torch.Generator().manual_seed(rank)
        length = self.length // self.config.context_parallel_size
        tokens = torch.randint(
            self.vocabulary, (1 if self.packed else 2, length + 1), generator=draw
        )
        tokens, call = tokens.to(DEVICE), {}
        if self.packed:
            offsets = torch.tensor([0, 4, LENGTH], dtype=torch.int32, device=DEVICE)
            call["packed_seq_params"] = PackedSeqParams("thd", offsets, offsets, None, None, 12, 12)
        if self.config.mtp_num_layers:
            call["loss_mask"] = torch.ones_like(tokens[:, 1:], dtype=torch.float32)
        positions = torch.arange(length, device=DEVICE).expand_as(tokens[:, 1:])
        tensor_parallel.model_parallel_cuda_manual_seed(7)
        if is_first:
            self.ddp.zero_grad_buffer()
        return self.ddp(tokens[:, :-1], positions, None, labels=tokens[:, 1:], **call)

    def step(self, between=lambda: None):
        """The figures by name. `calls` are then those of its backward."""
        moe_utils.clear_aux_losses_tracker()
        losses = self.forward()
        between()
        with _counting_work() as self.calls:
            (losses * torch.linspace(0, 1, losses.size(1), device=DEVICE)).sum().backward()
        figures = {"losses": losses.detach()}
        for name, buffer in self.gpt.named_buffers():
            if "tokens_per_expert" in name:
                figures[name] = buffer.float().clone()
        distributed.finalize_model_grads([self.ddp])
        if self.config.num_moe_experts:
            layers = {"num_layers": self.config.num_layers}
            moe_utils.track_moe_metrics(1, 0, None, total_loss_dict=(logged := {}), **layers)
            figures |= logged
        trained = (each for each in self.gpt.named_parameters() if each[1].requires_grad)
        return figures | {name: each.main_grad.clone() for name, each in trained}


@contextlib.contextmanager
def _counting_work():
    """Of forward's kind, and collectives."""
    calls = collections.Counter()

    def count(name, function):
        return lambda *args, **options: (calls.update([name]), function(*args, **options))[1]

    linear = staticmethod(count("linear", LinearFunction.forward))
    with (
        mock.patch.object(LinearFunction, "forward", linear),
        counting(in_triton if ON_GPU else in_torch, ["gemm_and_activation", "combine"]) as experts,
        counting(dist, ["all_to_all_single"]) as collectives,
    ):
        yield calls
    calls.update(experts + collectives)


def assert_same(found, wanted, share=2e-5):
    assert found.keys() == wanted.keys()
    for name in wanted:
        error = (found[name].double() - wanted[name]).norm()
        assert error <= share * wanted[name].norm() + 1e-7, f"{name} is off by {error:.3g}"
    assert sum(bool(each.any()) for each in wanted.values()) > len(wanted) / 2
