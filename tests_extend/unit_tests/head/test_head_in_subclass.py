"""The head in subclasses that call the output layer and the loss themselves."""

import copy
import functools
import os
from unittest import mock

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt._engine.stock import STOCK
from mega_adapt.patches.head import subclasses
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mamba import MambaModel
from megatron.core.ssm.mamba_block import MambaStack, MambaStackSubmodules
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.spec_utils import ModuleSpec
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests_extend.commons import as_arrays, forget_what_ran, initialize_model_parallel, status_of
from tests_extend.harness.launcher import run_on_ranks
from tests_extend.harness.machine import DEVICE
from tests_extend.support.models import VOCAB_SIZE, batch, loss_and_gradients, small_gpt
from tests_extend.support.pipelines import small_config
from tests_extend.unit_tests.common import DistributedTest

HEAD = "LanguageModule.setup_embeddings_and_output_layer"
assert_same = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


class OwnHead(GPTModel):
    """As ms-swift's. `before` may change the logits, and `after` the loss."""

    before = staticmethod(lambda logits, seen: logits)
    after = staticmethod(lambda loss, logits, seen: loss)

    def _postprocess(self, hidden_states, input_ids, position_ids, labels, **_):
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else None
        self.seen = []
        logits = self.before(self.output_layer(hidden_states, weight=weight)[0], self.seen)
        # Stock's loss overwrites fp32 logits.
        given = logits.clone() if self.after is not OwnHead.after and is_stock() else logits
        return self.after(self.compute_language_model_loss(labels, given), logits, self.seen)


def is_stock():
    return STOCK.blocks or status_of(HEAD).state == "disabled"


def on_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def mask_the_padding(logits, seen):
    if on_last_rank():
        logits[..., -3:] = -30.0
    return logits


def edit_the_data(logits, seen):
    logits.data.clamp_(max=0.5)
    return logits


def replace_the_data(logits, seen):
    logits.data = logits.data.clamp(max=0.5)
    return logits


def hook_the_gradient(logits, seen):
    scaled = logits * 2
    logits.register_hook(lambda gradient: gradient * 3)
    return scaled


def edit_what_was_scaled(logits, seen):
    scaled = logits * 2
    logits.zero_()
    return scaled


def look_on_one_rank(logits, seen):
    if on_last_rank():
        seen.append(torch.tensor(logits.tolist()))
    return logits


def read_the_memory(logits, seen):
    assert logits.data_ptr() == logits.detach().data_ptr() != 0
    seen.append(copy.deepcopy(logits.detach()))
    return logits


def guess(logits, seen):
    seen += [logits.argmax(-1), *(logits / 2).max(dim=-1)]
    return logits


def add_a_penalty_on_one_rank(loss, logits, seen):
    return loss + 0.1 * logits.square().mean(-1).T if on_last_rank() else loss


def keep(loss, logits, seen):
    seen.append(logits)
    return loss


def softcap(logits):
    return torch.tanh(logits / 2) * 2


def compiled_softcap(logits, seen):
    return (softcap if is_stock() else torch.compile(softcap, backend="eager"))(logits)


FUSED, WHOLE, BOTH = "", "reads or changes its logits", "made whole after their loss"
CASES = {
    "untouched": (FUSED, {}),
    "scaled": (FUSED, {"before": lambda x, _: 3 * x.contiguous().float() / 0.7}),
    "guessed at": (FUSED, {"before": guess}),
    "capped": (WHOLE, {"before": lambda x, _: softcap(x)}),
    "compiled": (WHOLE, {"before": compiled_softcap}),
    "negated": (WHOLE, {"before": lambda x, _: x * -1}),
    "in a list": (WHOLE, {"before": lambda x, _: torch.stack([x, x]).sum(0)}),
    "edited in place": (WHOLE, {"before": lambda x, _: x.mul_(0.5)}),
    "edited on one rank": (WHOLE, {"before": mask_the_padding}),
    "edited through data": (WHOLE, {"before": edit_the_data}),
    "given other data": (WHOLE, {"before": replace_the_data}),
    "edited after scaling": (WHOLE, {"before": edit_what_was_scaled}),
    "through a function": (WHOLE, {"before": lambda x, _: Reversed.apply(x)}),
    "hooked": (WHOLE, {"before": hook_the_gradient}),
    "read on one rank": (WHOLE, {"before": look_on_one_rank}),
    "read as memory": (WHOLE, {"before": read_the_memory}),
    "penalised on one rank": (BOTH, {"after": add_a_penalty_on_one_rank}),
    "kept": (BOTH, {"after": keep}),
}


def every_case():
    initialize_model_parallel(dist.get_world_size())
    # On a GPU, our attention and layers round otherwise than stock's, by more than the head does.
    others = os.environ.get("MEGA_ADAPT_DISABLE", "attention, layers")
    mega_adapt.configure(head_memory_mib=0, disable=others)
    results, statuses = {}, {}
    for name, (_, steps) in CASES.items():
        forget_what_ran()
        model = small_gpt(OwnHead, tied=len(name) % 2 == 0)
        vars(model).update(steps)
        trained = loss_and_gradients(model)
        for weight in model.parameters():  # as an optimizer's step does, unseen by autograd
            weight.data.zero_()
        results[name] = trained, model.seen
        statuses[name] = status_of(HEAD).ran, status_of(HEAD).reason
    return as_arrays(results), statuses


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_whatever_a_subclass_does_with_its_logits_it_gets_stocks_results(ranks):
    stock = run_on_ranks(every_case, ranks, MEGA_ADAPT_DISABLE="all")
    for rank, (results, statuses) in enumerate(run_on_ranks(every_case, ranks)):
        for name, (expected, _) in CASES.items():
            assert_same(results[name], stock[rank][0][name], msg=f"{name}: {{}}".format)
            ran, reason = statuses[name]
            assert ran == (expected != WHOLE), name
            if name == "penalised on one rank" and rank < ranks - 1:
                expected = FUSED
            assert expected in reason if expected else not reason, name


class OwnForward(GPTModel):
    """It names the loss, so Megatron's own head runs inside a method that is served."""

    def forward(self, input_ids, position_ids, attention_mask, labels=None):
        if labels is None:
            return self.compute_language_model_loss
        return super().forward(input_ids, position_ids, attention_mask, labels=labels)


class Checkpointed(GPTModel):
    def _postprocess(self, hidden_states, labels, **_):
        take_loss = self.compute_language_model_loss

        def head(hidden):
            return take_loss(labels, self.output_layer(hidden)[0])

        return checkpoint(head, hidden_states, use_reentrant=False)


def stock_and_ours(run, ran=True):
    mega_adapt.configure(head_memory_mib=0)
    with mega_adapt.stock():
        stock = run()
    forget_what_ran()
    ours = run()
    assert status_of(HEAD).ran == ran
    return ours, stock


class TestTwoRanks(DistributedTest):
    world_size = 2

    def test_main_grad_under_sequence_parallelism(self):
        def run(case, tied, fusion):
            model = small_gpt(OwnHead, tied=tied, sequence_parallel=True)
            # Stock's fusion needs Apex.
            model.output_layer.gradient_accumulation_fusion = fusion and not STOCK.blocks
            vars(model).update(CASES[case][1])
            wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
            inputs, labels = batch()
            for step in range(2):
                wrapped(**inputs, labels=labels.roll(step, 1)).square().mean().backward()
            return {name: weight.main_grad for name, weight in model.named_parameters()}

        initialize_model_parallel(2)
        for case in "untouched", "edited on one rank", "penalised on one rank":
            for tied, fusion in (False, True), (True, False):
                both = stock_and_ours(
                    functools.partial(run, case, tied, fusion), CASES[case][0] != WHOLE
                )
                assert_same(*both)

    def test_one_around_megatrons_own_head_with_mtp_and_verify(self):
        def run():
            helper.tracker.clear()
            model, (inputs, labels) = small_gpt(OwnForward, mtp_num_layers=2, tied=True), batch()
            model.shared_embedding_or_output_weight().data[2:] *= 0.01  # some guesses are right
            loss = model(**inputs, labels=labels % 2 + (labels % 3 // 2) * (VOCAB_SIZE // 2))
            loss.square().sum().backward()
            logged = {k: v.clone() for k, v in helper.tracker.items() if torch.is_tensor(v)}
            return loss, logged, {name: p.grad for name, p in model.named_parameters()}

        initialize_model_parallel(2)
        helper = multi_token_prediction.MTPLossLoggingHelper
        mega_adapt.configure(disable="attention, layers, losses", verify=5)
        assert_same(*stock_and_ours(run))
        assert status_of(HEAD).reason == status_of("GPTModel._postprocess").reason == ""
        assert "hidden gradients within" in status_of(HEAD).verified

    def test_inside_a_captured_graph_the_ranks_ask_each_other_nothing(self):
        initialize_model_parallel(2)
        model = small_gpt(OwnHead)
        with (
            mock.patch.object(subclasses, "is_capturing", return_value=True),
            mock.patch.object(subclasses, "gather_texts", None),
            mock.patch.object(subclasses, "stock_reason", None),
        ):
            assert_same(*stock_and_ours(lambda: loss_and_gradients(model), False))
        assert "CUDA graph" in status_of(HEAD).reason

    def test_a_mamba_model_under_its_old_name(self):
        initialize_model_parallel(2)
        layers = MambaStackSubmodules(attention_layer=get_gpt_layer_local_spec())
        config = small_config(1, tp=2, use_cpu_initialization=True, init_method_std=0.3)
        model = MambaModel(
            config,
            mamba_stack_spec=ModuleSpec(MambaStack, {"post_layer_norm": False}, layers),
            vocab_size=VOCAB_SIZE,
            max_sequence_length=8,
            hybrid_override_pattern="*",
        ).to(DEVICE)
        mega_adapt.configure(head_memory_mib=0)
        with mega_adapt.stock():
            stock = loss_and_gradients(model)
        assert_same(loss_and_gradients(model), stock)
        assert [row.ran for row in mega_adapt.status() if row.feature == "head"].count(True) == 1


class Shapes(TorchDispatchMode):
    """Of what each operator returns."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(each is not torch.Tensor for each in types):
            return NotImplemented  # so that what the subclass does in turn comes back here
        result = operator(*args, **kwargs or {})
        self.seen.add(getattr(result, "shape", None))
        return result


class TestOneRank(DistributedTest):
    world_size = 1

    def test_no_tensor_has_the_size_of_the_logits(self):
        initialize_model_parallel()
        mega_adapt.configure(head_memory_mib=0)
        for case, whole in ("scaled", False), ("guessed at", False), ("capped", True):
            vars(model := small_gpt(OwnHead)).update(CASES[case][1])
            with Shapes() as shapes:
                loss_and_gradients(model)
            assert bool(shapes.seen & {(24, VOCAB_SIZE), (8, 3, VOCAB_SIZE)}) == whole

    def test_16_bits_autocast_and_no_gradients(self):
        def run(context, case, dtype):
            vars(model := small_gpt(OwnHead).to(dtype)).update(CASES[case][1])
            inputs, labels = batch()
            with context():
                return model(**inputs, labels=labels).detach().clone()

        initialize_model_parallel()
        mega_adapt.configure(disable="attention, layers")  # they round in their own way
        autocast = functools.partial(torch.autocast, DEVICE, torch.bfloat16)
        settings = (autocast, torch.float32), (torch.no_grad, torch.bfloat16)
        for context, dtype in *settings, (torch.inference_mode, torch.bfloat16):
            for case in "scaled", "capped", "edited on one rank":
                job = functools.partial(run, context, case, dtype)
                assert_same(*stock_and_ours(job, case == "scaled"))

    def test_logits_that_were_cut_from_the_graph_send_no_gradient(self):
        def without_gradients(logits, seen):
            with torch.no_grad():
                return logits * 2

        initialize_model_parallel()
        mega_adapt.configure(head_memory_mib=0)
        model, (inputs, labels) = small_gpt(OwnHead), batch()
        for model.before in without_gradients, lambda x, _: x.detach(), lambda x, _: x.detach_():
            assert not model(**inputs, labels=labels).requires_grad

    def test_a_checkpoint_inside_the_method_is_left_to_stock(self):
        initialize_model_parallel()
        assert_same(*stock_and_ours(lambda: loss_and_gradients(small_gpt(Checkpointed)), False))
        assert status_of(HEAD).reason

    @pytest.mark.parametrize(
        "steps",
        [
            {"before": lambda logits, _: logits.transpose_(0, 1).transpose_(0, 1)},
            {"before": lambda logits, _: setattr(logits, "data", logits.data.double())},
            {"after": lambda loss, logits, _: logits.retain_grad()},
        ],
    )
    def test_what_cannot_be_followed_is_an_error_that_leaves_the_model_whole(self, steps):
        initialize_model_parallel()
        mega_adapt.configure(head_memory_mib=0)
        model = small_gpt(OwnHead)
        before = set(vars(model)) | {"seen", *steps}, set(vars(model.output_layer))
        vars(model).update(steps)
        with pytest.raises(mega_adapt.PatchError, match="MEGA_ADAPT_DISABLE=head"):
            loss_and_gradients(model)
        assert (set(vars(model)), set(vars(model.output_layer))) == before

    def test_a_class_is_wrapped_once_and_small_logits_are_ordinary(self):
        initialize_model_parallel()
        vars(model := small_gpt(OwnHead)).update(after=keep)
        small_gpt(OwnHead)
        assert not hasattr(OwnHead._postprocess.__wrapped__, "__wrapped__")
        loss_and_gradients(model)
        assert type(model.seen[0]) is torch.Tensor
        assert "the logits fit" in status_of(HEAD).reason
