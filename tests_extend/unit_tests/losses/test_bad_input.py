import pytest
import torch
from mega_adapt import ops

from tests_extend.harness.machine import ON_GPU
from tests_extend.support.reference import problem


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, y: (x.double(), y), TypeError, "not torch.float64"),
        (lambda x, y: (x.long(), y), TypeError, "not torch.int64"),
        (lambda x, y: (x, y.float()), TypeError, "target must be an int64"),
        (lambda x, y: (x, y.tolist()), TypeError, "list"),
        (lambda x, y: (x, y.T), ValueError, r"got \[2, 3, 8\] and \[3, 2\]"),
        (lambda x, y: (x, y.flatten()), ValueError, r"and \[6\]"),
        (lambda x, y: (x[..., :0], y), ValueError, r"got \[2, 3, 0\]"),
        (lambda x, y: (x.sum(), y.sum()), ValueError, r"got \[\]"),
        (lambda x, y: (x, y.to("meta")), ValueError, "target is on meta"),
    ],
)
def test_a_wrong_tensor_raises_at_once(change, error, message):
    with pytest.raises(error, match=message):
        ops.cross_entropy(*change(*problem(2, 3, 8)[:2]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("label_smoothing", -0.1),
        ("label_smoothing", 1.5),
        ("label_smoothing", float("nan")),
        ("logit_scale", 0),
        ("softcap", 0),
        ("softcap", float("inf")),
        ("z_loss", -1),
        ("vocab_size", 0),
        ("vocab_size", 9),
        ("group", torch.distributed.GroupMember.NON_GROUP_MEMBER),
    ],
)
def test_a_keyword_out_of_range_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        ops.cross_entropy(*problem(2, 8)[:2], **{name: value})


def test_a_learned_scale_is_refused_since_it_would_not_learn():
    with pytest.raises(TypeError, match="logit_scale must be a Python number"):
        ops.cross_entropy(*problem(2, 8)[:2], logit_scale=torch.ones((), requires_grad=True))


@pytest.mark.skipif(ON_GPU, reason="on CUDA it is a device-side assertion, tested on ranks")
@pytest.mark.parametrize(("label", "vocab_size"), [(8, None), (-1, None), (6, 6), (2**32, None)])
def test_a_label_outside_the_vocabulary_is_named(kernels, label, vocab_size):
    logits, target, _ = problem(2, 8)
    target[:] = torch.tensor([0, label])
    with pytest.raises(IndexError, match=f"outside the vocabulary.*Found {label},"):
        ops.cross_entropy(logits, target, vocab_size=vocab_size)


def test_a_second_derivative_is_refused_rather_than_zero():
    logits, target, _ = problem(2, 8)
    loss = ops.cross_entropy(logits.requires_grad_(), target).sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, logits, create_graph=True)
