"""A tiny GPT's whole steps, through Megatron's schedule, DDP and optimizer."""

import contextlib
import io
import re

import torch
from megatron.core import distributed, optimizer, parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from tests_extend.harness.machine import DEVICE
from tests_extend.support.gpt import LLAMA, running_sizes, tiny_config, tiny_gpt

LENGTH, ROWS, MICROBATCHES = 8, 2, 2


class Job:
    def __init__(self, te_spec=False, call=(), **options):
        options |= running_sizes("pipeline_model") | {"pipeline_dtype": torch.float32}
        config = tiny_config(num_layers=2, **LLAMA, **options)
        config.finalize_model_grads_func = distributed.finalize_model_grads
        torch.manual_seed(0)
        self.model, self.call = tiny_gpt(config, 32, LENGTH, te_spec), dict(call)
        buckets = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True)
        self.ddp = distributed.DistributedDataParallel(config, buckets, self.model)
        config.no_sync_func = self.ddp.no_sync
        adam = optimizer.OptimizerConfig(lr=1e-3, adam_eps=1e-3)
        self.optimizer = optimizer.get_megatron_optimizer(adam, [self.ddp])
        self.microbatches = 0

    def _forward(self, _, model):
        self.microbatches += torch.is_grad_enabled()
        seed = 2 * self.microbatches + parallel_state.get_data_parallel_rank()
        shape = 1 if self.call else ROWS, LENGTH
        tokens = torch.randint(32, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
        losses = model(tokens, None, None, labels=tokens.roll(-1, 1), **self.call)
        return losses, lambda each: (each.mean(), {})

    def passes(self, forward_only=False):
        torch.set_grad_enabled(not forward_only)(get_forward_backward_func())(
            forward_step_func=self._forward,
            data_iterator=None,
            model=self.ddp,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=ROWS,
            forward_only=forward_only,
        )

    def train(self, steps):
        """What it printed."""
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            for _ in range(steps):
                self.ddp.zero_grad_buffer()
                self.optimizer.zero_grad()
                self.passes()
                self.optimizer.step()
        lines = printed.getvalue().splitlines()
        ours = re.compile(r"mega_adapt (after|ran|cannot)|Rank 0's|With mega_adapt|  \w+  | {16}")
        assert all(len(line) <= 100 for line in filter(ours.match, lines))
        return " ".join(printed.getvalue().split())
