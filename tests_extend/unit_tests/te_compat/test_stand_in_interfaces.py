"""Reads the installed sources, so that a new release cannot add what a stand-in would ignore."""

import ast
import importlib.util
import inspect
from pathlib import Path

import pytest
from megatron.core.extensions import transformer_engine
from megatron.core.transformer.dot_product_attention import DotProductAttention

# isort: split
from mega_adapt.patches.te_compat import attention, flags, grouped_linears, linears
from mega_adapt.patches.te_compat.module import FIXED

OURS = {
    name: kind
    for module in (attention, grouped_linears, linears)
    for name, kind in vars(module).items()
    if name.startswith("TE")
}
TE_CLASSES = {
    "module/base.py": "TransformerEngineBaseModule",
    "module/linear.py": "Linear",
    "module/layernorm_linear.py": "LayerNormLinear",
    "module/grouped_linear.py": "GroupedLinear",
    "module/layernorm.py": "LayerNorm",
    "module/rmsnorm.py": "RMSNorm",
    "ops/basic/layer_norm.py": "LayerNorm",
    "ops/basic/rmsnorm.py": "RMSNorm",
    "attention/dot_product_attention/dot_product_attention.py": "DotProductAttention",
}

# The stand-ins read these whenever they need them.
HONOURED = """
config weight bias layer_norm_bias weight_names bias_names num_gemms eps zero_centered_gamma
parallel_mode tp_group tp_size sequence_parallel fuse_wgrad_accumulation init_method stride
rng_tracker_name return_layernorm_output return_layernorm_output_gathered
attention_dropout attention_type attn_mask_type cp_group layer_number softcap softmax_offset
softmax_scale window_size
"""
# These choose kernels, overlap and caches, describe the module, or act only with what is refused.
CHANGE_NO_RESULT = """
ub_name ub_bulk_dgrad ub_bulk_wgrad ub_overlap_ag ub_overlap_rs ub_overlap_ag_dgrad
ub_overlap_ag_fprop ub_overlap_rs_dgrad ub_overlap_rs_fprop symmetric_ar_type save_original_input
fwd_ln_sm_margin bwd_ln_sm_margin inf_ln_sm_margin use_grouped_tensor is_first_microbatch
disable_parameter_transpose_cache fsdp_group fsdp_wrapped num_splits deterministic
cp_comm_type cp_global_ranks cp_stream rng_states_tracker te_forward_mask_type
kept_packed_seq_params
name logger next_iter_when_debug_should_be_run in_features out_features parameter_split_sizes
params_dtype tp_rank expert_parallel master_weight num_attention_heads num_gqa_groups
num_gqa_groups_per_partition hidden_size_per_attention_head_k hidden_size_per_attention_head_v
fp8_initialized fp8_meta_tensors_initialized preserve_high_precision_init_val
bi_tp_reduce_by_caller current_max_attn_logits
"""
FIELDS_THAT_CHANGE_NO_RESULT = (
    "tp_comm_",
    "disable_parameter_transpose_cache",
    "flash_attention_ver",
)
# Our `attention` feature reads the first two. The groups that a module is given say the others.
FIELDS_READ_ELSEWHERE = {
    *("attention_cp_layout", "deterministic_mode"),
    *("tensor_model_parallel_size", "expert_tensor_parallel_size"),
}


def classes_in(path, names):
    nodes = ast.walk(ast.parse(Path(path).read_text()))
    found = {it.name: it for it in nodes if isinstance(it, ast.ClassDef) and it.name in names}
    assert found.keys() == set(names)
    return found


def method(node, name):
    return next((it for it in node.body if getattr(it, "name", "") == name), ast.Pass())


def attributes(node, owners, use=ast.Load):
    named = [it for it in ast.walk(node) if isinstance(it, ast.Attribute)]
    return {it.attr for it in named if ast.unparse(it.value) in owners and type(it.ctx) is use}


def unknown_attributes(node):
    known = FIXED | {*HONOURED.split(), *CHANGE_NO_RESULT.split()}
    found = attributes(method(node, "__init__"), ["self"], ast.Store)
    return {name for name in found - known if not name.startswith("_")}


@pytest.fixture(scope="module")
def wrappers():
    return classes_in(transformer_engine.__file__, OURS)


@pytest.mark.parametrize("name", OURS)
def test_every_argument_of_megatrons_wrapper_is_taken_by_name(wrappers, name):
    bases = [base for base in OURS[name].__mro__ if "te_compat" in base.__module__]
    for function in "__init__", "forward":
        nodes = ast.walk(method(wrappers[name], function))
        theirs = next((it.args + it.kwonlyargs for it in nodes if type(it) is ast.arguments), [])
        ours = [inspect.signature(vars(it)[function]) for it in bases if function in vars(it)]
        assert {it.arg for it in theirs} <= {it for each in ours for it in each.parameters}
        # So that any other is a TypeError.
        assert all(it.kind is not it.VAR_KEYWORD for it in ours[-1].parameters.values())


def test_every_config_field_that_the_wrappers_read_is_read_or_refused(wrappers):
    sources = [path.read_text() for path in Path(linears.__file__).parent.glob("*.py")]
    source = "".join([*sources, inspect.getsource(DotProductAttention)])
    listed = FIELDS_READ_ELSEWHERE | flags._WATCHED
    fields = set().union(*(attributes(it, ["config", "self.config"]) for it in wrappers.values()))
    assert "layernorm_zero_centered_gamma" in fields
    assert not {
        field
        for field in fields - listed
        if not field.startswith(FIELDS_THAT_CHANGE_NO_RESULT)
        and f"config.{field}" not in source
        and f'"{field}"' not in source
    }


def test_every_attribute_of_megatrons_wrappers_is_honoured_or_refused(wrappers):
    assert not set().union(*map(unknown_attributes, wrappers.values()))


def test_every_attribute_of_transformer_engines_modules_is_honoured_or_refused():
    if not (package := importlib.util.find_spec("transformer_engine")):
        pytest.skip("needs Transformer Engine")
    for file, name in TE_CLASSES.items():
        node = classes_in(Path(package.origin).parent / "pytorch" / file, [name])[name]
        assert not unknown_attributes(node), name
