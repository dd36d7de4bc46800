"""Our two keywords on TransformerConfig."""

import copy
import dataclasses
import inspect
import json
import pickle
import re
import types

import mega_adapt
import pytest
import torch
from mega_adapt.patches.pipeline_layers.noop_layer import NoopLayer
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from tests_extend.commons import initialize_model_parallel
from tests_extend.support.models import small_gpt
from tests_extend.support.pipelines import small_config
from tests_extend.unit_tests.common import DistributedTest

LAYOUT = "pipeline_model_parallel_layout"
SPLIT = [[0, 1], [1, 1], [1, 1], [3, 0]]
OURS = {"pipeline_num_transformer_layers": "[[0,1],[1,1]*2,[3,0]]", "noop_layers": "0,7"}


def assert_has_ours(config):
    assert config.pipeline_num_transformer_layers == SPLIT
    assert config.noop_layers == {0, 7}
    assert str(config.pipeline_model_parallel_layout) == "E|t|t|ttt|t|t|t|L"
    assert config.virtual_pipeline_model_parallel_size == 2


def test_any_ranks_share_can_be_asked_for():
    config = small_config(8, pp=4, **OURS)
    for ask, expected in (
        (get_num_layers_to_build, SPLIT),
        (get_transformer_layer_offset, [[0, 5], [0, 6], [1, 7], [2, 8]]),
    ):
        assert [[ask(config, chunk, rank) for chunk in (0, 1)] for rank in range(4)] == expected


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda config: pickle.loads(pickle.dumps(config)),
    ],
)
def test_copies_keep_them(duplicate):
    assert_has_ours(duplicate(small_config(8, pp=4, **OURS)))
    assert duplicate(small_config(8)).noop_layers is None


def by_field(config):
    """As Megatron-Bridge stores a config. What JSON can hold goes through it."""
    fields = {f.name: getattr(config, f.name) for f in dataclasses.fields(config) if f.init}
    plain = {name: value for name, value in fields.items() if type(value) in (bool, int, str)}
    layout = config.pipeline_model_parallel_layout
    return fields | json.loads(json.dumps(plain)) | {LAYOUT: layout and str(layout)}


def test_a_config_that_is_stored_field_by_field_describes_the_same_model():
    config = small_config(8, pp=4, **OURS)
    for _ in range(2):
        config = TransformerConfig(**by_field(config))
        assert config.noop_layers == dataclasses.replace(config).noop_layers == {0, 7}
        assert str(config.pipeline_model_parallel_layout) == "E|t|t|ttt|t|t|t|L"
    cleared = dataclasses.replace(config, noop_layers=None)
    assert cleared.noop_layers is TransformerConfig(**by_field(cleared)).noop_layers is None


def test_a_split_goes_when_its_layout_is_cleared_on_one_stage():
    config = small_config(8, pp=4, **OURS)
    cleared = {LAYOUT: None, "virtual_pipeline_model_parallel_size": None}
    alone = dataclasses.replace(config, pipeline_model_parallel_size=1, **cleared)
    assert (alone.pipeline_num_transformer_layers, alone.noop_layers) == (None, {0, 7})
    with pytest.raises(ValueError, match="4 rows for 2 pipeline ranks"):
        dataclasses.replace(config, pipeline_model_parallel_size=2, **cleared)


@dataclasses.dataclass
class Extended(TransformerConfig):
    extra: int = 0

    def __post_init__(self):
        super().__post_init__()


@dataclasses.dataclass
class WithItsOwnField(TransformerConfig):
    noop_layers: str | None = None


@pytest.mark.parametrize("config_class", [MLATransformerConfig, Extended, WithItsOwnField])
def test_subclasses_take_them(config_class):
    sizes = {"num_layers": 8, "hidden_size": 16, "num_attention_heads": 2}
    pipeline = {"pipeline_model_parallel_size": 4, "pipeline_dtype": torch.float32}
    assert_has_ours(config_class(**sizes, **pipeline, **OURS))
    assert_has_ours(dataclasses.replace(config_class(**sizes, **pipeline), **OURS))


def test_without_them_a_config_is_stocks():
    config = small_config(8, pp=4)
    fields = [field.name for field in dataclasses.fields(config)]
    assert not OURS.keys() & {*fields, *vars(config), *vars(dataclasses.replace(config))}
    assert list(inspect.signature(TransformerConfig).parameters) == [
        field.name for field in dataclasses.fields(config) if field.init
    ]
    assert config.pipeline_model_parallel_layout is None
    assert not config.hetereogenous_dist_checkpoint


@pytest.mark.parametrize(
    ("split", "options", "cause"),
    [
        ("[2,2,2,1]", {}, "adds up to 7 layers, and the model has 8"),
        ("[2,2,2,3]", {}, "adds up to 9 layers"),
        ("[4,4]", {}, "2 rows for 4 pipeline ranks"),
        ("", {}, "0 rows"),
        ("[[1,1],[2],[1,1],[1,1]]", {}, "rows have 1 and 2 chunks"),
        ("[[]*4]", {}, "rows have 0 chunks"),
        ("[3,3,3,-1]", {}, "'-1' is not a whole number"),
        ([2, 2, 2.5, 1.5], {}, "2.5 is not a whole number"),
        ("[2*5000]", {}, "limit of 4096"),
        ("[[4,4]]", {"pp": 1}, "need more than one pipeline rank"),
        ("[2*4]", {"virtual_pipeline_model_parallel_size": 2}, "parallel_size is 2"),
        ("[2*4]", {"num_layers_in_first_pipeline_stage": 2}, "first_pipeline_stage (2) splits"),
        ("[2*4]", {"account_for_loss_in_pipeline_split": True}, "account_for_loss"),
        ("[2*4]", {"pipeline_model_parallel_layout": "Et|t|t|t*5L"}, "(Et|t|t|t*5L) splits"),
        ("auto", {}, "'auto, vocab_size=32000, seq_length=4096'"),
    ],
)
def test_a_bad_split_gives_the_numbers_and_one_that_works(split, options, cause):
    with pytest.raises(ValueError, match=re.escape(cause)) as error:
        small_config(8, **{"pp": 4, **options}, pipeline_num_transformer_layers=split)
    (offered,) = re.findall(r"(\S+) would work", str(error.value))
    kept = {name: value for name, value in options.items() if name.startswith(("pp", "virtual"))}
    config = small_config(8, **{"pp": 4, **kept}, pipeline_num_transformer_layers=offered)
    assert sum(map(sum, config.pipeline_num_transformer_layers)) == 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"noop_layers": [8]}, "the 8 layers are 0 to 7"),
        ({"noop_layers": [0], "is_hybrid_model": True}, "hybrid model"),
        ({"pipeline_num_transformer_layers": [8], "is_hybrid_model": True}, "hybrid model"),
        ({"noop_layers": [0], "cuda_graph_impl": "local"}, "layer by layer"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        small_config(8, **options)


def test_auto_makes_room_for_a_heavy_head():
    def split(vocab):
        auto = f"auto, vocab_size={vocab}, seq_length=8"
        return small_config(8, pp=2, pipeline_num_transformer_layers=auto)

    assert split(16).pipeline_num_transformer_layers == [[4], [4]]
    assert split(50_000).pipeline_num_transformer_layers == [[8], [0]]


class TestOneRank(DistributedTest):
    world_size = 1

    def test_options_set_on_a_finished_config_apply_or_raise(self):
        initialize_model_parallel()

        def built(**attributes):
            def model(config, *args, **kwargs):
                vars(config).update(attributes)
                return type(small_gpt())(config, *args, **kwargs)

            return small_gpt(model)

        assert list(built().decoder.layers.parameters())
        noop = built(noop_layers="0").decoder.layers
        assert not list(noop.parameters())
        assert pickle.loads(pickle.dumps(noop))[0].layer_number == 1
        with pytest.raises(ValueError, match="changed after the config was made"):
            built(pipeline_num_transformer_layers="[1]")

    def test_a_copy_for_another_model_has_that_models_layers_or_raises(self):
        initialize_model_parallel()

        def real_layers(config, **changes):
            vars(config := copy.deepcopy(config)).update(changes)
            block = TransformerBlock(config, get_gpt_layer_local_spec())
            return sum(not isinstance(layer, NoopLayer) for layer in block.layers)

        language = small_config(8, noop_layers="0,1")
        assert real_layers(TransformerConfig(**by_field(language))) == 6
        with pytest.raises(ValueError, match=r"copied from one of 8 .* noop_layers to None"):
            real_layers(language, num_layers=6)
        assert real_layers(language, num_layers=6, noop_layers=None) == 6
        assert real_layers(language, num_layers=6, noop_layers=[0, 1]) == 4
        with pytest.raises(ValueError, match="changed after the config was made"):
            real_layers(small_config(8, pipeline_num_transformer_layers=[8]), num_layers=6)

        split = small_config(8, pp=2, pipeline_num_transformer_layers=[5, 3])
        alone = {"pipeline_model_parallel_size": 1, LAYOUT: None}
        assert real_layers(split, **alone) == 8
        assert real_layers(split, **alone, num_layers=6) == 6
        assert "was dropped" in str(mega_adapt.status())

    def test_a_hybrid_stack_refuses_them(self):
        try:
            from megatron.core.models.hybrid.hybrid_block import HybridStack as Stack
        except ImportError:
            from megatron.core.ssm.mamba_block import MambaStack as Stack
        with pytest.raises(ValueError, match="hybrid model"):
            Stack(small_config(2, noop_layers=[0]), None)

    def test_they_are_never_ignored_when_the_feature_is_off(self):
        with mega_adapt.stock():
            assert_has_ours(small_config(8, pp=4, **OURS))
        mega_adapt.configure(disable="pipeline_layers")
        for name, value in OURS.items():
            with pytest.raises(ValueError, match="which is disabled"):
                small_config(8, pp=4, **{name: value})


def test_under_cpu_offloading_a_noop_layer_has_an_autograd_node_of_its_own():
    """Transformer Engine hooks each layer's node, and two hooks on one would run out of order."""
    config = types.SimpleNamespace(recompute_granularity=None, cpu_offloading=True)
    hidden = torch.randn(3, requires_grad=True) * 2
    output, _ = NoopLayer(config, 1, 0, ends_idle_chunk=False)(hidden)
    assert torch.equal(output, hidden)
    assert output.grad_fn is not hidden.grad_fn
