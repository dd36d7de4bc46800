"""What frameworks do to Megatron. A job calls each method of its habit at the point that it names.

It must be something that works on stock. If it changes what the model computes, its `plain_model`
says how.
"""

import copy
import dataclasses
import functools
import inspect
import random

import mega_adapt
import torch
import torch.distributed as dist
from megatron.core import distributed, tensor_parallel
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import optimizer
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.module import Float16Module

from tests_extend.harness.machine import DEVICE
from tests_extend.system_tests.parity.model import Model


class Plain:
    model_class = GPTModel
    plain_model = Model
    may_displace = ()  # the features that may leave this habit to stock
    imports_us_late = False
    allows_te_spec = True

    def __init__(self, job):
        self.job = job

    def before_initialising(self):
        pass

    def config(self, config):
        return config

    def after_building(self, model):
        pass

    def before_step(self):
        pass

    def token_losses(self, model, inputs, labels, mask):
        """Or, before the last stage, the hidden states."""
        return model(**inputs, labels=labels, loss_mask=mask)

    def after_backward(self):
        """Returns the name, the value and the gradient of each weight of its own."""
        return []


class Proxy(dist.ProcessGroup):
    def __init__(self, group):
        super().__init__(group.rank(), group.size())
        self.real = group

    def __getattribute__(self, name):
        if name == "real" or name.startswith("__"):
            return super().__getattribute__(name)
        return getattr(self.real, name)


class ProxiedGroups(Plain):
    """As slime: `new_group` returns a wrapper, which torch.distributed's functions remove."""

    def before_initialising(self):
        def real(value):
            # Megatron coalesces on the proxy. Under another group, stock would lose the handle of
            # its all-reduce, and step before that is done.
            coalescing = dist.distributed_c10d._world.pg_coalesce_state
            return value.real if isinstance(value, Proxy) and value not in coalescing else value

        def unwrapping(function):
            return lambda *args, **options: function(
                *map(real, args), **{name: real(value) for name, value in options.items()}
            )

        def new_group(*args, make=dist.new_group, **options):
            group = make(*args, **options)
            return Proxy(group) if isinstance(group, dist.ProcessGroup) else group

        for name, function in list(vars(dist).items()):
            takes_one = inspect.isfunction(function) and "group" in _parameters(function)
            if takes_one and name not in ("isend", "irecv"):  # P2POp knows these by identity
                setattr(dist, name, unwrapping(function))
        dist.P2POp.__init__ = unwrapping(dist.P2POp.__init__)
        dist.new_group = new_group


def _parameters(function):
    return inspect.signature(function).parameters


class WrappedMethods(Plain):
    """Another library times some of Megatron's methods."""

    # Each with the features that have it as a target, or would skip it.
    methods = (
        (_ParamAndGradBucketGroup, "start_grad_sync", "grad_buckets"),
        (_ParamAndGradBucketGroup, "finish_grad_sync", "grad_buckets"),
        (distributed.DistributedDataParallel, "finish_grad_sync", "grad_buckets"),
        (distributed.DistributedDataParallel, "zero_grad_buffer", "grad_buckets"),
        (GPTModel, "_postprocess", "head"),
        (LanguageModule, "compute_language_model_loss", "head losses"),
        (tensor_parallel.ColumnParallelLinear, "forward", "head moe"),
        (DotProductAttention, "forward", "attention"),
        (Attention, "forward", "layers"),
        (MLP, "forward", "layers moe"),
        (optimizer.ChainedOptimizer, "step", "optimizer"),
        (optimizer.MixedPrecisionOptimizer, "step_with_ready_grads", "optimizer"),
        (optimizer.MixedPrecisionOptimizer, "prepare_grads", "optimizer"),
    )

    def before_initialising(self):
        def timed(method):
            return functools.wraps(method)(lambda *args, **options: method(*args, **options))

        case = self.job.case
        for owner, name, features in random.Random(case.seed).sample(self.methods, 3):
            if self.imports_us_late and features == "attention" and case.needs_our_attention:
                continue  # we would step aside, and stock's attention refuses the case
            setattr(owner, name, timed(getattr(owner, name)))
            self.may_displace += tuple(features.split())


class WrappedBeforeOurImport(WrappedMethods):
    imports_us_late = True

    def before_initialising(self):
        super().before_initialising()
        if self.job.ours:
            mega_adapt.configure(disable="")


class CopiedConfig(Plain):
    def config(self, config):
        return copy.deepcopy(config)


class RebuiltConfig(Plain):
    """As Megatron-Bridge, which stores a config field by field."""

    def config(self, config):
        fields = (field.name for field in dataclasses.fields(config) if field.init)
        return type(config)(**{name: getattr(config, name) for name in fields})


class Subclassed(Plain):
    class model_class(GPTModel):
        def _postprocess(self, *args, **options):
            return super()._postprocess(*args, **options) * 1


class ValueHead(Plain):
    """The last stage has a second head, in a DDP of its own."""

    head = None

    class plain_model(Model):
        def token_losses(self, x):
            return super().token_losses(x) + self.linear("value_head", x).squeeze(1).square()

    def after_building(self, model):
        if model.post_process:
            config = model.config
            linear = torch.nn.Linear(config.hidden_size, 1, bias=False, device=DEVICE)
            linear.weight.data.copy_(torch.linspace(-0.1, 0.1, config.hidden_size))
            linear.config = config
            module = Float16Module(config, linear) if config.fp16 or config.bf16 else linear
            buckets = distributed.DistributedDataParallelConfig(
                grad_reduce_in_fp32=True, check_for_nan_in_grad=not config.fp16
            )
            self.head, self.linear = (
                distributed.DistributedDataParallel(config, buckets, module),
                linear,
            )
            self.last_chunk = model
            model.decoder.register_forward_hook(self._evaluate)

    def _evaluate(self, decoder, inputs, hidden):
        if decoder.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False)
        self.value_loss = self.linear(hidden).float().squeeze(2).square().T

    def before_step(self):
        if self.head:
            self.head.zero_grad_buffer()

    def token_losses(self, model, inputs, labels, mask):
        self.value_loss = 0
        output = super().token_losses(model, inputs, labels, mask)
        return output + self.value_loss if torch.is_tensor(self.value_loss) else output

    def after_backward(self):
        if not self.head:
            return []
        self.head.finish_grad_sync()
        if self.job.config.calculate_per_token_loss:
            self.linear.weight.main_grad /= self.job.counted_tokens()
        return [("value_head.weight", self.linear.weight, self.linear.weight.main_grad)]


class TensorHooks(Plain):
    """A monitor looks at every weight's gradient."""

    def after_building(self, model):
        for weight in model.parameters():
            if weight.requires_grad:
                weight.register_hook(lambda gradient: None)


class ModuleHooks(Plain):
    """Hooks that change what norms, attention and the output layer return."""

    may_displace = "head", "moe"
    allows_te_spec = False  # there, most norms are no modules of their own
    names = "layernorm", "core_attention", "linear_fc1", "output_layer"

    class plain_model(Model):
        def hooked(self, name, output):
            return output * 0.9 if name.endswith(ModuleHooks.names) else output

    def after_building(self, model):
        def scaled(module, inputs, output):
            return (output[0] * 0.9, *output[1:]) if isinstance(output, tuple) else output * 0.9

        for name, module in model.named_modules():
            if name.endswith(self.names) and not isinstance(module, IdentityOp):
                module.register_forward_hook(scaled)


class OwnLoss(Plain):
    """As in RL: it asks for logits, takes their log-probabilities, and then reads them again."""

    may_displace = ("head",)

    class plain_model(Model):
        def token_losses(self, x):
            logits = self.logits(x) / 0.7
            losses = torch.nn.functional.cross_entropy(logits, self.batch.labels, reduction="none")
            return losses + 1e-4 * logits.square().sum(-1)

        def loss_of_the_token_after(self, x, batch):
            """Without labels, Megatron takes them from the tokens, and so has fewer."""
            ahead = batch.ahead()
            loss = super().loss_of_the_token_after(
                x, batch._replace(labels=ahead.tokens, mask=ahead.mask)
            )
            if self.arch.calculate_per_token_loss:
                return loss * ahead.mask.double().sum() / batch.mask.sum().clamp(min=1)
            return loss

    def token_losses(self, model, inputs, labels, mask):
        logits = model(**inputs, loss_mask=mask)
        if not self.job.ends_the_pipeline(model):
            return logits
        logits = logits / 0.7
        losses = tensor_parallel.vocab_parallel_cross_entropy(logits.clone(), labels)
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(logits.square().sum(-1))
        return losses + 1e-4 * squares


class ScoresFirst(Plain):
    """As in RL: a forward pass without gradients comes before each step."""

    def before_step(self):
        for chunk in self.job.wrapped:
            chunk.eval()
        with torch.no_grad():
            self.job.run_schedule(forward_only=True)
        for chunk in self.job.wrapped:
            chunk.train()


class Offloading(Plain):
    """As verl: gradients and the optimizer's state leave between steps, and return elsewhere."""

    def before_step(self):
        job, held = self.job, []
        for buffer in job.buffers():
            storage = buffer.grad_data.untyped_storage()
            size = storage.nbytes()
            storage.resize_(0)
            held.append(torch.full((size,), 255, dtype=torch.uint8, device=DEVICE))  # NaNs
            storage.resize_(size)
        for member in getattr(job.optimizer, "chained_optimizers", [job.optimizer]):
            for state in member.optimizer.state.values() if member.optimizer else ():
                for name in {"exp_avg", "exp_avg_sq"} & state.keys():
                    state[name] = state[name].clone()
            masters = getattr(member, "shard_fp32_from_float16_groups", ())
            for group in masters or getattr(member, "fp32_from_float16_groups", ()):
                for weight in (each for each in group if each is not None):
                    weight.data = weight.data.clone()


HABITS = {
    habit.__name__: habit
    for habit in (
        Plain,
        ProxiedGroups,
        WrappedMethods,
        WrappedBeforeOurImport,
        CopiedConfig,
        RebuiltConfig,
        Subclassed,
        ValueHead,
        TensorHooks,
        ModuleHooks,
        OwnLoss,
        ScoresFirst,
        Offloading,
    )
}
