"""The steps that are traced. Each gives its figures by name, and may be taken again and again."""

import contextlib

import mega_adapt
import torch
import torch.distributed as dist
from megatron.core import distributed, parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe import moe_utils

from benchmarks.harness import lora
from tests_extend.harness.machine import DEVICE
from tests_extend.support.adapters import require_adapters
from tests_extend.support.gpt import running_sizes, tiny_config, tiny_gpt
from tests_extend.support.optimizers import Run

LENGTH, VOCABULARY, DOCUMENTS = 8, 32, (0, 3, 8)


class ModelStep:
    """Forward, backward and the gradients' reduction, on tokens that differ by data rank."""

    def __init__(self, te_spec=False, packed=False, adapters=None, **options):
        sizes = running_sizes("tensor_model", "expert_model", "expert_tensor")
        sizes["sequence_parallel"] = sizes["tensor_model_parallel_size"] > 1
        config = tiny_config(
            hidden_size=32, ffn_hidden_size=32, init_method_std=0.2, **sizes | options
        )
        self.model = tiny_gpt(config, VOCABULARY, LENGTH, te_spec)
        if adapters:
            require_adapters(adapters)
            lora.adapt(self.model, adapters, rank=4)
            for weight in self.model.to(DEVICE).parameters():
                if not weight.any():  # an adapter's second factor, which would hide its first
                    weight.data.normal_(std=0.2, generator=torch.Generator(DEVICE).manual_seed(0))
        buckets = distributed.DistributedDataParallelConfig(
            check_for_nan_in_grad=True, overlap_grad_reduce=True
        )
        self.ddp = distributed.DistributedDataParallel(config, buckets, self.model)
        self.objects, self.packed = [config, *self.model.modules()], packed

    def __call__(self, in_stock):
        draw = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
        tokens = torch.randint(VOCABULARY, (1 if self.packed else 2, LENGTH + 1), generator=draw)
        tokens, packing = tokens.to(DEVICE), None
        if self.packed:
            offsets = torch.tensor(DOCUMENTS, dtype=torch.int32, device=DEVICE)
            packing = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=5, max_seqlen_kv=5)
        self.ddp.zero_grad_buffer()
        with contextlib.ExitStack() as stack:
            if in_stock:
                stack.enter_context(mega_adapt.stock())
            if in_stock and self.packed:
                stack.enter_context(_attending_by_a_mask(self.model))
            inputs = tokens[:, :-1], None, None
            losses = self.ddp(*inputs, labels=tokens[:, 1:], packed_seq_params=packing)
            losses.mean().backward()
            distributed.finalize_model_grads([self.ddp])
        moe_utils.clear_aux_losses_tracker()
        trained = (each for each in self.model.named_parameters() if each[1].requires_grad)
        gradients = {name: each.main_grad.clone() for name, each in trained}
        return {"losses": losses.detach(), **gradients}


@contextlib.contextmanager
def _attending_by_a_mask(model):
    """Stock's local attention takes no packed rows, so the reference gives it their mask."""
    places = torch.arange(LENGTH, device=DEVICE)
    document = torch.bucketize(places, torch.tensor(DOCUMENTS, device=DEVICE), right=True)
    mask = ((document[:, None] != document) | (places[:, None] < places))[None, None]

    def as_one_row(_, args, options):
        rows = (each[:, None] for each in args[:3])
        return (*rows, mask), options | {"packed_seq_params": None}

    attention = model.decoder.layers[0].self_attention.core_attention
    with attention.register_forward_pre_hook(as_one_row, with_kwargs=True):
        yield


class OptimizerStep:
    """Always the second step of a run, so that whatever the first one cached is in place."""

    objects = ()

    def __init__(self, dtype, **options):
        self.run = Run(dtype, **options).train(1)
        self.state = [*self.run.slices, *self.run.optimizer.get_parameters()]
        self.counts = []
        for adam in (member.optimizer for member in self.run.members):
            self.state += [each for state in adam.state.values() for each in state.values()]
            self.counts += [
                (group, group["step"]) for group in adam.param_groups if "step" in group
            ]
        self.start = [each.detach().clone() for each in self.state]

    def __call__(self, in_stock):
        for tensor, start in zip(self.state, self.start, strict=True):
            tensor.data.copy_(start)
        for group, count in self.counts:
            group["step"] = count
        self.run.backward()
        with mega_adapt.stock() if in_stock else contextlib.nullcontext():
            updated, norm, _ = self.run.optimizer.step()
        assert updated
        masters = (self.run.master_of(each) for each in self.run.slices)
        mains = [each.detach().flatten().cpu() for each in self.run.optimizer.get_parameters()]
        if self.run.config.use_precision_aware_optimizer:  # those are then the rounded weights
            mains = [each for each in masters if each is not None]
        return {"norm": torch.tensor(float(norm)), "parameters": torch.cat(mains)}


def on_every_rank(value):
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), value)
    return everyones
