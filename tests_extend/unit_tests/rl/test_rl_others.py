"""The functions of ms-swift, slime and NeMo-RL, patched and as they are, at TP1 and TP2.

pip installs only the first. Put a checkout of the others on PYTHONPATH to run their tests.
"""

import functools
import itertools

import mega_adapt
import pytest
import torch
import torch.distributed as dist
from mega_adapt._engine import lookup

from tests_extend.commons import status_of
from tests_extend.support import frameworks
from tests_extend.support.frameworks import assert_near, differentiated, left_to_stock, served
from tests_extend.support.reference import DTYPES, policy, problem, shard
from tests_extend.unit_tests.common import DistributedTest


def needs(package):
    return pytest.mark.skipif(not lookup.find_spec(package), reason=f"{package} is not installed")


def check_masked_labels_and_verify(target, group, function):
    """`function(shard, labels)` gives log-probs first. Stock's are 0 at a label of -100."""
    logits, labels, _ = problem(1, 7, 40)
    labels[0, :2] = -100
    mine = shard(logits, group)
    with served(target):
        ours = differentiated(lambda x: function(x, labels), mine)[0]
    with mega_adapt.stock():
        assert_near(ours, differentiated(lambda x: function(x, labels), mine)[0], 2e-5)
    assert not ours[0].flatten()[:2].any()
    frameworks.check_verify(target, lambda: differentiated(lambda x: function(x, labels), mine))


class TestFunctions(DistributedTest):
    fresh = True

    @needs("swift.megatron")
    def test_ms_swift(self):
        from swift.megatron.trainers import vocab_parallel_utils as swift

        target = "compute_logps_and_entropy_from_logits"
        for group in frameworks.tensor_parallel_groups():
            for seed, (dtype, wanted) in enumerate(itertools.product(DTYPES, (True, False))):
                function = functools.partial(getattr(swift, target), compute_entropy=wanted)
                picked = slice(1 + wanted)
                frameworks.check(
                    target, group, function, lambda *r, n=picked: r[n], dtype=dtype, seed=seed
                )
            both = functools.partial(getattr(swift, target), compute_entropy=True)
            check_masked_labels_and_verify(target, group, both)

    @needs("slime.utils")
    def test_slime(self):
        from slime.utils import ppo_utils
        from slime.utils import reloadable_process_group as reloadable

        target = "calculate_log_probs_and_entropy"
        function = getattr(ppo_utils, target)
        for group in frameworks.tensor_parallel_groups():
            cases = itertools.product(DTYPES, (True, False), (True, False), (-1, 4))
            for seed, (dtype, wanted, trained, chunk_size) in enumerate(cases):
                options = {"with_entropy": wanted, "with_entropy_grad": trained}
                call = functools.partial(function, tp_group=group, chunk_size=chunk_size, **options)

                def exact(log_probs, entropy, wanted=wanted, trained=trained):
                    return (log_probs[:, None], entropy if trained else entropy.detach())[
                        : 1 + wanted
                    ]

                frameworks.check(target, group, call, exact, (9,), dtype, seed)
            logits, labels, _ = problem(7, 40)
            both = functools.partial(function, tokens=labels, tp_group=group, with_entropy=True)
            frameworks.check_verify(
                target, functools.partial(differentiated, both, shard(logits, group))
            )

        kept = (logits > 0).scatter(1, labels[:, None], True)
        with left_to_stock(target, "top-p"):
            found, _ = both(shard(logits, group), log_prob_keep_mask=shard(kept, group))
        torch.testing.assert_close(found[:, 0], policy(logits.where(kept, -torch.inf), labels)[0])

        reloadable.monkey_patch_torch_dist()  # which unwraps slime's proxies of groups
        for proxy in None, reloadable.ReloadableProcessGroup(group, [0, 1]):
            with served(target):
                found, entropy = both(shard(logits, dist.group.WORLD), tp_group=proxy)
            torch.testing.assert_close((found[:, 0], entropy), policy(logits, labels))

    @needs("nemo_rl.distributed")
    def test_nemo_rl(self):
        mega_adapt.configure(disable="rl")  # so that an inherited `apply` is patched late
        from nemo_rl.distributed import model_utils as nemo

        mega_adapt.configure(disable=None)

        def log_probs(group, chunk_size, logits, labels):
            start = group.rank() * logits.size(-1)
            bounds = start, start + logits.size(-1)
            if chunk_size:
                return nemo.ChunkedDistributedLogprob.apply(logits, labels, *bounds, 2, group)
            return nemo.DistributedLogprob.apply(logits, labels, *bounds, group, False)

        def entropy(group, logits, _):
            return nemo.ChunkedDistributedEntropy.apply(logits, 2, group, False)

        for group in frameworks.tensor_parallel_groups():
            plain, chunked = (functools.partial(log_probs, group, size) for size in (None, 2))
            negative = functools.partial(entropy, group)
            for seed, dtype in enumerate(DTYPES):
                check = functools.partial(frameworks.check, group=group, dtype=dtype, seed=seed)
                check("DistributedLogprob.apply", function=plain, exact=lambda p, _: p)
                check("ChunkedDistributedLogprob.apply", function=chunked, exact=lambda p, _: p)
                check("ChunkedDistributedEntropy.apply", function=negative, exact=lambda _, h: -h)
            check_masked_labels_and_verify("DistributedLogprob.apply", group, plain)

        logits, labels, _ = problem(2, 6, 40)
        alone = [dist.new_group([rank]) for rank in range(2)][group.rank()]
        true = policy(logits[:, :-1], labels[:, 1:])[0]
        for start, end in [(0, 20), (20, 40)][group.rank()], [(0, 21), (21, 40)][group.rank()]:
            even = end - start == 20
            target = "DistributedLogprob.apply"
            with served(target) if even else left_to_stock(target, "equal shards"):
                found = nemo.from_parallel_logits_to_logprobs(
                    logits[..., start:end], labels, start, end, group, cp_group=alone
                )
            torch.testing.assert_close(found, true)

        class Doubled(nemo.ChunkedDistributedEntropy):
            @staticmethod
            def forward(ctx, *arguments):
                return 2 * nemo.ChunkedDistributedEntropy.forward(ctx, *arguments)

        with left_to_stock("ChunkedDistributedEntropy.apply", "is a subclass"):
            found = Doubled.apply(shard(logits, group), 2, group)
        torch.testing.assert_close(found, -2 * policy(logits, labels)[1])
        assert status_of("ChunkedDistributedLogprob.apply").state == "active"
