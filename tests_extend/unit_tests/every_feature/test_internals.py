"""The private names of torch and Triton. A failure here means that a release has moved one."""

import inspect
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mega_adapt.kernels import internals
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import BaseTorchDispatchMode
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel

from tests_extend.harness.machine import ON_GPU
from tests_extend.unit_tests.common import DistributedTest


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that was built for CUDA")
def test_the_current_device_and_stream():
    assert inspect.isbuiltin(internals.current_device)
    assert inspect.isbuiltin(internals.current_stream)
    if ON_GPU:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert internals.current_stream(internals.current_device()) == stream.cuda_stream


def test_switching_gradients_off():
    with torch.enable_grad():
        internals.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


def test_noticing_torch_func():
    assert not internals.in_torch_func()
    assert torch.func.grad(lambda x: x * internals.in_torch_func())(torch.tensor(3.0)) == 1


def test_seeing_the_active_modes():
    before = internals.active_modes()
    with torch.overrides.BaseTorchFunctionMode() as one, BaseTorchDispatchMode() as other:
        assert set(internals.active_modes()) == {*before, one, other}
    assert internals.active_modes() == before


def test_a_hook_finds_its_node():
    result, seen = torch.ones((), requires_grad=True).sin(), []
    result.grad_fn.register_prehook(lambda _: seen.append(internals.running_node()))
    result.backward()
    assert seen == [result.grad_fn]


def test_what_backward_tells_of_itself():
    seen = []

    class Spy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

        @staticmethod
        def backward(ctx, upstream):
            seen.append((internals.graph_is_retained(), internals.backward_reaches_every_leaf()))
            return upstream * 2

    leaf = torch.ones((), requires_grad=True)
    result = internals.bare_apply(Spy)(leaf)
    result.backward(retain_graph=True)
    assert torch.autograd.grad(result, leaf) == (2,)
    assert seen == [(True, True), (False, False)]


def test_counting_the_holders_of_memory():
    tensor = torch.zeros(4)
    assert internals.storage_holders(tensor) == 1
    alias = tensor.detach()
    assert internals.storage_holders(alias) == 2


def test_a_tensor_without_memory_gets_the_operators():
    class Named(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operator, *_):
            return torch.tensor(operator is torch.ops.aten.neg.default)

    tensor = internals.tensor_without_memory(Named, (2**40,), torch.bool, torch.device("cpu"))
    assert (len(tensor), type(-tensor), bool(-tensor)) == (2**40, torch.Tensor, True)


def test_seeing_a_tensors_hooks():
    tensor = torch.zeros(4, requires_grad=True)
    for register in tensor.register_hook, tensor.register_post_accumulate_grad_hook:
        with register(print):
            assert internals.has_gradient_hooks(tensor)
        assert not internals.has_gradient_hooks(tensor)


def test_hooks_on_saved_tensors_are_seen():
    assert not internals.saved_tensors_are_hooked()
    with torch.autograd.graph.save_on_cpu():
        assert internals.saved_tensors_are_hooked()


def test_a_view_shares_its_bases_version():
    tensor = torch.zeros(4)
    before = internals.version_of(tensor)
    tensor[1:].add_(1)
    assert internals.version_of(tensor) > before


def test_seeing_a_modules_hooks():
    module, everywhere = torch.nn.Identity(), torch.nn.modules.module
    for kind in "forward_hook", "full_backward_hook", "full_backward_pre_hook":
        for owner, name in (module, f"register_{kind}"), (everywhere, f"register_module_{kind}"):
            with getattr(owner, name)(print):
                assert internals.has_forward_hooks(module) == ("forward" in kind)
                assert internals.has_backward_hooks(module) == ("backward" in kind)


def test_listing_the_hooks_around_modules():
    modules, everywhere = [torch.nn.Identity(), torch.nn.Identity()], torch.nn.modules.module
    for kind in "forward_pre_hook", "forward_hook", "full_backward_hook", "full_backward_pre_hook":
        with getattr(modules[1], f"register_{kind}")(print):
            assert internals.hooks_around(modules) == [(modules[1], print)]
        with getattr(everywhere, f"register_module_{kind}")(print):
            assert internals.hooks_around(modules) == [(None, print)]
    assert not internals.hooks_around(modules)


def test_a_modules_own_parameters_and_the_mark_of_fsdp():
    from torch.distributed.fsdp import fully_shard

    linear = torch.nn.Linear(2, 2)
    assert internals.own_parameters(linear)["weight"] is linear.weight
    assert not internals.is_under_torch_fsdp(linear)
    package = Path(inspect.getsourcefile(inspect.unwrap(fully_shard))).parent
    assert any("._is_fsdp_managed_module = True" in f.read_text() for f in package.glob("*.py"))


def test_asserting_without_a_wait():
    internals.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_on_device(torch.tensor(False), "the message")


def test_asking_which_attention_kernel_would_run():
    query, math = torch.zeros(1, 2, 4, 8), torch.nn.attention.SDPBackend.MATH
    with torch.nn.attention.sdpa_kernel(math):
        found = internals.attention_backend(query, query, query, None, 0.0, True, enable_gqa=True)
    assert found == math.value


def test_flash_attentions_parameters():
    rows = ["cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal"]
    forward = ["query", "key", "value", *rows, "return_debug_mask"]
    backward = ["grad_out", *forward[:3], "out", "logsumexp", *rows, "rng_state", "unused"]
    for operator, names in (internals.flash_forward, forward), (internals.flash_backward, backward):
        found = [argument.name for argument in operator._schema.arguments]
        assert found[: len(names)] == names
        assert {"scale", "window_size_left", "window_size_right"} <= set(found)
    assert len(internals.flash_forward._schema.returns) == 5


class TestProcessGroups(DistributedTest):
    def test_one_made_alone_is_listed_and_leaves_later_names_alike_on_all_ranks(self):
        before, count = list(internals.process_groups_of_this_rank()), dist.get_pg_count()
        alone = []
        if dist.get_rank() == 0:
            with internals.making_a_group_alone() as options:
                alone.append(dist.new_group(**options))
        assert dist.get_pg_count() == count
        shared = dist.new_group()
        dist.barrier(shared)
        assert list(internals.process_groups_of_this_rank()) == [*before, *alone, shared]


def test_every_kind_of_optimizer_hook_is_seen():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(print):
            assert internals.step_hooks(optimizer)
        assert not internals.step_hooks(optimizer)


def test_each_tensor_of_a_list_is_changed_in_place():
    tensors = [torch.tensor(1.0), torch.tensor(2.0)]
    internals.add_to_each(tensors, torch.tensor(1.0), alpha=1.0)
    internals.multiply_each(tensors, 2)
    assert tensors == [4, 6]


@pytest.mark.parametrize("direct", [False, True][: 1 + internals.triton_is_known()])
def test_the_entry_point_gets_what_triton_would_pass(direct):
    calls = []

    def launch(*arguments):
        calls.append(arguments)

    run = launch
    if direct:
        run = object.__new__(CudaLauncher)
        vars(run).update(launch=launch, launch_cooperative_grid="grid", launch_pdl="pdl")
        vars(run).update(global_scratch_size=0, global_scratch_align=1)
        vars(run).update(profile_scratch_size=0, profile_scratch_align=1)
    compiled = SimpleNamespace(
        run=run,
        function="function",
        packed_metadata="metadata",
        launch_metadata=lambda *_: None,
        _init_handles=lambda: None,
    )
    CompiledKernel.__getitem__(compiled, (7, 3, 2))(16, None, 0.5, stream=99)
    with mock.patch.object(internals, "triton_is_known", return_value=direct):
        entry, fixed = internals.entry_point(compiled)
    entry(7, 3, 2, 99, *fixed, 16, None, 0.5)
    tritons, ours = calls
    assert entry is launch
    assert ours == (*tritons[:-5], None, None, *tritons[-3:])  # without the profiler's two hooks
