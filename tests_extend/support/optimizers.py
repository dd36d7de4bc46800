"""Megatron's optimizer on a small GPT, beside torch's AdamW in float64 on the whole model.

No forward pass runs. Weights and gradients are drawn from each tensor's name in the checkpoint,
so they are the same for every split and stack. This file does not import mega_adapt.
"""

import functools
import zlib

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from tests_extend.support.gpt import running_sizes, tiny_config, tiny_gpt

# Whether the optimizer is distributed, and the sharding that `save` and `load` take.
FORMATS = {
    "dp_reshardable": (True, "dp_reshardable"),
    "fully_reshardable": (True, "fully_reshardable"),
    "dp_zero_gather_scatter": (True, "dp_zero_gather_scatter"),
    "torch": (True, "torch"),
    "plain": (False, None),
    "plain-torch": (False, "torch"),
}
PRECISION_AWARE = {"use_precision_aware_optimizer": True}
OFFLOADED = PRECISION_AWARE | {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0}
BF16_MOMENTS = PRECISION_AWARE | dict.fromkeys(
    ("exp_avg_dtype", "exp_avg_sq_dtype"), torch.bfloat16
)
FORMS = {
    "remainders": PRECISION_AWARE,
    "fp32-masters": PRECISION_AWARE | {"store_param_remainders": False},
    "bf16-moments": BF16_MOMENTS,
    "megatrons-masters": BF16_MOMENTS | {"fp8_recipe": "tensorwise"},
    "offloaded": OFFLOADED | {"overlap_cpu_optimizer_d2h_h2d": True},
    "half-offloaded": OFFLOADED | {"optimizer_offload_fraction": 0.5},
}
LR, DECAY, BETAS, EPS = 1e-2, 0.1, (0.9, 0.95), 1e-4  # with this eps, a gradient's scale matters


@functools.cache
def drawn(key, shape, step):
    """Step 0 gives the weights. bf16 and fp16 hold every value exactly."""
    draw = torch.Generator().manual_seed(zlib.crc32(f"{key} {step}".encode()))
    values = torch.randint(-128, 129, shape, generator=draw).double()
    return values / (2**13 if step % 2 else 2**8)  # only the even steps are clipped


def part(whole, piece):
    sizes = (1,) * piece.prepend_axis_num + piece.local_shape
    where = tuple(slice(at, at + n) for at, n in zip(piece.global_offset, sizes, strict=True))
    return whole[where].reshape(piece.local_shape)


def rate(step, is_matrix):
    return LR / (1 + 0.01 * step) * (1 if is_matrix else 2)


class Reference:
    def __init__(self, shapes, clip, decoupled):
        self.shapes, self.clip, self.steps = shapes, clip, 0
        self.weights = {key: drawn(key, shape, 0).clone() for key, (shape, _) in shapes.items()}
        groups = [
            {"params": [self.weights[key]], "weight_decay": DECAY * matrix, "matrix": matrix}
            for key, (_, matrix) in shapes.items()
        ]
        adam = torch.optim.AdamW if decoupled else torch.optim.Adam
        self.adam = adam(groups, betas=BETAS, eps=EPS)

    def step(self):
        self.steps += 1
        for key, weight in self.weights.items():
            weight.grad = drawn(key, self.shapes[key][0], self.steps).clone()
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self.clip or torch.inf)
        for group in self.adam.param_groups:
            group["lr"] = rate(self.steps, group["matrix"])
        self.adam.step()
        return norm.item()


def gpt(dtype, te_spec=False, frozen=(), edit=None, **options):
    config = tiny_config(
        **{"num_layers": 2, "num_attention_heads": 4} | options,
        **running_sizes("tensor_model", "pipeline_model", "expert_model", "expert_tensor"),
        ffn_hidden_size=20,
        add_bias_linear="num_moe_experts" not in options,
        params_dtype=dtype,
        pipeline_dtype=dtype,
    )
    learned = {"position_embedding_type": "learned_absolute"}
    model = tiny_gpt(config, 288, 8, te_spec, share_embeddings_and_output_weights=True, **learned)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not name.startswith(frozen))
    model.to(dtype)
    if edit:
        edit(model)
    return model


class Run:
    """`model` and `buckets` hold options for those, and the other keywords the optimizer's."""

    def __init__(self, dtype=torch.bfloat16, distributed=True, model=None, buckets=None, **options):
        self.model = gpt(dtype, **model or {})
        self.slices = {
            piece.data: piece
            for piece in self.model.sharded_state_dict().values()
            if isinstance(piece, ShardedTensor) and piece.data.requires_grad
        }
        assert set(self.slices) == {each for each in self.model.parameters() if each.requires_grad}
        for weight in self.slices:
            weight.data.copy_(self._drawn(weight, 0))
        buckets = {"grad_reduce_in_fp32": True} | (buckets or {})
        buckets = DistributedDataParallelConfig(use_distributed_optimizer=distributed, **buckets)
        self.ddp = DistributedDataParallel(self.model.config, buckets, self.model)
        self.config = OptimizerConfig(
            lr=LR,
            weight_decay=DECAY,
            adam_eps=EPS,
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            params_dtype=dtype,
            use_distributed_optimizer=distributed,
            initial_loss_scale=1024,
            hysteresis=1,
            **{"clip_grad": 4.0, "adam_beta2": BETAS[1]} | options,
        )
        self.optimizer = get_megatron_optimizer(self.config, [self.ddp])
        self.members = self.optimizer.chained_optimizers
        for group in self.optimizer.param_groups:  # Megatron's scheduler does this
            group["weight_decay"] = DECAY * group["wd_mult"]
        mine = {each.key: (each.global_shape, w.dim() > 1) for w, each in self.slices.items()}
        dist.all_gather_object(everyones := [None] * dist.get_world_size(), mine)
        shapes = {key: shape for found in everyones for key, shape in found.items()}
        decoupled = self.config.decoupled_weight_decay
        self.reference = Reference(shapes, self.config.clip_grad, decoupled)

    def _drawn(self, weight, step):
        piece = self.slices[weight]
        return part(drawn(piece.key, piece.global_shape, step), piece)

    def backward(self):
        """Leaves the next step's gradients as a finished reduction would."""
        step, scale = self.reference.steps + 1, self.optimizer.get_loss_scale().item()
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        for weight in self.slices:
            weight.main_grad.copy_(scale * self._drawn(weight, step))
        for group in self.optimizer.param_groups:
            group["lr"] = rate(step, is_matrix=group["wd_mult"])

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            updated, norm, _ = self.optimizer.step()
            if self.ddp.ddp_config.overlap_param_gather:
                self.ddp.start_param_sync(force_sync=True)
            assert updated
            torch.testing.assert_close(float(norm), self.reference.step(), rtol=1e-5, atol=0)
        self.assert_follows()
        return self

    def assert_follows(self):
        # A bf16 moment is off by up to 2 ** -8 more at each step, and a step is at most 2 * LR.
        steps, is_narrow = self.reference.steps, self.config.exp_avg_dtype == torch.bfloat16
        drift = 2e-6 + is_narrow * 2 * LR * 2**-8 * steps * min(steps, 10)
        for weight, piece in self.slices.items():
            wanted = part(self.reference.weights[piece.key], piece).flatten()
            rounding = torch.finfo(weight.dtype).eps
            found = weight.detach().flatten().cpu().double()
            torch.testing.assert_close(found, wanted, rtol=rounding, atol=drift)
            if (master := self.master_of(weight)) is not None:
                torch.testing.assert_close(master, wanted[self._held(weight)], rtol=0, atol=drift)

    def error(self):
        """The masters' distance from float64's."""
        errors = [
            master - part(self.reference.weights[piece.key], piece).flatten()[self._held(weight)]
            for weight, piece in self.slices.items()
            if (master := self.master_of(weight)) is not None
        ]
        return torch.cat(errors).norm().item()

    def master_of(self, weight):
        """This rank's part, in float64."""
        master = getattr(weight, "main_param", None)
        for member in self.members if master is None and weight.itemsize == 2 else ():
            if weight in getattr(member, "model_param_group_index_map", ()):
                group, place = member.model_param_group_index_map[weight]
                shard = member.optimizer.param_groups[group]["params"][place]
                master = member.optimizer.state[shard].get("master_param")
        if master is not None and master.dtype == torch.int16:
            upper = weight.detach().view(-1)[self._held(weight)].view(torch.int16)
            master = (upper.int() * 2**16 + master).view(torch.float32)
        return master if master is None else master.flatten().cpu().double()

    def _held(self, weight):
        for member in self.members:
            if weight in getattr(member, "model_param_gbuf_map", ()):
                held = member._get_model_param_range_map(weight)["param"]
                return slice(held.start, held.end)
        return slice(None)

    def state(self):
        """A copy of everything that a step may change."""
        found = [weight.detach() for weight in self.slices]
        for adam in (member.optimizer for member in self.members):
            for group in adam.param_groups:
                found.append(torch.tensor(group.get("step", 0)))
                for parameter in group["params"]:
                    found += [
                        parameter.detach(),
                        *dict(sorted(adam.state[parameter].items())).values(),
                    ]
        return [tensor.clone() for tensor in found]

    def _checkpoint(self, sharding, is_loading):
        model = self.model.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": sharding, "chained_optim_avoid_prefix": True}
        optimizer = self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer, "steps": self.reference.steps}

    def save(self, folder, sharding=None):
        """The sharding `torch` is Megatron's older format, which has files for each rank."""
        folder.mkdir(parents=True, exist_ok=True)
        if sharding != "torch":
            dist_checkpointing.save(self._checkpoint(sharding, False), str(folder))
        else:
            saved = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(saved | {"steps": self.reference.steps}, folder / f"{dist.get_rank()}.pt")
            if self.config.use_distributed_optimizer:
                self.optimizer.save_parameter_state(folder / "moments.pt")
        dist.barrier()

    def load(self, folder, sharding=None):
        if sharding != "torch":
            saved = dist_checkpointing.load(self._checkpoint(sharding, True), str(folder))
        else:
            saved = torch.load(folder / f"{dist.get_rank()}.pt", weights_only=False)
        self.model.load_state_dict(saved["model"], strict=False)
        self.optimizer.load_state_dict(saved["optimizer"])
        if sharding == "torch" and self.config.use_distributed_optimizer:
            self.optimizer.load_parameter_state(folder / "moments.pt")
        for _ in range(saved["steps"]):
            self.reference.step()
        return self
