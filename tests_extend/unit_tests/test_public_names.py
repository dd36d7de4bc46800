"""A program that follows the release's manual keeps working. These are the names that it shows.

Change an entry only where users gain, with the upgrade step in CHANGELOG.md. Names that the manual
does not show may change freely.
"""

import inspect

import mega_adapt
import pytest
from mega_adapt import ops
from mega_adapt._engine.applying import named_features
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.moe import moe_utils

SIGNATURES = {
    mega_adapt: [
        "configure(**changes)",
        "ray_runtime_env(runtime_env=None)",
        "register_patch(target, wrapper)",
        "status()",
        "stock()",
    ],
    ops: [
        "all_gather_data_proto(data, process_group)",
        "cross_entropy(logits, target, *, group=None, ignore_index=-100, label_smoothing=0.0,"
        " logit_scale=1.0, softcap=None, z_loss=0.0, vocab_size=None, inplace_backward=False)",
        "CrossEntropyLoss(ignore_index=-100, reduction='mean', label_smoothing=0.0,"
        " logit_scale=1.0, lse_square_scale=0.0, inplace_backward=False, process_group=None,"
        " return_z_loss=False)",
        "entropy(logits, *, group=None, temperature=1.0, logit_scale=1.0, softcap=None,"
        " vocab_size=None, inplace_backward=False)",
        "log_probs_and_entropy(logits, target, *, group=None, temperature=1.0, ignore_index=-100,"
        " logit_scale=1.0, softcap=None, vocab_size=None, inplace_backward=False)",
        "linear_cross_entropy(hidden, weight, target, *, group=None, sequence_parallel=False,"
        " token_weights=None, reduction='none', ignore_index=-100, label_smoothing=0.0,"
        " logit_scale=1.0, softcap=None, z_loss=0.0, vocab_size=None, inplace_backward=False)",
        "linear_log_probs_and_entropy(hidden, weight, target, *, group=None,"
        " sequence_parallel=False, temperature=1.0, ignore_index=-100, logit_scale=1.0,"
        " softcap=None, vocab_size=None, inplace_backward=False)",
    ],
    tensor_parallel: [
        "vocab_parallel_entropy(vocab_parallel_logits, *, group=None, **options)",
        "vocab_parallel_log_probs_and_entropy(vocab_parallel_logits, target, *, group=None,"
        " **options)",
    ],
    ops.CrossEntropyLoss: [
        "forward(self, input, target, precomputed_lse=None, process_group=None)",
    ],
    moe_utils: ["get_mean(values, noop_layers=None)"],
    parallel_state: [
        "get_moe_layer_wise_logging_tracker()",
        "get_pipeline_model_parallel_split_rank()",
        "set_pipeline_model_parallel_split_rank(rank=Ellipsis, *,"
        " pipeline_model_parallel_split_rank=Ellipsis)",
        "is_rank_in_encoder_relative_position_embedding_group()",
        "is_rank_in_decoder_relative_position_embedding_group()",
        "get_encoder_relative_position_embedding_group()",
        "get_decoder_relative_position_embedding_group()",
    ],
}
FEATURES = {
    "losses",
    "head",
    "grad_buckets",
    "pipeline_layers",
    "sequence_parallel",
    "attention",
    "recompute",
    "lora",
    "fp8",
    "aux_losses",
    "parallel_state",
    "cpu",
    "layers",
    "moe",
    "optimizer",
    "upstream_fixes",
}


def name_in(signature):
    return signature.partition("(")[0]


def printable(parameter):
    """Without its annotation, and with `...` for a sentinel default, which prints its address."""
    default = ... if type(parameter.default) is object else parameter.default
    return parameter.replace(annotation=parameter.empty, default=default)


@pytest.mark.parametrize(
    ("owner", "released"),
    [
        pytest.param(owner, signature, id=name_in(signature))
        for owner, signatures in SIGNATURES.items()
        for signature in signatures
    ],
)
def test_a_signature_is_as_released(owner, released):
    name = name_in(released)
    parameters = inspect.signature(getattr(owner, name)).parameters.values()
    assert f"{name}{inspect.Signature([*map(printable, parameters)])}" == released


def test_every_exported_name_is_pinned():
    assert set(mega_adapt.__all__) == {"PatchError", *map(name_in, SIGNATURES[mega_adapt])}
    assert set(ops.__all__) == set(map(name_in, SIGNATURES[ops]))
    assert issubclass(mega_adapt.PatchError, RuntimeError)


def test_the_status_keeps_its_features_and_columns():
    rows = mega_adapt.status()
    assert {row.feature for row in rows} - {"user"} == FEATURES
    assert {"rl", "compare"} <= {feature.name for feature in named_features()}  # shown once in use
    assert set(vars(rows[0])) >= {"feature", "target", "state", "ran", "reason", "verified"}
