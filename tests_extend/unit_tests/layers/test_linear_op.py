"""The one linear op against float64, and against the collectives of the modules it stands for."""

import random

from tests_extend.commons import initialize_model_parallel, status_of

# isort: split
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.kernels.norm.options import Norm
from mega_adapt.ops.linear.description import InputActivation, InputNorm, Linear
from mega_adapt.ops.linear.op import linear
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

from tests_extend.harness.machine import DEVICE
from tests_extend.support.layers import assert_same, kernel_calls, logits_of, model_of
from tests_extend.support.wire import Wire
from tests_extend.unit_tests.common import DistributedTest

TOKENS, ROWS, INPUTS, OUTPUTS = 6, 2, 12, 10
NORM, GEGLU = Norm(0.1, rms=False, zero_centered=True), Activation("gelu", gated=True)


def formula(kind, x, weight, bias, gain, inner_bias):
    if kind == "norm":
        x = F.layer_norm(x, gain.shape, gain + 1, inner_bias, NORM.eps)
    elif kind == "activation":
        gate, up = (x + inner_bias).chunk(2, -1)
        x = F.gelu(gate) * up
    return F.linear(x, weight, bias)


def shard_of(name, whole, kind, mode, by_tokens):
    """This rank's part of a tensor, or of its gradient."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if mode == "row" and name in ("x", "inner_bias"):  # of each half, if it is gated
        halves = whole.unflatten(-1, (1 + (kind == "activation"), ranks, -1))
        return halves[..., rank, :].flatten(-2)
    tokens = 0 if by_tokens else None
    dimensions = {
        "column": {"x": tokens, "weight": 0, "bias": 0, "y": -1},
        "row": {"weight": 1, "y": tokens},
    }
    dimension = dimensions.get(mode, {}).get(name)
    return whole if dimension is None else whole.chunk(ranks, dimension)[rank]


def check_a_random_layer(seed, modes):
    draw, mode = random.Random(seed), modes[seed % len(modes)]
    kinds = [None, *{"column": ["norm"], "row": ["activation"], None: ["norm", "activation"]}[mode]]
    kind, by_tokens, fusion = draw.choice(kinds), draw.random() < 0.5, draw.random() < 0.5
    width = INPUTS * (1 + (kind == "activation"))
    shapes = {"x": (TOKENS, ROWS, width), "weight": (OUTPUTS, INPUTS), "bias": (OUTPUTS,)}
    shapes |= {"gain": (width,), "inner_bias": (width,), "y": (TOKENS, ROWS, OUTPUTS)}
    torch.manual_seed(seed)
    whole = {name: torch.randn(shape).to(DEVICE) for name, shape in shapes.items()}
    mine = {
        name: shard_of(name, each, kind, mode, by_tokens).clone() for name, each in whole.items()
    }
    used = [
        "x",
        "weight",
        "bias",
        *{"norm": ["gain", "inner_bias"], "activation": ["inner_bias"]}.get(kind, []),
    ]
    trained = draw.sample(used, draw.randint(1, len(used)))
    for name in trained:
        mine[name].requires_grad_()
    if fusion:
        mine["weight"].main_grad = torch.ones_like(mine["weight"])
    befores = {
        "norm": InputNorm(mine["gain"], mine["inner_bias"], NORM),
        "activation": InputActivation(mine["inner_bias"], GEGLU),
    }
    layer = Linear(
        mine["weight"], mine["bias"], befores.get(kind), mode, dist.group.WORLD, by_tokens, fusion
    )
    with kernel_calls() as calls:
        y, _ = linear(mine["x"], layer)
        y.backward(mine["y"])
    assert bool(calls.total()) == bool(kind)

    exact = {name: whole[name].double().requires_grad_() for name in list(shapes)[:-1]}
    true_y = formula(kind, **exact)
    true_y.backward(whole["y"].double())
    found = {name: mine[name].grad for name in trained} | {"y": y.detach()}
    if fusion and "weight" in trained:
        found["weight"] = mine["weight"].main_grad - 1
    # Megatron sums these over the ranks after backward.
    for name in {"column": ("gain", "inner_bias"), "row": ("bias",)}.get(mode, ()):
        if by_tokens and name in found:
            dist.all_reduce(found[name])
    wanted = {name: exact[name].grad for name in trained} | {"y": true_y.detach()}
    wanted = {name: shard_of(name, each, kind, mode, by_tokens) for name, each in wanted.items()}
    assert_same(found, wanted, (seed, kind, mode, by_tokens, fusion, trained))


class TestAgainstFloat64(DistributedTest):
    world_size = (1, 2)

    def test_random_layers_with_random_parts_frozen(self):
        for seed in range(60):
            check_a_random_layer(seed, [None] if dist.get_world_size() == 1 else ["column", "row"])


class TestAgainstTheModules(DistributedTest):
    @pytest.mark.parametrize("te_spec", [False, True])
    @pytest.mark.parametrize("sequence_parallel", [False, True])
    @pytest.mark.slow_but("True-True", "False-False")
    def test_a_rank_that_calls_them_makes_the_same_collectives(self, te_spec, sequence_parallel):
        initialize_model_parallel(2)

        def step(frozen, hooked):
            options = {"sequence_parallel": sequence_parallel, "gradient_accumulation_fusion": True}
            model = model_of(te_spec, add_bias_linear=True, bias_dropout_fusion=False, **options)
            for name, weight in model.named_parameters():
                weight.requires_grad = not any(part in name for part in frozen)
            for name, module in model.decoder.named_modules():
                if hooked and ".linear_" in name:
                    module.register_forward_hook(lambda *_: None)
            ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
            with Wire() as wire, torch.autograd.set_multithreading_enabled(False):
                for _ in range(2):  # Transformer Engine may take its first for a step's first
                    logits_of(ddp).sin().sum().backward()
            trained = (each for each in model.named_parameters() if each[1].requires_grad)
            # By their sizes, since Transformer Engine flattens some of its tensors.
            sent = [
                (kind, [torch.Size(each[:-1]).numel() for each in tensors])
                for kind, _, tensors in wire.collectives
            ]
            return sent, {name: weight.main_grad for name, weight in trained}

        for frozen in (), ("qkv.weight", "fc1.weight", "fc2.weight"), ("embedding", "norm"):
            (ours, found), (theirs, wanted) = step(frozen, False), step(frozen, True)
            assert ours == theirs != [], frozen
            assert_same(found, wanted, frozen)
            assert not frozen or "has hooks" in status_of("_forward_mlp").reason


class TestOneRank(DistributedTest):
    world_size = 1

    @pytest.mark.parametrize("te_spec", [False, True])
    def test_a_module_that_is_first_called_late_in_a_step_adds_to_main_grad(self, te_spec):
        initialize_model_parallel()
        model = model_of(te_spec, gradient_accumulation_fusion=True)
        ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        fc2 = model.decoder.layers[0].mlp.linear_fc2
        logits_of(ddp).sin().sum().backward()
        once = fc2.weight.main_grad.clone()
        assert not status_of("_forward_mlp").reason
        with fc2.register_forward_hook(lambda *_: None):
            logits_of(ddp).sin().sum().backward()
        assert_same({"twice": fc2.weight.main_grad}, {"twice": 2 * once})
