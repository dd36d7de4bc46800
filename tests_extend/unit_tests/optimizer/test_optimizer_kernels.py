"""The optimizer's two passes, against float64 torch."""

import random

import pytest
import torch
from mega_adapt.kernels.optimizer.remainders import beside_the_nearest, joined, split
from mega_adapt.kernels.optimizer.table import CHUNK, TYPES
from mega_adapt.ops.optimizer.passes import Adam, Column, SumOfSquares, coefficients

from tests_extend.harness.machine import DEVICE, ON_GPU

GROUPS = [
    {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1},
    {"lr": 3e-2, "betas": (0.5, 0.999), "eps": 1e-8, "weight_decay": 0.3},
]
DECOUPLED = True, False


def random_rows(seed):
    """Lengths around a chunk's, and starts of which some allow wide loads."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [0, 1, CHUNK, CHUNK, CHUNK + 1, 2 * CHUNK + 8, draw.randrange(2, 3 * CHUNK)]
    draw.shuffle(lengths)
    return draw, lengths, [draw.choice([0, 8, 8, 3]) for _ in lengths]


def random_column(lengths, starts, types):
    """Each slice has elements on both sides, which no pass may touch."""
    rows = zip(lengths, starts, types, strict=True)
    return Column([torch.randn(s + n + 5, device=DEVICE).to(t) for n, s, t in rows], starts)


@pytest.mark.parametrize("seed", range(3))
def test_the_sum_of_squares_takes_the_rows_that_count(kernels, seed):
    draw, lengths, starts = random_rows(seed)
    gradients = random_column(lengths, starts, draw.choices(TYPES, k=len(lengths)))
    labels = [length != CHUNK + 1 for length in lengths]
    squares = SumOfSquares(lengths, labels)
    assert squares.unsupported(gradients) is None
    slices = gradients.slices(lengths)
    wanted = sum(label * g.double().square().sum() for label, g in zip(labels, slices, strict=True))
    assert squares.run(gradients).item() == pytest.approx(wanted.item(), rel=1e-6)
    for value in torch.inf, torch.nan:
        slices[labels.index(False)][-1] = value
        assert squares.run(gradients).isnan()


@pytest.mark.parametrize("seed", range(3))
def test_adam_is_torchs_and_writes_only_its_slices(kernels, seed):
    draw, lengths, starts = random_rows(seed)
    fp32, labels = [torch.float32] * len(lengths), draw.choices([0, 1], k=len(lengths))
    types = [draw.choices(TYPES, k=len(lengths)), fp32, fp32, fp32, (TYPES * 3)[: len(lengths)]]
    columns = [random_column(lengths, starts, each) for each in types]
    columns[4].tensors[0] = None
    for exp_avg_sq in columns[3].tensors:
        exp_avg_sq.square_()
    wanted = [Column([t if t is None else t.double() for t in c.tensors], starts) for c in columns]
    slices = (column.slices(lengths) for column in wanted)
    for label, gradient, p, m, v, weight in zip(labels, *slices, strict=True):
        adam = (torch.optim.AdamW if DECOUPLED[label] else torch.optim.Adam)([p], **GROUPS[label])
        adam.state[p] = {"step": torch.tensor(4.0), "exp_avg": m, "exp_avg_sq": v}
        p.grad = 0.3 * gradient
        adam.step()
        if weight is not None:
            weight.copy_(p)
    for gradient, dtype in zip(wanted[0].slices(lengths), types[0], strict=True):
        gradient *= 0.3 if dtype == torch.float32 else 1

    adam = Adam(lengths, labels)
    assert adam.unsupported(*columns) is None
    groups = zip(GROUPS, DECOUPLED, strict=True)
    adam.run(
        columns, [coefficients(step=5, decoupled=d, gradient_scale=0.3, **g) for g, d in groups]
    )
    for column, reference in zip(columns, wanted, strict=True):
        for found, right in zip(column.tensors, reference.tensors, strict=True):
            if found is not None:
                rounding = torch.finfo(found.dtype).eps
                torch.testing.assert_close(found.double(), right, rtol=rounding, atol=1e-6)
    if ON_GPU:  # Triton's interpreter rounds to bf16 towards zero
        for p, weight in zip(columns[1].slices(lengths), columns[4].slices(lengths), strict=True):
            assert weight is None or torch.equal(weight, p.to(weight.dtype))


@pytest.mark.parametrize("seed", range(2))
def test_narrow_states_are_the_fp32_ones_rounded_and_a_master_keeps_every_bit(kernels, seed):
    draw, lengths, starts = random_rows(seed)
    count, group = len(lengths), coefficients(step=5, decoupled=True, gradient_scale=1, **GROUPS[0])
    types = [draw.choices(TYPES[:2], k=count) for _ in range(3)]
    gradients, *moments = (random_column(lengths, starts, each) for each in types)
    masters = random_column(lengths, starts, [torch.float32] * count)
    for exp_avg_sq in moments[1].tensors:
        exp_avg_sq.square_()
    wide = [Column([t.float().clone() for t in each.tensors], starts) for each in moments]
    weights, rests = (
        Column(list(each), starts) for each in zip(*map(split, masters.tensors), strict=True)
    )
    for columns in (
        [gradients, masters, *wide, Column([None] * count, starts)],
        [gradients, rests, *moments, weights],
    ):
        adam = Adam(lengths, [0] * count)
        assert adam.unsupported(*columns) is None
        adam.run(columns, [group])
    for master, weight, rest in zip(masters.tensors, weights.tensors, rests.tensors, strict=True):
        assert torch.equal(joined(weight, rest), master)
        assert ((weight - master).abs() <= 2**-8 * master.abs()).all()
    for narrow, whole in zip(moments, wide, strict=True):
        for found, right in zip(narrow.tensors, whole.tensors, strict=True):
            is_exact = ON_GPU or kernels == "torch"  # the interpreter rounds towards zero
            torch.testing.assert_close(
                found, right.to(found.dtype), rtol=2**-7 * (not is_exact), atol=0
            )


def test_every_fp32_value_survives_as_a_weight_and_a_remainder_and_a_nan_shows(kernels):
    torch.manual_seed(0)
    edges = torch.tensor([0, 0x8000, 0x7FFF, 0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7FFFFFFF])
    bits = torch.cat([edges, edges - 2**31, torch.randint(-(2**31), 2**31, (5000,))]).int()
    master = bits.view(torch.float32).to(DEVICE)
    weight, rest = split(master)
    zeros = [torch.zeros_like(master) for _ in range(3)]
    columns = [Column([each], [0]) for each in (zeros[0], rest, *zeros[1:], weight)]
    still = coefficients(step=1, decoupled=True, gradient_scale=1, **GROUPS[0] | {"lr": 0})
    adam = Adam([len(master)], [0])
    assert adam.unsupported(*columns) is None
    adam.run(columns, [still])
    torch.testing.assert_close(joined(weight, rest), master, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(weight.isnan(), master.isnan())
    usual = master.abs() < 1e38
    again = joined(master.bfloat16(), beside_the_nearest(master))
    assert (again.view(torch.int32) - master.view(torch.int32))[usual].abs().max() == 1


def test_a_pass_follows_a_tensor_that_moves_and_refuses_one_that_it_cannot_read(kernels):
    gradient, squares = torch.ones(6, device=DEVICE), SumOfSquares([4], [1])
    column = Column([gradient], [2])
    assert squares.unsupported(column) is None
    old, gradient.data = gradient.data, 2 * gradient
    assert squares.unsupported(column) is None
    assert squares.run(column) == 16
    faults = {
        "torch.float64": old.double(),
        "not contiguous": old.repeat(2)[::2],
        "too short": old[:5].clone(),
    }
    for words, tensor in faults.items():
        assert words in squares.unsupported(Column([tensor], [2]))
    gradient.untyped_storage().resize_(0)
    reason = squares.unsupported(column)
    gradient.untyped_storage().resize_(24)  # or pytest would crash in printing it
    assert "freed" in reason


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_tensor_may_have_more_elements_than_an_int32_counts():
    gradient = torch.zeros(2**31 + CHUNK + 3, dtype=torch.bfloat16, device=DEVICE)
    gradient[2**31], gradient[-1] = 3, 4
    squares, column = SumOfSquares([len(gradient)], [1]), Column([gradient], [0])
    assert squares.unsupported(column) is None
    assert squares.run(column) == 25
