"""verl's Megatron engine scores and trains a real model, with the feature and without it."""

import functools

import mega_adapt
import pytest
import torch
from mega_adapt._engine import lookup

from tests_extend.commons import forget_what_ran, status_of
from tests_extend.harness.machine import DEVICE
from tests_extend.support import frameworks
from tests_extend.support.frameworks import assert_near, differentiated, left_to_stock, served
from tests_extend.support.models import VOCAB_SIZE, small_gpt
from tests_extend.support.reference import policy, problem, shard
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.skipif(
    not lookup.find_spec("verl")
    or not lookup.find_spec("megatron.core.dist_checkpointing.strategies.async_utils"),
    reason="it needs verl, whose engine imports on megatron-core 0.19 and older",
)

PROCESSOR = "_lm_head_logits_processor"
PROMPTS, RESPONSES = (2, 1, 3), (3, 6, 2)  # at TP2, verl pads the odd sums


class TestEngine(DistributedTest):
    fresh = True

    def test_a_step_gives_verls_results_from_one_pass(self):
        global actor
        from benchmarks.training import verl_actor as actor

        for group in frameworks.tensor_parallel_groups():
            for sequence_parallel in {False, group.size() > 1}:
                both_paths_give_the_gradients_of_verls_plain_one(sequence_parallel)
            the_processor_keeps_its_conventions(group)


def step(engine, temperature=0.7):
    """The scores of a pass without gradients, and the gradients of the PPO loss."""
    draw = torch.Generator().manual_seed(0)
    prompts, responses = (
        [torch.randint(VOCAB_SIZE, (n,), generator=draw) for n in lengths]
        for lengths in (PROMPTS, RESPONSES)
    )
    batch = functools.partial(
        actor.rollouts,
        prompts,
        responses,
        advantages=[torch.randn(n, generator=draw) for n in RESPONSES],
        old_log_probs=[torch.randn(n, generator=draw) / 4 - 5 for n in RESPONSES],
        temperature=temperature,
        calculate_entropy=True,
    )
    (model,) = engine.module
    model.zero_grad()
    scores = engine.infer_batch(batch())["model_output"]
    engine.forward_backward_batch(batch(), actor.PPO_LOSS)
    gradients = [weight.grad for weight in model.parameters()]
    return [scores["log_probs"].values(), scores["entropy"].values(), *gradients]


def both_paths_give_the_gradients_of_verls_plain_one(sequence_parallel):
    model = functools.partial(small_gpt, rope=True, tied=True, sequence_parallel=sequence_parallel)
    plain, fused = actor.engine_for(model()), actor.engine_for(model(), use_fused_kernels=True)
    mega_adapt.configure(disable="rl,losses")
    with frameworks.kernel_calls(frameworks.KERNELS) as calls:
        wanted = step(plain)
    assert not calls
    mega_adapt.configure(disable=None)

    with served(PROCESSOR) as calls:
        assert_near(step(plain), wanted, 1e-4)
    assert max(calls["whole_loss"], calls["shard_statistics"]) == 2  # the scoring and the training
    assert calls["gradient"] == 1
    assert not status_of("vocab_parallel_entropy", "rl").ran
    forget_what_ran()
    assert_near(step(fused), wanted, 1e-4)
    assert status_of("linear_cross_entropy", "rl").ran


def the_processor_keeps_its_conventions(group):
    engine = actor.engine_for(small_gpt())
    unused = ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only")
    options = dict.fromkeys(unused, False) | dict.fromkeys(("logits_processor_func", "batch"))
    temperatures = torch.linspace(0.5, 2, 10, device=DEVICE).view(2, 5)

    def process(logits, labels, temperatures=temperatures, **changes):
        given = options | {"calculate_entropy": True, "data_format": "bshd"} | changes
        results = getattr(engine, PROCESSOR)(logits, labels, temperatures.clone(), **given)
        return tuple(results[name] for name in sorted(results, reverse=True))

    for seed, dtype in enumerate([torch.float32, torch.bfloat16]):
        for wanted in True, False:
            frameworks.check(
                PROCESSOR,
                group,
                functools.partial(process, calculate_entropy=wanted),
                lambda *results, wanted=wanted: results[: 1 + wanted],
                dtype=dtype,
                seed=seed,
                temperature=temperatures,
            )

    # Padding has a temperature of 0, which verl makes 1e-8. Nothing may become NaN there.
    logits, labels, _ = problem(2, 5, 40, spread=20)
    padded = temperatures.where(temperatures < 1.6, 0)
    run = functools.partial(differentiated, lambda x: process(x, labels, padded))
    with served(PROCESSOR):
        results, (gradient,) = run(shard(logits, group))
    assert gradient.isfinite().all()
    assert_near(results, policy(logits.double(), labels, padded.clamp(min=1e-8)), 1e-5)
    frameworks.check_verify(PROCESSOR, functools.partial(run, shard(logits, group)))

    with left_to_stock(PROCESSOR, "calculate_sum_pi_squared"):
        _, *found = process(shard(logits, group).clone(), labels, calculate_sum_pi_squared=True)
    assert_near(found, policy(logits.double(), labels, temperatures), 1e-5)
    assert status_of("vocab_parallel_entropy", "rl").ran
