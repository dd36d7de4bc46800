"""The linear stand-ins, used as trainers use Transformer Engine's, against unsplit float64."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.extensions import transformer_engine as te
from megatron.core.transformer import TransformerConfig

from tests_extend.commons import initialize_model_parallel
from tests_extend.harness.machine import DEVICE
from tests_extend.unit_tests.common import DistributedTest

only_stand_ins = pytest.mark.skipif(te.HAVE_TE, reason="it is installed")

TOKENS, WIDTH, OUT, RANK = 6, 16, 12, 4


def config_of(**options):
    tp = parallel_state.get_tensor_model_parallel_world_size()
    sizes = {"num_layers": 1, "hidden_size": WIDTH, "num_attention_heads": 2}
    return TransformerConfig(tensor_model_parallel_size=tp, **sizes, **options)


def layer_of(kind, config, *sizes, **options):
    usual = {"bias": True, "skip_bias_add": False, "is_expert": "Grouped" in kind.__name__}
    if kind is te.TERowParallelLinear:
        usual["input_is_parallel"] = True
    sizes = sizes or (WIDTH, OUT)
    return kind(*sizes, config=config, init_method=config.init_method, **usual | options)


def drawn(*shapes):
    """The same on every rank."""
    draw = torch.Generator().manual_seed(0)
    return [
        torch.randn(each, generator=draw).double().to(DEVICE).requires_grad_() for each in shapes
    ]


def mine(whole, axis=0):
    return whole.chunk(dist.get_world_size(), axis)[dist.get_rank()]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected.float(), rtol=1e-4, atol=1e-4)


def unpack(result):
    """As Megatron-Bridge's adapters do: the output, the bias to add, and the GEMM's input."""
    if len(result) == 3:
        return result
    (output, normed), bias = result
    return output, bias, normed


class TestAdapters(DistributedTest):
    world_size = 1, 2

    def test_a_lora_on_the_norms_output_trains_the_merged_weight(self):
        initialize_model_parallel(self.world_size)
        splits = [(False, False)] + [(True, False), (True, True)] * (self.world_size > 1)
        for split, gathered in splits:
            for skip_bias_add in False, True:
                self.check_lora(split, gathered, skip_bias_add)

    def check_lora(self, split, gathered, skip_bias_add):
        shapes = (TOKENS, 2, WIDTH), WIDTH, (OUT, WIDTH), OUT, (RANK, WIDTH), (OUT, RANK)
        x, gamma, weight, bias, down, up, slope = drawn(*shapes, (TOKENS, 2, OUT))
        expected = F.linear(F.rms_norm(x, (WIDTH,), gamma, 1e-5), weight + up @ down, bias)
        expected.backward(slope)

        config = config_of(normalization="RMSNorm", sequence_parallel=split)
        options = {"skip_bias_add": skip_bias_add, "gather_output": False}
        base = layer_of(te.TELayerNormColumnParallelLinear, config, **options)
        base.weight.requires_grad = skip_bias_add  # frozen or not
        base.return_layernorm_output, base.return_layernorm_output_gathered = True, gathered
        plain, column = config_of(), tensor_parallel.ColumnParallelLinear
        options = {"gather_output": True, "disable_grad_reduce": split}
        first = layer_of(column, plain, WIDTH, RANK, bias=False, **options)
        second = layer_of(column, plain, RANK, OUT, bias=False)
        parts = [
            (base.weight, weight),
            (base.bias, bias),
            (first.weight, down),
            (second.weight, up),
        ]
        for parameter, whole in parts:
            parameter.data.copy_(mine(whole))
        base.layer_norm_weight.data.copy_(gamma)

        given = (mine(x) if split else x).detach().float().requires_grad_()
        output, returned, normed = unpack(base(given))
        if split and not gathered:
            normed = tensor_parallel.gather_from_sequence_parallel_region(normed)
        output = output + second(first(normed)[0])[0] + (0 if returned is None else returned)
        output.backward(mine(slope, 2).float())
        if base.layer_norm_weight.sequence_parallel:
            dist.all_reduce(base.layer_norm_weight.grad)

        assert (returned is not None) == skip_bias_add
        assert_close(output, mine(expected, 2))
        assert_close(given.grad, mine(x.grad) if split else x.grad)
        assert_close(base.layer_norm_weight.grad, gamma.grad)
        for parameter, whole in parts[not skip_bias_add :]:
            assert_close(parameter.grad, mine(whole.grad))


@only_stand_ins
class TestSplit(DistributedTest):
    world_size = 2

    def test_collectives_follow_the_attributes_as_they_are_at_the_call(self):
        initialize_model_parallel(2)
        config = config_of(sequence_parallel=True)
        column = layer_of(te.TEColumnParallelLinear, config, bias=False)
        row = layer_of(te.TERowParallelLinear, config, OUT, WIDTH, bias=False)
        x, first, second = drawn((TOKENS, 2, WIDTH), (OUT, WIDTH), (WIDTH, OUT))
        column.weight.data.copy_(mine(first))
        row.weight.data.copy_(mine(second, 1))

        def check(given, expected, gradient):
            given = given.detach().float().requires_grad_()
            output = row(column(given)[0])[0]
            assert_close(output, expected)
            assert_close(torch.autograd.grad(output.sum(), given)[0], gradient)

        whole, part = x @ first.T @ second.T, x @ mine(first).T @ mine(second, 1).T
        (of_whole,), (of_part,) = (torch.autograd.grad(each.sum(), x) for each in (whole, part))
        check(mine(x), mine(whole), mine(of_whole))
        column.sequence_parallel = row.sequence_parallel = False
        check(x, whole, of_whole)
        column.parallel_mode = row.parallel_mode = None
        check(x, part, of_part)

    def test_classes_and_sizes_are_those_that_trainers_look_for(self):
        initialize_model_parallel(2)
        kinds = (
            te.TEColumnParallelLinear,
            te.TELayerNormColumnParallelLinear,
            te.TERowParallelLinear,
        )
        column, normed, row = layers = [layer_of(kind, config_of()) for kind in kinds]
        assert [isinstance(each, te.TELinear) for each in layers] == [True, False, True]
        assert not isinstance(normed, te.TEColumnParallelLinear)
        for layer in column, normed:
            assert isinstance(layer, tensor_parallel.ColumnParallelLinear)
            assert not hasattr(layer, "input_size")
            assert not hasattr(layer, "output_size")
        assert isinstance(row, tensor_parallel.RowParallelLinear)
        assert (row.input_size, row.output_size) == (WIDTH, OUT)
        layers += [
            layer_of(te.TELinear, config_of(), parallel_mode="duplicated", is_expert=True),
            layer_of(te.TERowParallelGroupedLinear, config_of(), 2, WIDTH, OUT),
            layer_of(te.TEGroupedLinear, config_of(), 2, WIDTH, OUT, parallel_mode=None),
        ]
        assert [
            (it.parallel_mode, it.tp_size, it.in_features, it.out_features) for it in layers
        ] == [
            *[("column", 2, WIDTH, OUT // 2)] * 2,
            ("row", 2, WIDTH // 2, OUT),
            (None, 1, WIDTH, OUT),
            (None, 1, WIDTH // 2, OUT),
            (None, 1, WIDTH, OUT),
        ]
        assert "TP=2" in repr(column)

    def test_a_gated_experts_partition_stride_says_how_its_rows_are_split(self):
        """Each rank holds half of the gate and then half of the rest, which is a stride of 2."""
        initialize_model_parallel(2)
        config = config_of(use_cpu_initialization=True)
        config.init_method = lambda whole: whole.copy_(torch.arange(OUT)[:, None])
        weight = layer_of(te.TEColumnParallelLinear, config, is_expert=True, stride=2).weight
        gate, up = torch.arange(OUT).chunk(2)
        assert weight[:, 0].tolist() == [*mine(gate), *mine(up)]
        assert weight.partition_stride == 2

    def test_a_bare_grouped_linear_saves_each_ranks_experts(self, tmp_path):
        initialize_model_parallel(expert_model_parallel_size=2)
        config = config_of(expert_model_parallel_size=2, num_moe_experts=4)
        layer = layer_of(te.TEGroupedLinear, config, 2, WIDTH, OUT, parallel_mode=None)
        assert not layer.weight0.allreduce
        dist_checkpointing.save(layer._sharded_state_dict_grouped(None, "a."), str(tmp_path))
        saved = dist_checkpointing.load_plain_tensors(str(tmp_path))["a.weight"]
        assert_close(torch.stack([layer.weight0, layer.weight1]).cpu(), mine(saved).cpu())


@only_stand_ins
class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("passes_main_grad", [False, True])
    def test_grouped_weights_come_through_the_methods_that_trainers_replace(self, passes_main_grad):
        initialize_model_parallel()

        def rounded(weight):
            result = weight + ((weight * 8).round() / 8 - weight).detach()
            if passes_main_grad and hasattr(weight, "main_grad"):  # as slime's INT4 training does
                result.main_grad = weight.main_grad
            return result

        config = config_of(gradient_accumulation_fusion=True)
        layer = layer_of(te.TEColumnParallelGroupedLinear, config, 2, WIDTH, OUT)
        x, weights, biases = drawn((5, WIDTH), (2, OUT, WIDTH), (2, OUT))
        for weight, values in zip(layer._get_weight_tensors(), weights, strict=True):
            weight.data.copy_(values)
            weight.main_grad = torch.zeros_like(weight)
        own = layer._get_weight_tensors
        layer._get_weight_tensors = lambda: [rounded(weight) for weight in own()]
        layer._get_bias_tensors = lambda: list(biases.detach().float())

        expected = torch.cat([*map(F.linear, x.split([2, 3]), rounded(weights), biases)])
        expected.square().sum().backward()
        output, _ = layer(x.detach().float(), torch.tensor([2, 3]))
        output.square().sum().backward()
        assert_close(output, expected)
        found = [it.main_grad + (0 if it.grad is None else it.grad) for it in own()]
        assert_close(torch.stack(found), weights.grad)

    def test_a_single_weight_comes_through_that_method_too(self):
        initialize_model_parallel()
        x, weight = drawn((TOKENS, 2, WIDTH), (OUT, WIDTH))
        for kind in te.TEColumnParallelLinear, te.TERowParallelLinear:
            layer = layer_of(kind, config_of())
            layer._get_weight_tensors = lambda: [weight.float()]
            assert_close(layer(x.float())[0], x @ weight.T)

    @pytest.mark.parametrize("way", ["reset_parameters", "to_empty"])
    def test_on_the_meta_device_weights_take_no_memory_and_later_get_the_same_values(self, way):
        def build(**options):
            initialize_model_parallel()
            config = config_of(layernorm_zero_centered_gamma=way == "to_empty", **options)
            return torch.nn.Sequential(
                te.TENorm(config, WIDTH),
                layer_of(te.TELayerNormColumnParallelLinear, config, stride=2),
                layer_of(te.TERowParallelLinear, config),
                layer_of(te.TELinear, config, parallel_mode="duplicated"),
                layer_of(te.TEColumnParallelGroupedLinear, config, 2, WIDTH, OUT),
            )

        expected, model = build(), build(init_model_with_meta_device=True)
        assert all(parameter.is_meta for parameter in model.parameters())
        for module in model:
            module.to_empty(device=DEVICE) if way == "to_empty" else module.reset_parameters()
        for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
            assert torch.equal(found, wanted)
            assert vars(found) == vars(wanted) != {}

    def test_what_we_cannot_honour_is_refused_by_name(self):
        initialize_model_parallel()
        config = config_of()
        for kind, name, value in [
            (te.TEColumnParallelLinear, "gather_output", True),
            (te.TEColumnParallelLinear, "skip_weight_param_allocation", True),
            (te.TELayerNormColumnParallelLinear, "is_expert", True),
            (te.TERowParallelLinear, "input_is_parallel", False),
            (te.TERowParallelLinear, "from_a_later_release", 1),
        ]:
            with pytest.raises((ValueError, TypeError), match=name):
                layer_of(kind, config, **{name: value})
        layer = layer_of(te.TELayerNormColumnParallelLinear, config)
        layer.fp8, layer.use_bias, layer.ub_overlap_ag_fprop = False, True, False  # as they are
        for name, value in {"fp8": True, "apply_bias": False, "normalization": "RMSNorm"}.items():
            with pytest.raises(ValueError, match=f"TELayerNormColumnParallelLinear.{name} "):
                setattr(layer, name, value)
