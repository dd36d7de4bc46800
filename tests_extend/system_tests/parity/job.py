"""What one rank does with a case: three steps through Megatron's schedules, DDP and optimizer."""

import contextlib
import random
import zlib
from typing import NamedTuple

import mega_adapt
import torch
from megatron.core import distributed, optimizer, parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import unwrap_model

from benchmarks.harness import lora
from tests_extend.commons import initialize_model_parallel
from tests_extend.harness.machine import DEVICE, HAS_TE
from tests_extend.support.gpt import tiny_gpt
from tests_extend.system_tests.parity.cases import FROZEN
from tests_extend.system_tests.parity.habits import HABITS
from tests_extend.system_tests.parity.model import YARN_CONTEXT, YARN_FACTOR, Microbatch
from tests_extend.system_tests.parity.recording import Recorder, place_of
from tests_extend.system_tests.parity.stock_repairs import stock_repairs

VOCAB_SIZE, TOKENS, STEPS, FP16_LOSS_SCALE = 96, 32, 3, 256
SIZES = {"hidden_size": 32, "ffn_hidden_size": 64, "kv_channels": 16, "num_attention_heads": 4}
# Megatron reads these from the config, which has no such fields.
_YARN = {
    "yarn_rotary_scaling_factor": YARN_FACTOR,
    "yarn_original_max_position_embeddings": YARN_CONTEXT,
    "yarn_beta_fast": 32,
    "yarn_beta_slow": 1,
    "yarn_mscale": 1,
    "yarn_mscale_all_dim": 0,
    "yarn_correction_range_round_to_int": True,
}


class Result(NamedTuple):
    notes: tuple
    status: tuple
    may_displace: tuple
    routed_by_our_kernel: bool


def train(case, ours):
    with contextlib.nullcontext() if ours else stock_repairs():
        job = Job(case, ours)
        with job.recorder.routing.watching(ours):
            for _ in range(STEPS):
                job.step()
        if case.buckets["overlap_param_gather"]:
            for chunk in job.wrapped:
                chunk.start_param_sync(force_sync=True)
    recorder, status = job.recorder, tuple(mega_adapt.status())
    return Result(recorder.notes(), status, job.habit.may_displace, recorder.routing.ran_our_kernel)


class Job:
    def __init__(self, case, ours):
        self.case, self.ours, self.habit = case, ours, HABITS[case.habit](self)
        # The real Transformer Engine rounds otherwise. test_stacks.py compares us with that.
        self.te_spec = ours and case.te_spec and not HAS_TE
        self.habit.before_initialising()
        if ours:
            mega_adapt.configure(**case.settings)
        config = self.config = self.habit.config(self._config())
        if case.positions == "yarn" and not case.latent:
            vars(config).update(_YARN)
        initialize_model_parallel(
            case.tp,
            case.pp,
            config.virtual_pipeline_model_parallel_size,
            context_parallel_size=case.cp,
            expert_model_parallel_size=config.expert_model_parallel_size,
            expert_tensor_parallel_size=config.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=case.buckets["num_distributed_optimizer_instances"],
        )
        stages = range(case.chunks) if case.chunks > 1 else [None]
        self.models = [self._chunk(stage) for stage in stages]
        self.recorder = Recorder(self.models)
        self._set_weights()
        for model in self.models:
            self.habit.after_building(model)
        self.wrapped = [self._wrap(model) for model in self.models]
        self.optimizer = self._optimizer()
        self._connect_the_schedule()
        self._draw = torch.Generator().manual_seed(case.seed)

    def _config(self):
        case, dtype = self.case, getattr(torch, self.case.dtype)
        options = {
            **SIZES,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "tensor_model_parallel_size": case.tp,
            "pipeline_model_parallel_size": case.pp,
            "context_parallel_size": case.cp,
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
        if self.ours and not HAS_TE:
            options |= dict.fromkeys(case.fusions, True)
            options["moe_grouped_gemm"] = self.te_spec and "num_moe_experts" in options
            if case.latent and case.positions == "rope":  # Megatron fuses only YaRN there
                options["apply_rope_fusion"] = False
        return (MLATransformerConfig if case.latent else TransformerConfig)(**options)

    def _layer_options(self):
        """The same real layers on the same ranks, as a split for us and as a layout for stock."""
        case = self.case
        counts = [row[chunk] for chunk in range(case.chunks) for row in case.split]
        if not self.ours:
            layout = "|".join("t" * count for count in counts)
            layout = f"E{layout}{'m' * (case.model['mtp_num_layers'] or 0)}L"
            layout = layout if case.pp > 1 else None
            return {"num_layers": sum(counts), "pipeline_model_parallel_layout": layout}
        noop_layers = []
        for chunk in case.noop_chunks:
            noop_layers.append(sum(counts[:chunk]) + case.place_of_the_noop(chunk))
            counts[chunk] += 1
        split = [counts[rank :: case.pp] for rank in range(case.pp)]
        return {
            "num_layers": sum(counts),
            "pipeline_num_transformer_layers": split if case.pp > 1 else None,
            "noop_layers": noop_layers or None,
        }

    def _chunk(self, stage):
        config, positions = self.config, self.case.positions
        model = tiny_gpt(
            config,
            VOCAB_SIZE,
            TOKENS,
            self.te_spec,
            model_class=self.habit.model_class,
            share_embeddings_and_output_weights=self.case.tied,
            position_embedding_type="rope"
            if positions == "llama3" or self.case.latent
            else positions,
            rope_scaling=positions == "llama3",
            rotary_percent=self.case.rotary_percent,
            vp_stage=stage,
        )
        if self.case.adapters:
            lora.adapt(model, "bridge", rank=4, on_experts=False)
        return model.to(DEVICE, config.params_dtype)

    def _set_weights(self):
        for weight, name in self.recorder.names.items():
            shard = name, self.case.seed, place_of(self.config, name, weight)
            draw = torch.Generator().manual_seed(zlib.crc32(repr(shard).encode()))
            values = 0.1 * torch.randn(weight.shape, generator=draw)
            weight.data.copy_(values + name.endswith("norm.weight"))
            weight.requires_grad_(not FROZEN[self.case.frozen](name))

    def _wrap(self, model):
        config = self.config
        buckets = distributed.DistributedDataParallelConfig(**self.case.buckets)
        module = Float16Module(config, model) if config.fp16 or config.bf16 else model
        later_chunk = model is not self.models[0]
        return distributed.DistributedDataParallel(config, buckets, module, later_chunk)

    def _optimizer(self):
        config = self.config
        adam = optimizer.OptimizerConfig(
            params_dtype=config.params_dtype,
            bf16=config.bf16,
            fp16=config.fp16,
            initial_loss_scale=FP16_LOSS_SCALE,
            **self.case.optimizer | (self.case.optimizer_form if self.ours else {}),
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

    def _microbatch(self, number):
        """Two rows, or one packed row. Each document's length suits context parallelism."""
        case, draw = self.case, self._draw
        starts = torch.tensor([0, TOKENS // 2])
        if case.packing:
            inner = random.Random(f"{case.seed} {number}").sample(
                range(1, TOKENS // 2 // case.cp), 2
            )
            starts = 2 * case.cp * torch.tensor([0, *sorted(inner)])
        documents = torch.bucketize(torch.arange(TOKENS), starts, right=True) - 1
        positions = torch.arange(TOKENS) - starts[documents]
        chance = torch.rand(TOKENS, generator=draw)
        mask = {
            "nothing": chance >= 0,
            "at random": chance < 0.6,
            "prompts": positions >= chance[documents] * (documents.bincount()[documents] - 1),
            "whole microbatches": chance >= number % 2,
        }[case.loss_mask]
        if case.positions == "mrope":
            positions = positions + torch.randint(8, (3, TOKENS), generator=draw)
        tokens, labels = torch.randint(VOCAB_SIZE, (2, TOKENS), generator=draw)
        return Microbatch(tokens, labels, mask.double(), documents, positions)

    def _places(self, batch):
        """The rows of this rank's tokens. It has two opposite pieces of each document."""
        pieces, rank = 2 * self.case.cp, parallel_state.get_context_parallel_rank()
        documents = torch.arange(TOKENS).split(batch.documents.bincount().tolist())
        mine = [each.view(pieces, -1)[[rank, -1 - rank]].flatten() for each in documents]
        return torch.cat(mine).view(self.rows, -1)

    def _inputs(self, batch, places):
        case, length = self.case, TOKENS // self.rows
        inputs = {"input_ids": batch.tokens[places], "attention_mask": None}
        # For mrope, Megatron takes all positions, and picks this rank's itself.
        mrope = batch.positions.dim() == 2
        inputs["position_ids"] = (
            batch.positions.view(3, -1, length) if mrope else batch.positions[places]
        )
        if case.passes_attention_mask and not case.packing:
            inputs["attention_mask"] = (places[0, :, None] < torch.arange(length))[None, None]
        inputs = {name: it if it is None else it.to(DEVICE) for name, it in inputs.items()}
        if case.packing:
            lengths = batch.documents.bincount()
            offsets = torch.tensor([0, *lengths.cumsum(0)], dtype=torch.int32, device=DEVICE)
            longest = TOKENS if case.packing == "the row" else int(lengths.max())
            inputs["packed_seq_params"] = PackedSeqParams(
                "thd", offsets, offsets, max_seqlen_q=longest, max_seqlen_kv=longest
            )
        return inputs

    @property
    def rows(self):
        return 1 if self.case.packing else 2

    def ends_the_pipeline(self, chunk):
        return unwrap_model(chunk).post_process

    def counted_tokens(self):
        return sum(int(batch.mask.sum()) for batches in self._batches for batch in batches)

    def _forward(self, microbatches, chunk):
        number, batch = next(microbatches)
        places = self._places(batch)
        labels, mask = batch.labels[places].to(DEVICE), batch.mask[places].float().to(DEVICE)
        output = self.habit.token_losses(chunk, self._inputs(batch, places), labels, mask)
        if torch.is_grad_enabled():
            self.recorder.note_a_pass(unwrap_model(chunk), number, batch, places, output)

        def summed(losses):
            total = (losses.float() * mask).sum()
            if self.case.cp > 1 and not self.config.calculate_per_token_loss:
                # Given a count, Megatron would take a mean of the ranks' means.
                return total / max(int(batch.mask.sum()), 1), {}
            return total, mask.sum().int(), {}

        return output, summed

    def run_schedule(self, forward_only=False):
        case, count = self.case, max(2, self.case.pp)
        self._batches = [
            [self._microbatch(index + replica * (count | 1)) for index in range(count)]
            for replica in range(case.dp)
        ]
        mine = self._batches[parallel_state.get_data_parallel_rank()]
        get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[enumerate(mine) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=count,
            seq_length=TOKENS // self.rows,
            micro_batch_size=self.rows,
            forward_only=forward_only,
        )

    def step(self):
        self.habit.before_step()
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.recorder.start_a_step()
        self.run_schedule()
        scale = FP16_LOSS_SCALE if self.config.fp16 else 1
        self.recorder.note_the_gradients(self.buffers(), scale, self.habit.after_backward())
        stepped, norm, _ = self.optimizer.step()
        assert stepped
        self.recorder.note_the_update(norm)

    def buffers(self):
        return [b for chunk in self.wrapped for b in chunk.buffers + chunk.expert_parallel_buffers]
