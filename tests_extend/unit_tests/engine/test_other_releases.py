"""Releases that do not exist yet, and libraries that patch the same names.

A skeleton of Megatron stands in for them. The real one is in every other test.
"""

import re
import textwrap

import pytest

from tests_extend.harness.processes import run_code, write_files

PLAIN = "tensor_parallel/cross_entropy.py"
SKELETON = {
    "__init__.py": "from . import parallel_state, tensor_parallel",
    "package_info.py": "__version__ = '0.99.0+1a2b3c'",
    "parallel_state.py": """
        def initialize_model_parallel(**options): pass
        def destroy_model_parallel(): pass
        create_group = default_position_embedding_ranks = is_initialized = None
        get_pipeline_model_parallel_group = get_position_embedding_group = None
        def get_tensor_model_parallel_group(): pass
    """,
    "tensor_parallel/__init__.py": "from .cross_entropy import vocab_parallel_cross_entropy",
    PLAIN: "def vocab_parallel_cross_entropy(vocab_parallel_logits, target): return 'stock'",
    "fusions/fused_cross_entropy.py": """
        def fused_vocab_parallel_cross_entropy(vocab_parallel_logits, target, tp_group): pass
    """,
    "models/common/language_module/language_module.py": """
        class LanguageModule:
            def compute_language_model_loss(self, labels, logits): pass
    """,
    "distributed/param_and_grad_buffer.py": """
        class _ParamAndGradBucket: pass
        class _ParamAndGradBucketGroup: pass
    """,
    "distributed/distributed_data_parallel.py": "class DistributedDataParallel: pass",
    "distributed/finalize_model_grads.py": "def finalize_model_grads(model): pass",
    "distributed/reduce_scatter_with_fp32_accumulation.py": """
        class _ReduceScatterWithFP32AccumulationWorkHandle:
            def wait(self): self.all_to_all_handle, self.output_tensor, self.world_size
    """,
    "optimizer/optimizer.py": """
        class ChainedOptimizer: pass
        class MixedPrecisionOptimizer: pass
        class Float16OptimizerWithFloat16Params: pass
        class FP32Optimizer: pass
    """,
    "optimizer/distrib_optimizer.py": "class DistributedOptimizer: pass",
    "tensor_parallel/layers.py": "class ColumnParallelLinear: pass",
    "transformer/dot_product_attention.py": "class DotProductAttention: pass",
    "transformer/torch_norm.py": "class WrappedTorchNorm: pass",
    "transformer/transformer_config.py": "class TransformerConfig: pass",
    "transformer/transformer_block.py": "",
    "transformer/transformer_layer.py": "",
    "transformer/moe/moe_layer.py": "class MoELayer: pass",
    "transformer/moe/moe_utils.py": "def router_gating_linear(inp, weight, bias, router_dtype): 0",
    "transformer/moe/router.py": "class TopKRouter: pass",
    "models/gpt/gpt_layer_specs.py": "",
    "utils.py": "def drain_embedding_wgrad_compute(): pass",
}


@pytest.fixture
def on_release(tmp_path):
    def run(changes, code, **options):
        files = {f"megatron/core/{k}": v for k, v in (SKELETON | changes).items() if v is not None}
        write_files(tmp_path, {**files, "megatron/__init__.py": ""})
        return run_code(textwrap.dedent(code), path=[tmp_path], **options)

    return run


BROKEN = {
    "module gone": {"fusions/fused_cross_entropy.py": None},
    "module left empty and never imported": {"fusions/fused_cross_entropy.py": ""},
    "function renamed": {PLAIN: "def loss(): pass", "tensor_parallel/__init__.py": ""},
    "parameter renamed": {PLAIN: "def vocab_parallel_cross_entropy(logits, target): pass"},
}


@pytest.mark.parametrize("change", BROKEN)
def test_a_lost_target_fails_every_attempt_until_the_feature_is_off(on_release, change):
    result = on_release(
        BROKEN[change],
        """
        import mega_adapt
        for attempt in range(3):
            try:
                import megatron.core
            except mega_adapt.PatchError as error:
                print(error)
        assert "failed" in [row.state for row in mega_adapt.status()]
        mega_adapt.configure(disable="losses")
        import megatron.core
        megatron.core.parallel_state.initialize_model_parallel()
        """,
    )
    errors = result.stdout.splitlines()
    assert len(errors) == 3
    for error in errors:
        assert "'losses' to megatron-core 0.99.0: " in error
        assert "MEGA_ADAPT_DISABLE=losses" in error


def test_a_target_that_no_longer_reads_what_we_rely_on_is_refused(on_release):
    code = "import mega_adapt, megatron.core.distributed.reduce_scatter_with_fp32_accumulation"
    error = on_release({}, code, fails=True).stderr.splitlines()[-1]
    assert "no longer uses all_to_all_output_tensor" in error
    assert "MEGA_ADAPT_DISABLE=grad_buckets" in error


def test_a_caught_failure_still_stops_initialisation(on_release):
    on_release(
        {"models/common/language_module/language_module.py": "class LanguageModule: pass"},
        """
        import mega_adapt, megatron.core, pytest
        with pytest.raises(mega_adapt.PatchError):
            import megatron.core.models.common.language_module.language_module
        with pytest.raises(mega_adapt.PatchError, match="compute_language_model_loss"):
            megatron.core.parallel_state.initialize_model_parallel()
        """,
    )


def test_a_new_argument_goes_to_stock_only_when_it_is_set(on_release):
    function = """
        def vocab_parallel_cross_entropy(
            vocab_parallel_logits, target, temperature=1.0, label_smoothing=0.0, *, mask=None
        ):
            return 'stock'
    """
    result = on_release(
        {PLAIN: function},
        """
        import math, mega_adapt, torch
        from megatron.core.tensor_parallel import vocab_parallel_cross_entropy as loss
        x, y = torch.zeros(1, 4), torch.tensor([0])
        assert loss(x, y, 0.5) == loss(x, y, 0.5) == loss(x, y, mask=y) == "stock"
        row = mega_adapt.status()[0]
        assert not row.ran and "temperature" in row.reason and "mask" in row.reason
        for ours in loss(x, y), loss(x, y, 1, 0.1, mask=None):
            assert math.isclose(ours, math.log(4), rel_tol=1e-6)
        assert mega_adapt.status()[0].ran
        """,
    )
    assert result.stderr.count("sets temperature") == 1
    assert result.stderr.count("mega_adapt 0.1.0 on megatron-core 0.99.0: losses active") == 1


def test_transformer_engines_loss_is_served_unless_the_call_needs_more(on_release):
    """Its real one needs a GPU, and is in system_tests/test_stacks.py."""
    function = """
        class TELinear: pass
        TEColumnParallelLinear = TELayerNormColumnParallelLinear = TERowParallelLinear = TELinear
        TEGroupedLinear = TEColumnParallelGroupedLinear = TERowParallelGroupedLinear = TELinear
        TEDotProductAttention = TELinear
        def te_parallel_cross_entropy(
            logits, labels, tp_group, is_cg_capturable=False, overwrite_input=True,
            return_argmax=False, grad_fp8_format=None,
        ):
            return 'theirs'
    """
    result = on_release(
        {"extensions/transformer_engine.py": function},
        """
        import mega_adapt, torch, torch.distributed as dist
        from megatron.core.extensions.transformer_engine import te_parallel_cross_entropy as loss
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        x, y, group = torch.randn(2, 1, 5), torch.tensor([[3], [-100]]), dist.group.WORLD
        assert loss(x, y, group, return_argmax=True) == "theirs"
        assert loss(x, y, group, grad_fp8_format="e4m3") == "theirs"
        assert loss(x, y, None) == loss(x, y[:, 0], group) == "theirs"
        true_leaf = x.double().requires_grad_()
        true = torch.nn.functional.cross_entropy(true_leaf[:, 0], y[:, 0], reduction="none")
        true.sum().backward()
        for overwrite in True, False:
            leaf = x.clone().requires_grad_()
            ours = loss(leaf, y, group, True, overwrite_input=overwrite)
            (gradient,) = torch.autograd.grad(ours.sum(), leaf)
            wanted = true.float(), true_leaf.grad.float()
            torch.testing.assert_close((ours[:, 0], gradient), wanted)
            assert torch.equal(leaf, gradient if overwrite else x)
        """,
    )
    assert "MTP's guesses" in result.stderr
    assert "sets grad_fp8_format" in result.stderr


@pytest.mark.parametrize("who_is_first", ["we", "they"])
@pytest.mark.parametrize("module", ["tensor_parallel", "tensor_parallel.cross_entropy"])
def test_another_librarys_loss_is_kept_and_shows_as_displaced(on_release, who_is_first, module):
    on_release(
        {},
        f"""
        import functools
        if {who_is_first == "we"}:
            import mega_adapt
        from megatron.core import tensor_parallel

        def theirs(*args): return "theirs"
        if {module != "tensor_parallel"}:
            functools.update_wrapper(theirs, {module}.vocab_parallel_cross_entropy)
        {module}.vocab_parallel_cross_entropy = theirs

        import mega_adapt
        assert {module}.vocab_parallel_cross_entropy is theirs
        row = mega_adapt.status()[0]
        assert row.state == "displaced" and "replaced by __main__" in row.reason, row
        """,
    )


@pytest.mark.parametrize("initialises", [True, False])
def test_a_feature_steps_aside_whole_when_a_target_is_replaced_after_our_import(
    on_release, initialises
):
    result = on_release(
        {},
        f"""
        import mega_adapt, torch
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.fusions import fused_cross_entropy as fused
        ours = fused.fused_vocab_parallel_cross_entropy
        fused.fused_vocab_parallel_cross_entropy = print
        if {initialises}:
            parallel_state.initialize_model_parallel()
        call = torch.zeros(1, 1), torch.tensor([0])
        assert tensor_parallel.vocab_parallel_cross_entropy(*call) == "stock"
        row = mega_adapt.status()[0]
        assert (row.state, row.ran) == ("displaced", False) and "by builtins" in row.reason
        print(mega_adapt.status())
        fused.fused_vocab_parallel_cross_entropy = ours
        parallel_state.initialize_model_parallel()
        assert tensor_parallel.vocab_parallel_cross_entropy(*call) == 0
        """,
    )
    assert result.stderr.count("so the feature stepped aside") == 1
    assert re.search("^losses +displaced, has not run; ", result.stdout, re.MULTILINE)
    assert max(map(len, result.stdout.splitlines())) <= 100


def test_a_wrapper_that_calls_our_patch_keeps_the_feature_on(on_release):
    code = """
        import functools, mega_adapt, torch, wrapt
        from megatron.core import parallel_state, tensor_parallel

        ours = tensor_parallel.vocab_parallel_cross_entropy
        def timed(function): return functools.wraps(function)(lambda *args: function(*args))
        for wrapper in (
            timed(timed(ours)),
            lambda *args: ours(*args),
            functools.partial(ours),
            wrapt.FunctionWrapper(ours, lambda function, _, args, kwargs: function(*args)),
        ):
            tensor_parallel.vocab_parallel_cross_entropy = wrapper
            parallel_state.initialize_model_parallel()
            assert wrapper(torch.zeros(1, 1), torch.tensor([0])) == 0
            assert mega_adapt.status()[0].state == "active"
    """
    on_release({}, code)


def test_a_late_import_knows_megatrons_own_classes_and_decorators(on_release):
    files = {
        PLAIN: "import torch\n@torch.no_grad()\n" + SKELETON[PLAIN],
        "fusions/fused_cross_entropy.py": """
            class fused_vocab_parallel_cross_entropy:
                def __init__(self, vocab_parallel_logits, target, tp_group): pass
        """,
    }
    code = """
        import megatron.core.fusions.fused_cross_entropy, mega_adapt
        assert [row.state for row in mega_adapt.status()[:2]] == ["active"] * 2
    """
    on_release(files, code)


@pytest.mark.parametrize(
    ("holding", "described"),
    [
        ("table = {'loss': get()}", "entry named 'loss'"),
        ("def step(loss=get()): pass", "a tuple object"),
        ("step = (lambda loss: lambda: loss)(get())", "a cell object"),
        ("class Model: loss = staticmethod(get())", "staticmethod"),
    ],
)
def test_a_late_import_names_what_holds_the_original(on_release, holding, described):
    result = on_release(
        {},
        f"""
        from megatron.core import tensor_parallel
        def get(): return tensor_parallel.vocab_parallel_cross_entropy
        {holding}
        import mega_adapt
        """,
        fails=True,
    )
    assert "mega_adapt.PatchError" in result.stderr
    assert described in result.stderr


def test_a_late_import_inside_a_function_sees_its_variables(on_release):
    code = """
        def main():
            from megatron.core.tensor_parallel import vocab_parallel_cross_entropy as loss
            import mega_adapt
        main()
    """
    assert "the variable 'loss' in main()" in on_release({}, code, fails=True).stderr


def test_an_import_from_inside_megatron_is_whole_or_raises(on_release):
    inside = SKELETON[PLAIN] + "\nimport mega_adapt"
    assert "half imported" in on_release({PLAIN: inside}, "import megatron.core", fails=True).stderr


def test_turning_a_feature_on_later_patches_or_keeps_the_old_settings(on_release):
    on_release(
        {},
        """
        import mega_adapt, pytest
        from megatron.core.tensor_parallel import vocab_parallel_cross_entropy as loss
        held = [loss]
        with pytest.raises(mega_adapt.PatchError, match="held by a list"):
            mega_adapt.configure(disable="")
        assert mega_adapt.status()[0].state == "disabled" and loss(1, 2) == "stock"
        del held
        mega_adapt.configure(disable="")
        assert mega_adapt.status()[0].state == "active" and loss.__wrapped__(1, 2) == "stock"
        """,
        MEGA_ADAPT_DISABLE="losses",
    )


def test_a_users_patch_wraps_ours_wherever_the_release_keeps_it(on_release):
    on_release(
        {},
        """
        import mega_adapt, torch
        mega_adapt.register_patch(
            "megatron.core.ops.loss.cross_entropy:vocab_parallel_cross_entropy",
            lambda original: lambda *args: ("mine", original(*args)),
        )
        from megatron.core.tensor_parallel import vocab_parallel_cross_entropy as loss
        assert loss(torch.zeros(1, 1), torch.tensor([0])) == ("mine", 0)
        assert [row.state for row in mega_adapt.status() if row.ran] == ["active", "active"]
        with mega_adapt.stock():
            assert loss(1, 2) == ("mine", "stock")
        """,
    )
