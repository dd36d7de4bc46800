"""The launcher, the registration of steps, and the compiler that the interpreter never runs."""

import importlib
import itertools
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from mega_adapt.kernels import launch, persistent
from mega_adapt.kernels.internals import triton_is_known
from mega_adapt.kernels.launch import Launcher
from mega_adapt.ops._library import step
from torch import Tensor
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tests_extend.compile_kernels import FEATURES, H100
from tests_extend.harness.machine import DEVICE, ON_GPU
from tests_extend.harness.processes import python


def fill(out, unused, number, FACTOR: tl.constexpr):
    place = (tl.program_id(0) * 3 + tl.program_id(1)) * 4 + tl.program_id(2)
    tl.store(out + place, number * FACTOR)


class OnDevice(Tensor):
    def get_device(self):
        return 0


@pytest.fixture
def _as_triton_was_imported(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0" if ON_GPU else "1")


@pytest.mark.usefixtures("_as_triton_was_imported")
def test_launches_share_a_variant_exactly_when_triton_would():
    kernel, launcher, launched = JITFunction(fill), Launcher(JITFunction(fill)), []
    bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(H100))
    launcher._through_triton = lambda _, tensors, scalars: bind(*tensors, *scalars)[1]
    memory = torch.zeros(64).as_subclass(OnDevice)
    tensors = None, memory, memory[1:], memory[2:], memory[4:], memory.half(), memory.half()[1:]
    if triton_is_known():
        from triton.tools.tensor_descriptor import TensorDescriptor

        for base, block in itertools.product((memory, memory[16:], memory.half()), ([8], [16])):
            tensors += (TensorDescriptor.from_tensor(base, block),)
    numbers = [None, True, False, 0.0, 1.0, 0.3, *range(-17, 50)]
    numbers += [edge + by for edge in (-(2**31), 2**31, 2**32, 2**63) for by in (-16, -1, 0, 1)]
    with mock.patch.multiple(
        launch,
        current_device=lambda: 0,
        current_stream=lambda _: 0,
        entry_point=lambda variant: (lambda *_: launched.append(variant), ()),
    ):
        for tensor, number, factor in itertools.product(tensors, numbers, (2, 3)):
            for _ in range(2):
                launcher(1, (memory, tensor), (number, factor))
            assert launched[-1] == bind(memory, tensor, number, factor)[1]
    assert len(launcher._variants) == len({tuple(variant) for variant in launched})


@pytest.mark.usefixtures("_as_triton_was_imported")
@pytest.mark.parametrize("grid", [2, (2,), (2, 3), (2, 3, 4)])
def test_a_grid_has_up_to_three_dimensions(grid):
    launcher = Launcher(triton.jit(fill))
    for number in 5, 7, 1, 2**33, 2**34, 0.5, 0.25:
        out, wanted = torch.zeros(2, 2, 3, 4, device=DEVICE)
        launcher(grid, (out, None), (number, 2))
        x, y, z = (2, 1, 1) if grid == 2 else (*grid, 1, 1)[:3]
        wanted[:x, :y, :z] = number * 2
        assert torch.equal(out, wanted)


def test_arguments_that_the_launcher_could_confuse_are_refused():
    def constexpr_first(out, FACTOR: tl.constexpr, number): ...

    with pytest.raises(TypeError, match="constexpr parameters last"):
        Launcher(triton.jit(constexpr_first))
    out = torch.zeros(24, device=DEVICE)
    for scalars in (out, 2), (2,):
        with pytest.raises(TypeError, match="Python numbers or None"):
            Launcher(triton.jit(fill))(1, (out, None), scalars)


def test_this_triton_compiles_every_kernel_for_an_h100():
    names = set()
    with mock.patch.object(Launcher, "__call__", lambda it, *_: names.add(it.kernel.fn.__name__)):
        for feature in FEATURES:
            importlib.import_module(f"tests_extend.support.launches.{feature}").launch()
    lines = python("-m", "tests_extend.compile_kernels", TRITON_INTERPRET="0").stdout.splitlines()
    assert {line.split()[0] for line in lines} == names != set()


@pytest.mark.slow
def test_every_kernel_that_an_mi300_would_get_fits_its_threads_and_shared_memory():
    result = python("-m", "tests_extend.compile_kernels", "--amd", TRITON_INTERPRET="0")
    names = {line.split()[0] for line in result.stdout.splitlines()}
    assert {"_forward_backward_kernel", "_weight_gradients_kernel"} <= names


@pytest.mark.parametrize("ranks", [1, 8])
def test_persistent_kernels_get_more_programs_beside_other_ranks(ranks):
    with mock.patch.multiple(
        torch.distributed, is_initialized=lambda: True, get_world_size=lambda: ranks
    ):
        assert persistent.programs(-1) == (3 if ranks == 1 else 3 * persistent.WAVES_BESIDE_NCCL)


class Affine(NamedTuple):
    scale: float
    shift: int | None = None


@step("test_affine", fake=lambda x, calls, affine: torch.empty_like(x), mutates=("calls",))
def apply_affine(x: Tensor, calls: Tensor, affine: Affine) -> Tensor:
    calls.numpy()[0] += 1  # as a kernel writes: unseen by torch, and not traceable
    return x * affine.scale + (affine.shift or 0)


def test_a_step_is_an_operator_under_the_compiler_only():
    def twice(x, calls):
        return apply_affine(apply_affine(x, calls, Affine(2.0)), calls, Affine(3.0, 1))

    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    for function, dispatched in (twice, False), (compiled, True):
        calls = torch.zeros(1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert function(torch.ones(()), calls) == 7
        assert calls == 2
        assert (
            any(event.name == "mega_adapt::test_affine" for event in profile.events()) == dispatched
        )
