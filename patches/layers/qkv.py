"""Takes queries, keys and values out of their projection, with QK norms and RoPE, in one pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._engine import NotNeeded, Record
from ...kernels.rope import in_torch
from ...kernels.rope.options import HeadNorms, Rotation
from ...ops._device import why_unsupported
from ...ops.rope import split_qkv, why_no_rotation
from .._megatron import bypass, verify
from .._megatron.modes import megatron
from .._megatron.norms import are_absent, read_norm
from .projection import project


def why_no_split(attention: Any) -> str | None:
    config = attention.config
    if config.test_mode:
        return "test_mode is set"
    if config.num_query_groups < attention.world_size:
        return "there are fewer query groups than tensor-parallel ranks"
    return None


def without_gate(attention: Any, joined: Tensor) -> tuple[Tensor, Tensor | None]:
    """Gated attention has a gate for each query, between a group's queries and its key."""
    if not attention.config.attention_output_gate:
        return joined, None
    groups = joined.unflatten(-1, (attention.num_query_groups_per_partition, -1))
    width = attention.hidden_size_per_attention_head
    of_queries = groups.size(-1) // 2 - width
    query, gate, rest = groups.split([of_queries, of_queries, 2 * width], -1)
    # A copy, since a view would keep all of `joined` for backward.
    gate = gate.clone(memory_format=torch.contiguous_format).view(*joined.shape[:2], -1, width)
    return torch.cat([query, rest], -1).flatten(-2), gate


def split(record: Record, attention: Any, joined: Tensor, angles: Tensor | None) -> Any:
    """Each result is [sequence, batch, heads, width]. What the kernel cannot do follows it."""
    config, stock = attention.config, megatron("transformer.attention")
    groups, width = (
        attention.num_query_groups_per_partition,
        attention.hidden_size_per_attention_head,
    )
    queries = attention.num_attention_heads_per_partition // groups  # of a group
    joined = joined.unflatten(-1, (groups, (queries + 2) * width))
    scale = getattr(attention, "_yarn_concentration_factor", None)
    if scale is None:  # before 0.19
        scale = stock._yarn_get_concentration_factor_from_config(config)
    kernel = functools.partial(
        _by_kernel, record, joined, queries, Rotation(config.rotary_interleaved, float(scale))
    )
    qk_norms, shape = (attention.q_layernorm, attention.k_layernorm), (*joined.shape[:2], width)

    if (
        reason := why_unsupported(joined)
        if angles is None
        else why_no_rotation(joined, angles, shape)
    ):
        record.note(f"torch used for the split: {reason}")
        query, key, value = joined.split([queries * width, width, width], 3)
        query = query.reshape(*shape[:2], -1, width)
    elif are_absent(*qk_norms):
        return kernel(angles, None)
    elif norms := _read_qk_norms(qk_norms, joined, width):
        bypass.wait_for_weights(qk_norms)
        return kernel(angles, norms)
    else:
        query, key, value = kernel(None, None)
    query, key = (
        x if norm is None else norm(x) for x, norm in zip((query, key), qk_norms, strict=True)
    )
    if angles is None:
        return query, key, value
    more = {"config": config, "mscale": scale, "cp_group": attention.pg_collection.cp}
    return *(stock.apply_rotary_pos_emb(x, angles, **more) for x in (query, key)), value


def _read_qk_norms(modules: tuple[Any, Any], joined: Tensor, width: int) -> HeadNorms | None:
    query, key = map(read_norm, modules)
    if query is None or key is None or query.options != key.options or not query.options.rms:
        return None
    kinds = {(each.weight.shape, each.weight.dtype, each.weight.device) for each in (query, key)}
    fit = kinds == {((width,), joined.dtype, joined.device)}
    return HeadNorms(query.weight, key.weight, query.options) if fit else None


def _by_kernel(
    record: Record,
    joined: Tensor,
    queries: int,
    rotation: Rotation,
    angles: Tensor | None,
    norms: HeadNorms | None,
) -> tuple[Tensor, ...]:
    def run(function: Callable[..., Any], joined: Tensor, *weights: Any) -> Any:
        own = norms and HeadNorms(weights[0], weights[1], norms.options)
        return function(joined, queries, angles, rotation, own)

    if verify.is_due(record):
        ours, twin = (functools.partial(run, each) for each in (split_qkv, in_torch.split_qkv))
        verify.compare(record, ours, twin, (joined, *(norms or ())[:2]))
    return split_qkv(joined, queries, angles, rotation, norms)


def without_its_block(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    """Where attention's own code must run. It then applies the rotary positions itself."""

    def why_stock(attention: Any, x: Tensor, surplus: Any, call: dict[str, Any]) -> str | None:
        usual = {"split_qkv": True, "output_gate": bool(attention.config.attention_output_gate)}
        call = {"output_gate": False} | call
        if surplus or any(value != usual.get(name, False) for name, value in call.items()):
            return NotNeeded("the caller takes the projection in another form")
        return (
            why_no_split(attention)
            or why_unsupported(x)
            or bypass.why_not_body(original, attention)
        )

    def get_query_key_value_tensors(
        self: Any, hidden_states: Tensor, key_value_states: Any = None, *surplus: Any, **call: Any
    ) -> Any:
        if not record.takes(why_stock(self, hidden_states, surplus, call)):
            return original(self, hidden_states, key_value_states, *surplus, **call)
        joined, gate = without_gate(self, project(record, self.linear_qkv, hidden_states).output)
        heads = split(record, self, joined, None)
        return heads if gate is None else (*heads, gate)

    return get_query_key_value_tensors
