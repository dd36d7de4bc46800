"""Trains scenarios on two ranks, and saves what each step gave: `JOB SIDE STACK FOLDER NAME...`.

The side is `stock` or `ours`. Ours trains a scenario under each of its settings.
"""

import datetime
import functools
import itertools
import os
import sys
import traceback
import zlib
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.harness import apex_wgrad
from tests_extend.harness.sharing import share_a_gpu
from tests_extend.system_tests.jobs.scenarios import ADAM, MODEL, SCENARIOS, SETTINGS, settings_of

SIDE, STACK, FOLDER, *NAMES = sys.argv[1:]
TE = STACK == "te"
if SIDE == "ours":
    import mega_adapt
    from mega_adapt.patches.layers import qkv

    from tests_extend.commons import forget_what_ran
elif not TE and "MEGA_ADAPT_CPU" in os.environ:
    import mega_adapt  # for the cpu feature; every other is disabled
else:
    apex_wgrad.provide()

from megatron.core import distributed, optimizer, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig, cuda_graphs, transformer_layer  # noqa: E402
from megatron.core.transformer.module import Float16Module  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.utils import unwrap_model  # noqa: E402

from benchmarks.harness import te_graphs  # noqa: E402
from tests_extend.support.gpt import tiny_gpt  # noqa: E402
from tests_extend.system_tests.parity.model import Microbatch  # noqa: E402
from tests_extend.system_tests.parity.recording import Recorder, place_of  # noqa: E402

VOCAB_SIZE, LENGTH, ROWS, MICROBATCHES, STEPS = 512, 64, 2, 2, 3
PATIENCE_MINUTES = 2  # for a peer that has left a scenario
FUSIONS = "apply_rope_fusion", "persist_layer_norm", "gradient_accumulation_fusion"
MOE_FUSIONS = "moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion"


def config_of(scenario):
    options = {"num_layers": 4, "bf16": True, "params_dtype": torch.bfloat16}
    options |= scenario.get("config", {}) | scenario.get(SIDE, {})
    fusions = FUSIONS + MOE_FUSIONS * ("num_moe_experts" in options)
    return TransformerConfig(
        **MODEL,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        pipeline_dtype=options["params_dtype"],
        batch_p2p_comm=False,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te" if TE else "native",
        finalize_model_grads_func=distributed.finalize_model_grads,
        **dict.fromkeys(fusions, TE),
        **options,
    )


def build(config):
    def for_partial_graphs(layer):  # only this class graphs a part of an MoE
        if config.cuda_graph_impl == "local" and getattr(config, "cuda_graph_modules", None):
            layer.module = transformer_layer.MoETransformerLayer

    tied = {"share_embeddings_and_output_weights": config.pipeline_model_parallel_size == 1}
    return tiny_gpt(config, VOCAB_SIZE, LENGTH, TE, edit_layer=for_partial_graphs, **tied)


def set_weights(config, names):
    """Megatron's own seeds would give a layer other weights once a no-op layer moves it."""
    for weight, name in names.items():
        shard = name, place_of(config, name, weight)
        draw = torch.Generator().manual_seed(zlib.crc32(repr(shard).encode()))
        mean = weight.dim() == 1 and not config.layernorm_zero_centered_gamma
        weight.data.copy_(0.05 * torch.randn(weight.shape, generator=draw) + mean)


def batches():
    draw = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    places = torch.arange(ROWS * LENGTH)
    for number in itertools.count():
        tokens, labels = torch.randint(VOCAB_SIZE, (2, len(places)), generator=draw)
        mask = (torch.rand(len(places), generator=draw) < 0.8).double()
        yield number, Microbatch(tokens, labels, mask, places // LENGTH, places % LENGTH)


def forward_step(recorder, data, model):
    number, batch = next(data)
    tokens, labels, mask, _, positions = (each.view(ROWS, LENGTH).cuda() for each in batch)
    mask, places = mask.float(), torch.arange(ROWS * LENGTH).view(ROWS, LENGTH)
    output = model(tokens, positions, None, labels=labels, loss_mask=mask)
    recorder.note_a_pass(unwrap_model(model), number, batch, places, output)
    return output, lambda losses: ((losses * mask).sum() / mask.sum(), {})


def train(scenario):
    config = config_of(scenario)
    graphs = config.cuda_graph_impl != "none"
    tensor_parallel.model_parallel_cuda_manual_seed(0, te_rng_tracker=graphs, force_reset_rng=True)
    model = build(config)
    recorder = Recorder([model])
    if not config.fp8_param:
        set_weights(config, recorder.names)
    sharded = {"use_distributed_optimizer": True}
    buckets = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=True,
        check_for_nan_in_grad=True,
        bucket_size=200_000,
        **sharded | scenario.get("buckets", {}),
    )
    wrapped = Float16Module(config, model) if config.bf16 else model
    with te_graphs.stream_for_ddp(config):
        ddp = distributed.DistributedDataParallel(config, buckets, wrapped)
    config.no_sync_func = ddp.no_sync
    adam = optimizer.OptimizerConfig(
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        **sharded | ADAM | scenario.get("optimizer", {}),
    )
    stepper = optimizer.get_megatron_optimizer(adam, [ddp])
    data = batches()
    with recorder.routing.watching(SIDE == "ours"):
        for step in range(STEPS):
            if step == 1 and te_graphs.are_on(config):
                if SIDE == "ours":
                    forget_what_ran()  # what counts is what the graphs hold
                captured = te_graphs.capture(ddp, stepper, LENGTH, ROWS, MICROBATCHES)
            ddp.zero_grad_buffer()
            stepper.zero_grad()
            recorder.start_a_step()
            get_forward_backward_func()(
                forward_step_func=functools.partial(forward_step, recorder),
                data_iterator=data,
                model=ddp,
                num_microbatches=MICROBATCHES,
                seq_length=LENGTH,
                micro_batch_size=ROWS,
            )
            recorder.note_the_gradients(ddp.buffers + ddp.expert_parallel_buffers)
            recorder.note_the_update(stepper.step()[1])
    if buckets.overlap_param_gather:
        ddp.disable_forward_pre_hook()  # which gathers the last update
    notes = recorder.notes()
    if te_graphs.are_on(config):
        captured.delete_cuda_graphs()
    elif graphs:
        layer = model.decoder.layers[0]
        manager = getattr(layer, "cudagraph_manager_router", None) or layer.cudagraph_manager
        assert manager.cudagraph_runners[0].cudagraph_created
        cuda_graphs.delete_cuda_graphs()
        cuda_graphs.CudaGraphManager.global_capture_stream = None  # for the next model
    return notes


def train_ours(scenario, settings):
    mega_adapt.configure(**{"disable": "", "head_memory_mib": None, "verify": 0} | settings)
    forget_what_ran()
    ran, real = set(), qkv.split_qkv

    def split_qkv(joined, queries, angles, rotation, norms):
        ran.update(["QK norms in the split"] if norms else [])
        return real(joined, queries, angles, rotation, norms)

    with mock.patch.object(qkv, "split_qkv", split_qkv):
        notes = train(scenario)
    return notes, ran | {row.target.partition(":")[2] for row in mega_adapt.status() if row.ran}


def forget_aux_losses():
    """Stock's tracker keeps the size of the first model, and MTP adds a layer."""
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        moe_utils.get_moe_metrics_tracker().metrics.clear()
    else:
        moe_utils.get_moe_layer_wise_logging_tracker().clear()


def run(scenario):
    sizes = ("tensor", "pipeline", "expert")
    layout = {f"{kind}_model_parallel_size" for kind in sizes} & scenario.get("config", {}).keys()
    dist.barrier()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        **dict.fromkeys(layout, 2), distributed_timeout_minutes=PATIENCE_MINUTES
    )
    if SIDE == "stock":
        forget_aux_losses()
        return train(scenario)
    return {name: train_ours(scenario, SETTINGS[name]) for name in settings_of(scenario)}


def main():
    share_a_gpu()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl", timeout=datetime.timedelta(minutes=PATIENCE_MINUTES))
    for name in NAMES:
        try:
            result = run(SCENARIOS[name])
        except Exception:  # it fails that scenario's test, and the others still get a result
            result = traceback.format_exc()
        torch.save(result, Path(FOLDER, f"{name}.{dist.get_rank()}"))
        torch.cuda.synchronize()  # ends the job if the GPU's context is lost
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
