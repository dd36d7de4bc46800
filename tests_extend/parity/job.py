"""What one rank does with a case: three steps through Megatron's schedules, DDP and optimizer."""

import contextlib
import re
import zlib
from typing import NamedTuple

import mega_adapt
import torch
import torch.distributed as dist
from megatron.core import distributed, optimizer, parallel_state
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from megatron.core.utils import unwrap_model

from tests_extend.commons import initialize_model_parallel
from tests_extend.machine import DEVICE, HAS_TE
from tests_extend.parity.habits import HABITS
from tests_extend.parity.stock_repairs import stock_repairs
from tests_extend.spec_models import local_name

VOCAB_SIZE, LENGTH, ROWS, STEPS = 96, 16, 2, 3
_FROZEN = {
    "nothing": lambda name: False,
    "the head": lambda name: "output_layer" in name,
    "norms": lambda name: "norm" in name,
    "attention": lambda name: "self_attention" in name,
    # Whole modules, since stock gives the bias of a frozen weight no gradient. Never the embedding,
    # since its recomputation would then give none at all.
    "a third": lambda name: (
        "embedding" not in name and zlib.crc32(name.rpartition(".")[0].encode()) % 3 == 0
    ),
}


class Result(NamedTuple):
    figures: dict  # arrays by (step, kind, name); for a weight, one before and one after
    status: tuple
    may_displace: tuple


def train(case, ours):
    with contextlib.nullcontext() if ours else stock_repairs():
        job = Job(case, ours)
        start = job.weights()
        figures = {}
        for step in range(STEPS):
            figures |= {(step, *key): value for key, value in job.step().items()}
        for name, weight in job.weights().items():
            figures[STEPS - 1, "change of weight", name] = start[name], weight
    return Result(figures, tuple(mega_adapt.status()), job.habit.may_displace)


def _array(value):
    return torch.as_tensor(value).detach().to("cpu", torch.float64, copy=True).numpy()


class Job:
    def __init__(self, case, ours):
        self.case, self.ours, self.habit = case, ours, HABITS[case.habit](self)
        # The real Transformer Engine rounds otherwise. test_stacks.py compares us with that.
        self.te_spec = ours and case.te_spec and not HAS_TE
        self.habit.before_initialising()
        if ours:
            mega_adapt.configure(**case.settings)
        config = self.config = self.habit.config(self._config())
        initialize_model_parallel(
            case.tp,
            case.pp,
            config.virtual_pipeline_model_parallel_size,
            expert_model_parallel_size=config.expert_model_parallel_size,
            expert_tensor_parallel_size=config.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=case.buckets["num_distributed_optimizer_instances"],
        )
        stages = range(case.chunks) if case.chunks > 1 else [None]
        self.models = [self._chunk(stage) for stage in stages]
        self._set_weights()
        for model in self.models:
            self.habit.after_building(model)
        self.wrapped = [self._wrap(model) for model in self.models]
        self.optimizer = self._optimizer()
        self._connect_the_schedule()
        self._draw = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())

    def _config(self):
        case, dtype = self.case, getattr(torch, self.case.dtype)
        options = {
            "hidden_size": 32,
            "ffn_hidden_size": 64,
            "kv_channels": 16,
            "num_attention_heads": 4,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "tensor_model_parallel_size": case.tp,
            "pipeline_model_parallel_size": case.pp,
            "params_dtype": dtype,
            "pipeline_dtype": dtype,
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "transformer_impl": "transformer_engine" if self.te_spec else "local",
            "deallocate_pipeline_outputs": True,
            **case.model,
            **self._layer_options(),
        }
        if options["gated_linear_unit"]:
            options["activation_func"] = torch.nn.functional.silu
        elif not options["add_bias_linear"]:
            options["bias_activation_fusion"] = False  # Megatron fuses a plain GELU with its bias
        if self.ours and not HAS_TE:
            options |= dict.fromkeys(case.fusions, True)
            options["moe_grouped_gemm"] = self.te_spec and "num_moe_experts" in options
        return TransformerConfig(**options)

    def _layer_options(self):
        """The same real layers on the same ranks, as a split for us and as a layout for stock."""
        case = self.case
        counts = [row[chunk] for chunk in range(case.chunks) for row in case.split]
        self.noop_layers = []
        if not self.ours:
            layout = "|".join("t" * count for count in counts)
            layout = f"E{layout}{'m' * (case.model['mtp_num_layers'] or 0)}L"
            layout = layout if case.pp > 1 else None
            return {"num_layers": sum(counts), "pipeline_model_parallel_layout": layout}
        for chunk in case.noop_chunks:
            self.noop_layers.append(sum(counts[:chunk]) + case.seed % (counts[chunk] + 1))
            counts[chunk] += 1
        split = [counts[rank :: case.pp] for rank in range(case.pp)]
        return {
            "num_layers": sum(counts),
            "pipeline_num_transformer_layers": split if case.pp > 1 else None,
            "noop_layers": self.noop_layers or None,
        }

    def _chunk(self, stage):
        config, where = self.config, {"ignore_virtual": False, "vp_stage": stage}
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, self.te_spec, vp_stage=stage)
        mtp = None
        if config.mtp_num_layers:
            mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, self.te_spec, vp_stage=stage)
        model = self.habit.model_class(
            config,
            spec,
            VOCAB_SIZE,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(**where),
            post_process=parallel_state.is_pipeline_last_stage(**where),
            share_embeddings_and_output_weights=self.case.tied,
            position_embedding_type=self.case.positions,
            rotary_percent=self.case.rotary_percent,
            mtp_block_spec=mtp,
            vp_stage=stage,
        )
        return model.to(DEVICE, config.params_dtype)

    def named_weights(self):
        """By names that are the same on both sides: no-op layers are left out of the count."""
        for model in self.models:
            for name, weight in model.named_parameters():
                name = local_name(name)
                if found := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name):
                    index = model.decoder.layers[int(found[1])].layer_number - 1
                    name = f"layer {index - sum(n < index for n in self.noop_layers)} {found[2]}"
                elif self.case.tied and name == "output_layer.weight":
                    name = "embedding.word_embeddings.weight of the last stage"
                yield name, weight

    def _set_weights(self):
        for name, weight in self.named_weights():
            shard = [name.removesuffix(" of the last stage"), self.case.seed]
            if ".experts." in name:
                shard.append(parallel_state.get_expert_tensor_and_model_parallel_rank())
            elif getattr(weight, "tensor_model_parallel", False):
                shard.append(parallel_state.get_tensor_model_parallel_rank())
            draw = torch.Generator().manual_seed(zlib.crc32(repr(shard).encode()))
            values = 0.1 * torch.randn(weight.shape, generator=draw)
            weight.data.copy_(values + name.endswith("norm.weight"))
            weight.requires_grad_(not _FROZEN[self.case.frozen](name))

    def _wrap(self, model):
        config = self.config
        buckets = distributed.DistributedDataParallelConfig(**self.case.buckets)
        module = Float16Module(config, model) if config.fp16 or config.bf16 else model
        later_chunk = model is not self.models[0]
        return distributed.DistributedDataParallel(config, buckets, module, later_chunk)

    def _optimizer(self):
        config = self.config
        # With the usual epsilon, Adam would magnify the rounding in a gradient near zero.
        adam = optimizer.OptimizerConfig(
            lr=0.01,
            adam_eps=0.01,
            params_dtype=config.params_dtype,
            bf16=config.bf16,
            fp16=config.fp16,
            initial_loss_scale=256,
            **self.case.optimizer,
        )
        return optimizer.get_megatron_optimizer(adam, self.wrapped)

    def _connect_the_schedule(self):
        """As Megatron's training loop does."""

        def of_each_chunk(name):
            methods = [getattr(chunk, name) for chunk in self.wrapped]
            return methods if len(methods) > 1 else methods[0]

        self.config.finalize_model_grads_func = distributed.finalize_model_grads
        self.config.grad_scale_func = self.optimizer.scale_loss
        if self.case.buckets["overlap_grad_reduce"]:
            self.config.no_sync_func = of_each_chunk("no_sync")
            self.config.grad_sync_func = of_each_chunk("start_grad_sync")

    def _microbatch(self, index):
        rows = torch.randint(VOCAB_SIZE, (ROWS, LENGTH + 1), generator=self._draw)
        chance = torch.rand(ROWS, LENGTH, generator=self._draw)
        mask = {
            "nothing": chance >= 0,
            "at random": chance < 0.6,
            "prompts": torch.arange(LENGTH) >= chance[:, :1] * (LENGTH - 2),
            "whole microbatches": chance >= (index + parallel_state.get_data_parallel_rank()) % 2,
        }[self.case.loss_mask]
        return rows.to(DEVICE), mask.to(DEVICE, torch.float32)

    def ends_the_pipeline(self, chunk):
        return unwrap_model(chunk).post_process

    def _forward(self, microbatches, chunk):
        rows, mask = next(microbatches)
        causal = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
        inputs = {
            "input_ids": rows[:, :-1],
            "position_ids": torch.arange(LENGTH, device=DEVICE).repeat(ROWS, 1),
            "attention_mask": causal if self.case.passes_attention_mask else None,
        }

        def summed(losses):
            total = (losses.float() * mask).sum()
            return total, mask.sum().int(), total.item()

        return self.habit.token_losses(chunk, inputs, rows[:, 1:].contiguous(), mask), summed

    def run_schedule(self, forward_only=False):
        microbatches = [self._microbatch(index) for index in range(max(2, self.case.pp))]
        return get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[iter(microbatches) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=len(microbatches),
            seq_length=LENGTH,
            micro_batch_size=ROWS,
            forward_only=forward_only,
        )

    def step(self):
        self.habit.before_step()
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        figures = {("loss", "of each microbatch"): self.run_schedule()}
        gradients = dict(self._reduced_gradients()) | self.habit.after_backward()
        figures |= {("gradient", name): gradient for name, gradient in gradients.items()}
        figures = {key: _array(value) for key, value in figures.items()}
        stepped, norm, _ = self.optimizer.step()
        assert stepped
        figures["norm", "of the gradient"] = _array(norm or 0)
        return figures | {("loss", name): _array(value) for name, value in self._aux_losses()}

    def buffers(self):
        return [b for chunk in self.wrapped for b in chunk.buffers + chunk.expert_parallel_buffers]

    def _reduced_gradients(self):
        names = {weight: name for name, weight in self.named_weights()}
        for buffer in self.buffers():
            whole, group = buffer.grad_data.to(torch.float32, copy=True), buffer.data_parallel_group
            if buffer.ddp_config.use_distributed_optimizer:  # a rank has its part of each bucket
                for bucket in buffer.buckets:
                    parts = whole.narrow(0, bucket.offset, len(bucket.grad_data)).chunk(
                        group.size()
                    )
                    dist.all_gather(list(parts), parts[group.rank()].clone(), group=group)
            for weight, (start, end, _) in buffer.param_index_map.items():
                yield names[weight], whole[start:end]

    def _aux_losses(self):
        config, logged = self.config, {}
        if config.num_moe_experts:
            moe_utils.track_moe_metrics(
                loss_scale=1,
                iteration=0,
                writer=None,
                total_loss_dict=logged,
                num_layers=config.num_layers,
                mtp_num_layers=config.mtp_num_layers,
            )
        return logged.items()

    def weights(self):
        if self.case.buckets["overlap_param_gather"]:
            for chunk in self.wrapped:
                chunk.start_param_sync(force_sync=True)
        return {name: _array(weight) for name, weight in self.named_weights()}
