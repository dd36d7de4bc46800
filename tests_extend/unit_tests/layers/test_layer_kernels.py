"""The layers' operations against float64, forward and backward, on odd sizes and strides."""

import itertools
import random

import pytest
import torch
from mega_adapt.kernels.activation.options import Activation
from mega_adapt.kernels.norm.options import Norm
from mega_adapt.kernels.rope.options import HeadNorms, Rotation
from mega_adapt.ops import rope as rotary
from mega_adapt.ops.activation import activate
from mega_adapt.ops.norm import norm, norm_and_residual
from torch.nn import functional

from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.support.layers import kernel_calls

# The interpreter rounds to bf16 by cutting off, which doubles the error.
ROUNDING = {torch.float32: 2e-6, torch.float16: 2**-11, torch.bfloat16: 2 ** (-7 - ON_GPU)}
TYPES = list(ROUNDING)
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: torch.cat([x, x[..., :3]], -1)[..., : x.size(-1)],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "broadcast": lambda x: x[:1].expand(x.shape),
}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compare(kernels, ours, reference, inputs, layout="contiguous"):
    """Every result and gradient is the reference's, rounded once."""
    lay = LAYOUTS[layout]
    leaves = [lay(x).detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in leaves]
    with kernel_calls(kernels) as calls:
        results = ours(*leaves)
        upstream = [lay(randn(*result.shape, dtype=result.dtype)) for result in results]
        found = *results, *torch.autograd.grad(results, leaves, upstream)
    assert calls.total() >= 2
    results = reference(*exact)
    wanted = *results, *torch.autograd.grad(results, exact, [each.double() for each in upstream])
    for actual, expected in zip(found, wanted, strict=True):
        noise = 2e-6 * max(expected.abs().max().item(), 1) if expected.numel() else 0
        tolerance = {"rtol": ROUNDING[actual.dtype], "atol": noise}
        torch.testing.assert_close(actual.double(), expected, **tolerance)


def exact_norm(x, weight, bias, options):
    gain = weight + options.zero_centered
    if options.rms:
        return functional.rms_norm(x, gain.shape, gain, options.eps)
    return functional.layer_norm(x, gain.shape, gain, bias, options.eps)


def exact_activation(x, bias, options):
    x = x if bias is None else x + bias
    a, b = x.chunk(2, -1) if options.gated else (x, 1)
    if options.function == "silu":
        return functional.silu(a) * b
    return functional.gelu(a, approximate="none" if options.function == "gelu" else "tanh") * b


def exact_rotation(x, angles, options):
    part, rest = x[..., : angles.size(-1)], x[..., angles.size(-1) :]
    if options.interleaved:
        turned = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-part.chunk(2, -1)[1], part.chunk(2, -1)[0]], -1)
    angles = angles.double()
    return torch.cat([(part * angles.cos() + turned * angles.sin()) * options.scale, rest], -1)


def cases(*choices):
    """Each choice of each kind at least once, in a seeded mixture."""
    draw = random.Random(0)
    count = max(map(len, choices)) * (3 if ON_GPU else 1)
    columns = [itertools.cycle(draw.sample(list(kind), len(kind))) for kind in choices]
    mixed = [draw.sample(list(itertools.islice(column, count)), count) for column in columns]
    return list(zip(*mixed, strict=True))


NORM_SHAPES = [(3, 2, 7), (37, 96), (2, 3, 5, 64), (11, 896), (7, 2049), (2, 16384), (1, 1)]
if ON_GPU:
    NORM_SHAPES += [(4099, 4096), (40001, 128), (3000, 5120)]


@pytest.mark.parametrize("rms", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "zero_centered", "residual"),
    cases(NORM_SHAPES, TYPES, LAYOUTS, [False, True], [False, True]),
)
def test_norms(kernels, rms, shape, dtype, layout, zero_centered, residual):
    options = Norm(1e-1 if shape == (1, 1) else 1e-5, rms, zero_centered)
    inputs = [randn(*shape, dtype=dtype) + 0.5, *randn(2 - rms, shape[-1], dtype=dtype)]

    def ours(x, weight, bias=None):
        y, x = norm_and_residual(x, weight, bias, options)
        assert x.grad_fn is y.grad_fn
        return (y, x)[: 1 + residual]

    def reference(x, weight, bias=None):
        return (exact_norm(x, weight, bias, options), x * 1)[: 1 + residual]

    compare(kernels, ours, reference, inputs, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rms_norm_takes_any_upstream_gradient_and_a_weight_of_another_type(kernels, layout):
    options = Norm(0.0, rms=True)
    compare(
        kernels,
        lambda x, weight: [norm(x, weight, None, options)],
        lambda x, weight: [exact_norm(x, weight, None, options)],
        [randn(5, 3, 24), randn(24, dtype=torch.float16)],
        layout,
    )


def test_layer_norm_keeps_its_precision_far_from_zero(kernels):
    x, options = randn(4, 300) + 1000, Norm(1e-5, rms=False)
    weight, bias = randn(2, 300)
    wanted = exact_norm(x.double(), weight.double(), bias.double(), options)
    torch.testing.assert_close(norm(x, weight, bias, options).double(), wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "gated"),
    cases([(3, 2, 14), (5, 1030), (2, 2048), (1, 2)], TYPES, LAYOUTS, [True, False]),
)
def test_activations(kernels, function, shape, dtype, layout, gated):
    options = Activation(function, gated)
    biases = [randn(shape[-1])] if dtype == torch.float32 else []  # its gradient is torch's sum
    compare(
        kernels,
        lambda x, bias=None: [activate(x, bias, options)],
        lambda x, bias=None: [exact_activation(x, bias, options)],
        [randn(*shape, dtype=dtype) * 3, *biases],
        layout,
    )


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh"])
def test_activations_are_finite_far_out(kernels, function):
    x, options = torch.tensor([[-6e4, -100, 0, 100, 6e4]]).to(DEVICE), Activation(function, False)
    compare(
        kernels,
        lambda x: [activate(x, None, options)],
        lambda x: [exact_activation(x, None, options)],
        [x],
    )


# sequence, batch, groups, queries of a group, width, rotated width, rows of angles in a batch
ROTARY_SHAPES = [
    (5, 3, 2, 3, 16, 16, 1),
    (19, 1, 1, 1, 64, 32, 1),
    (3, 2, 3, 7, 10, 6, 2),
    (4, 2, 1, 11, 96, 96, 1),
    (1, 1, 2, 1, 7, 2, 1),
]
ROTARY_CASES = cases(ROTARY_SHAPES, TYPES, LAYOUTS, [1.0, 1.25])


def random_angles(*shape):
    """As large as a long context's, and not the same in both halves."""
    return torch.rand(shape).to(DEVICE) * 2e5


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("shape", "dtype", "layout", "scale"), ROTARY_CASES)
def test_rotary_positions(kernels, interleaved, shape, dtype, layout, scale):
    length, batch, groups, queries, width, rotated, rows = shape
    angles = LAYOUTS[layout](random_angles(length, rows, 1, rotated))
    options = Rotation(interleaved, scale)
    compare(
        kernels,
        lambda x: [rotary.rotate(x, angles, options)],
        lambda x: [exact_rotation(x, angles, options)],
        [randn(length, batch, groups * queries, width, dtype=dtype)],
        layout,
    )


@pytest.mark.parametrize("interleaved", [False, True, None])
@pytest.mark.parametrize(("shape", "dtype", "layout", "scale"), ROTARY_CASES)
def test_splitting_and_rotating_in_one_pass(kernels, interleaved, shape, dtype, layout, scale):
    length, batch, groups, queries, width, rotated, rows = shape
    angles = None if interleaved is None else random_angles(length, rows, 1, rotated)
    options = Rotation(bool(interleaved), scale)

    def reference(joined):
        query, key, value = joined.split([queries * width, width, width], 3)
        query = query.reshape(length, batch, -1, width)
        if angles is None:
            return query, key, value
        return exact_rotation(query, angles, options), exact_rotation(key, angles, options), value

    joined = randn(length, batch, groups, (queries + 2) * width, dtype=dtype)
    ours = lambda x: rotary.split_qkv(x, queries, angles, options)  # noqa: E731
    compare(kernels, ours, reference, [joined], layout)


NORMED_SHAPES = ROTARY_SHAPES + [(515, 3, 4, 8, 128, 128, 1)] * ON_GPU


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "interleaved", "norm_options"),
    cases(
        NORMED_SHAPES,
        TYPES,
        LAYOUTS,
        [False, True, None],
        [Norm(0.0, rms=True), Norm(0.1, rms=True, zero_centered=True)],
    ),
)
def test_the_same_pass_takes_qk_norms(kernels, shape, dtype, layout, interleaved, norm_options):
    length, batch, groups, queries, width, rotated, rows = shape
    angles = None if interleaved is None else random_angles(length, rows, 1, rotated)
    options = Rotation(bool(interleaved), 1.25)

    def ours(joined, *weights):
        norms = HeadNorms(*weights, norm_options)
        return rotary.split_qkv(joined, queries, angles, options, norms)

    def reference(joined, query_weight, key_weight):
        query, key, value = joined.split([queries * width, width, width], 3)
        query = exact_norm(
            query.reshape(length, batch, -1, width), query_weight, None, norm_options
        )
        key = exact_norm(key, key_weight, None, norm_options)
        if angles is None:
            return query, key, value
        return exact_rotation(query, angles, options), exact_rotation(key, angles, options), value

    joined = randn(length, batch, groups, (queries + 2) * width, dtype=dtype) + 0.5
    compare(kernels, ours, reference, [joined, *randn(2, width, dtype=dtype)], layout)


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 0), (3, 2)])
@pytest.mark.parametrize(("running", "rows"), [(False, 36), (True, 90), (None, 36), (None, 84)])
def test_packed_documents_get_their_own_positions(kernels, ranks, rank, running, rows):
    lengths = [12, 0, 36, 12, 0, 24] if ranks > 1 else [1, 0, 36, 22, 25, 0]
    starts, places = [0, *itertools.accumulate(lengths)], []
    for start, length in zip(starts, lengths, strict=False):
        pieces = (torch.arange(length) + start * (rows >= 84)).tensor_split(2 * ranks)
        places += [pieces[rank], pieces[-1 - rank]]
    angles, offsets = random_angles(rows, 1, 1, 8), torch.tensor(starts).to(DEVICE, torch.int32)
    own = angles[torch.cat(places), 0]
    compare(
        kernels,
        lambda x: [rotary.rotate_packed(x, angles, Rotation(), offsets, ranks, rank, running)],
        lambda x: [exact_rotation(x, own, Rotation())],
        [randn(84 // ranks, 2, 8)],
    )


def test_tokens_past_the_last_document_read_no_angle_past_the_table(kernels):
    table = torch.cat([random_angles(4, 1, 1, 8), torch.full((9, 1, 1, 8), torch.nan).to(DEVICE)])
    offsets = torch.tensor([0, 4], device=DEVICE)
    assert rotary.rotate_packed(randn(9, 1, 8), table[:4], Rotation(), offsets).isfinite().all()


def every_operation(x, weight, angles):
    y = activate(norm(x, weight, None, Norm(1e-5, rms=True)), None, Activation("silu", True))
    norms = HeadNorms(weight[:4], weight[4:8], Norm(1e-5, rms=True))
    query, key, value = rotary.split_qkv(y, 1, angles, Rotation(), norms)
    return [rotary.rotate(query, angles, Rotation()), key, value]


def every_reference(x, weight, angles):
    y = exact_norm(x, weight, None, Norm(1e-5, rms=True))
    query, key, value = exact_activation(y, None, Activation("silu", True)).chunk(3, -1)
    query = exact_norm(query, weight[:4], None, Norm(1e-5, rms=True))
    key = exact_norm(key, weight[4:8], None, Norm(1e-5, rms=True))
    return [
        exact_rotation(query, 2 * angles, Rotation()),
        exact_rotation(key, angles, Rotation()),
        value,
    ]


def test_no_tokens(kernels):
    angles = randn(0, 1, 1, 4)
    compare(
        kernels,
        lambda x, weight: every_operation(x, weight, angles),
        lambda x, weight: every_reference(x, weight, angles),
        [randn(0, 2, 1, 24), randn(24)],
    )


def test_second_derivatives(kernels):
    angles, inputs = randn(3, 1, 1, 2).repeat(1, 1, 1, 2), [randn(3, 2, 1, 24), randn(24)]

    def of_the_gradients_norm(operations, dtype):
        x, weight = (each.to(dtype).requires_grad_() for each in inputs)
        loss = torch.cat(operations(x, weight, angles)).sin().sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        return [each.float() for each in torch.autograd.grad(gradient.norm(), (x, weight))]

    wanted = of_the_gradients_norm(every_reference, torch.float64)
    torch.testing.assert_close(of_the_gradients_norm(every_operation, torch.float32), wanted)


@pytest.mark.skipif(not ON_GPU, reason="it needs a GPU with 14 GB free")
@pytest.mark.slow
@pytest.mark.parametrize("operation", ["activation", "norm", "rotary"])
def test_the_last_row_is_right_past_two_billion_elements(operation):
    x = torch.empty(2**31 // 6144 + 9, 1, 8, 768, dtype=torch.bfloat16, device=DEVICE).normal_()
    weight, angles = randn(768, dtype=x.dtype), random_angles(x.size(0), 1, 1, 128)
    swiglu, rms = Activation("silu", True), Norm(1e-5, rms=True)
    ours, reference = {
        "activation": (
            lambda x: activate(x, None, swiglu),
            lambda x: exact_activation(x, None, swiglu),
        ),
        "norm": (
            lambda x: norm(x, weight, None, rms),
            lambda x: exact_norm(x, weight.double(), None, rms),
        ),
        "rotary": (
            lambda x: rotary.rotate(x, angles, Rotation()),
            lambda x: exact_rotation(x, angles[-2:], Rotation()),
        ),
    }[operation]
    y = ours(x.requires_grad_())
    last = x[-2:].detach().double().requires_grad_()
    wanted = reference(last)
    torch.testing.assert_close(y[-2:].double(), wanted, rtol=2**-8, atol=1e-5)
    (gradient,) = torch.autograd.grad(y, x, y.detach())
    (wanted,) = torch.autograd.grad(wanted, last, y[-2:].detach().double())
    torch.testing.assert_close(gradient[-2:].double(), wanted, rtol=2**-8, atol=1e-5)
