"""Under tensor parallelism, the ranks tell each other which adapters they can fuse."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._engine import Record, owner
from ...ops._collectives import shard_of
from ...ops._packed import gather_texts
from .._megatron.adapters import AGREED, BRIDGE, SWIFT, record_of
from .._megatron.linear_call import why_unfit
from .._megatron.linears import read_linear
from .._megatron.taking_part import is_expected

_NO = "-"


def before_each_pass(original: Callable[..., Any], record: Record) -> Callable[..., Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (BRIDGE in sys.modules or SWIFT in sys.modules):
            _agree(self, record)
        return original(self, *args, **kwargs)

    return __call__


def _agree(block: Any, record: Record) -> None:
    """Every rank arrives, as all of them have the same adapters, and the block has collectives."""
    group = block.pg_collection.tp
    if shard_of(group)[1] == 1 or not (wrappers := list(filter(record_of, block.modules()))):
        return
    mine = "".join(_answer_for(each, block.config.fp32_residual_connection) for each in wrappers)
    can_wait = block.config.cuda_graph_impl == "none" and is_expected(record)
    everyones = gather_texts(mine, group) if can_wait else [_NO * len(mine)]
    for index, wrapper in enumerate(wrappers):
        answers = {text[index] if len(text) == len(mine) else _NO for text in everyones}
        AGREED[wrapper] = len(answers) == 1 and _NO not in answers


def _answer_for(wrapper: Any, has_fp32_stream: bool) -> str:
    """It also says which of the factors train, since their gradients have collectives."""
    record: Any = record_of(wrapper)
    forward = vars(wrapper).get("forward", type(wrapper).forward)
    found = read_linear(wrapper, is_called=True)
    if isinstance(found, str) or not owner.calls(forward, record.installed):
        return _NO
    layer, adapter = found.layer, found.layer.adapter
    # What a call finds beyond this, such as a hook's other type, is then an error.
    dtype = torch.float32 if has_fp32_stream and layer.before else layer.weight.dtype
    like_its_input = layer.weight.new_empty(0, layer.weight.size(1), dtype=dtype)
    if layer.parallel_mode is None or why_unfit(layer, like_its_input):
        return _NO
    return (
        "x" if adapter is None else str(2 * adapter.down.requires_grad + adapter.up.requires_grad)
    )
