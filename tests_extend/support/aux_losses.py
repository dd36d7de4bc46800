"""Recording and reporting aux losses on any release, and a small real MoE GPTModel."""

import collections
import contextlib
import functools
import inspect
import re
import zlib
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.moe import moe_utils

from tests_extend.commons import status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.support.gpt import running_sizes, tiny_config, tiny_gpt

HAS_CLASS = hasattr(moe_utils, "get_moe_metrics_tracker")
TAKES_COUNT = "num_moe_layers" in inspect.signature(moe_utils.track_moe_metrics).parameters
RECORDER = "MoEMetricsTracker.record" if HAS_CLASS else "save_to_aux_losses_tracker"
REPORTER = "MoEMetricsTracker.report" if HAS_CLASS else "track_moe_metrics"
BALANCE = "load_balancing_loss"
MICROBATCHES, TOKENS, VOCAB_SIZE, EXPERTS = 4, 8, 32, 4


def tracker():
    return parallel_state.get_moe_layer_wise_logging_tracker()


def save(name, value, layer_number, num_layers, **groups):
    value = torch.as_tensor(value, device=DEVICE)
    moe_utils.save_to_aux_losses_tracker(name, value, layer_number, num_layers, **groups)


class Log(dict):
    """Stands in for TensorBoard's writer, and for W&B's."""

    def add_scalar(self, key, value, iteration):
        self[key] = float(value)

    def log(self, values, iteration):
        self.update({key: float(value) for key, value in values.items()})

    def __bool__(self):
        return True

    def layers(self, name):
        return [value for key, value in self.items() if key.startswith(f"moe/{name}_layer_")]


def report(loss_scale=1.0, **options):
    """What TensorBoard gets, having checked that W&B and the training loop get the same."""
    board, wandb, totals = Log(), Log(), {}
    moe_utils.track_moe_metrics(loss_scale, 1, board, wandb, totals, True, **options)
    assert wandb == board
    assert all(float(total) == board[name] for name, total in totals.items())
    assert not any(entry["values"].any() for entry in tracker().values())
    return board


def assert_ours_ran():
    for row in map(status_of, (RECORDER, REPORTER)):
        assert row.state == "active"
        assert "stock used" not in row.reason
    assert status_of(REPORTER).ran


@contextlib.contextmanager
def collectives():
    """Counts the all-reduces by group, and every other collective under its name."""
    counts = collections.Counter()

    def counted(name, function, *args, **kwargs):
        counts[kwargs["group"] if name == "all_reduce" else name] += 1
        return function(*args, **kwargs)

    kinds = ("all_", "barrier", "broadcast", "gather", "reduce_scatter")
    names = [name for name in dir(dist) if name.startswith(kinds)]
    spies = {name: functools.partial(counted, name, getattr(dist, name)) for name in names}
    with mock.patch.multiple(dist, **spies):
        yield counts


class OwnToken(torch.nn.Module):
    """Attention to the token itself. Megatron's local attention refuses context parallelism."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, *_, **__):
        return (value + query * key).flatten(2)


def moe_config(**options):
    return tiny_config(
        hidden_size=8,
        ffn_hidden_size=8,
        num_moe_experts=EXPERTS,
        moe_token_dispatcher_type="allgather",
        moe_router_load_balancing_type=["aux_loss", "seq_aux_loss", "global_aux_loss"],
        moe_aux_loss_coeff=[0.1, 0.2, 0.3],
        moe_z_loss_coeff=0.01,
        add_bias_linear=False,
        pipeline_dtype=torch.float32,
        sequence_parallel=parallel_state.get_tensor_model_parallel_world_size() > 1,
        **running_sizes("tensor_model", "context", "expert_model", "pipeline_model"),
        **options,
    )


def moe_gpt(config):
    """This rank's chunks. A layer's weights depend on its place among the real layers alone."""
    chunks = config.virtual_pipeline_model_parallel_size
    return [_chunk(config, index if chunks else None) for index in range(chunks or 1)]


def _without_attention(layer):
    if attention := getattr(getattr(layer, "submodules", None), "self_attention", None):
        attention.submodules.core_attention = OwnToken


def _chunk(config, vp_stage):
    options = {"position_embedding_type": "none", "edit_layer": _without_attention}
    model = tiny_gpt(config, VOCAB_SIZE, TOKENS, vp_stage=vp_stage, **options)
    for name, parameter in model.named_parameters():
        if local := re.match(r"decoder\.layers\.(\d+)", name):
            number = model.decoder.layers[int(local[1])].layer_number
            number -= sum(index < number for index in config.noop_layers or ())
            name = f"{number}{name[local.end() :]}"
        if getattr(parameter, "tensor_model_parallel", False):
            name += f" {parallel_state.get_tensor_model_parallel_rank()}"
        if "experts" in name:
            name += f" {parallel_state.get_expert_model_parallel_rank()}"
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.5)
    return model.to(DEVICE)


def train_step(chunks, replicas=1):
    """Megatron's own schedule. The data differs on `replicas` data-parallel ranks, then repeats."""
    replica = parallel_state.get_data_parallel_rank() % replicas
    generator = torch.Generator().manual_seed(replica)
    rows = torch.randint(VOCAB_SIZE, (MICROBATCHES, 2, TOKENS), generator=generator).to(DEVICE)
    parts = rows.chunk(parallel_state.get_context_parallel_world_size(), dim=2)
    rows = parts[parallel_state.get_context_parallel_rank()].contiguous()

    def forward_step(data, model):
        tokens = next(data)
        output = model(tokens, torch.zeros_like(tokens), None, labels=tokens)
        return output, lambda losses: (losses.mean(), {})

    data = [iter(rows) for _ in chunks]
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=data if len(chunks) > 1 else data[0],
        model=chunks,
        num_microbatches=MICROBATCHES,
        seq_length=TOKENS,
        micro_batch_size=2,
    )
