"""What stock Megatron lacks without Transformer Engine and Apex. Only the reference gets these."""

import contextlib
import copy
from unittest import mock

from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.torch_norm import WrappedTorchNorm


def _norm_marked_as_apexs_are(cls, config, *args, make=WrappedTorchNorm.__new__, **options):
    whole = copy.copy(config)
    whole.sequence_parallel = False
    norm = make(cls, whole, *args, **options)
    for weight in norm.parameters():
        weight.sequence_parallel = config.sequence_parallel
    return norm


@contextlib.contextmanager
def stock_repairs():
    with (
        mock.patch.object(WrappedTorchNorm, "__new__", _norm_marked_as_apexs_are),
        # On 0.21 this check raises a TypeError for any MTP layer.
        mock.patch.object(
            multi_token_prediction,
            "is_inference_column_parallel_linear",
            return_value=False,
            create=True,
        ),
        # 0.16's router reads this name and never defines it.
        mock.patch.dict(vars(moe_utils), te_general_gemm=vars(moe_utils).get("te_general_gemm")),
    ):
        yield
