"""What a rank notes as it trains, and how the ranks' notes become steps of one unsplit model.

A stock job can use it, and still never import mega_adapt.
"""

import collections
import re
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils
from torch.utils._pytree import tree_map_only

from tests_extend.support.spec_models import local_name
from tests_extend.system_tests.parity.judge import Step
from tests_extend.system_tests.parity.model import Microbatch
from tests_extend.system_tests.parity.routing import Routing

_BY_ROWS = r"word_embeddings|output_layer|eh_proj|linear_(qkv|fc1|q_proj|\w+_up_proj)\.|lora_up"
_BY_COLUMNS = r"linear_(proj|fc2)\.weight"


class Part(NamedTuple):
    """A rank's share of a weight or of its gradient."""

    name: str
    index: int
    count: int
    values: np.ndarray


def unsplit_name(model, name):
    """The same under either layer spec, on any rank, and whatever the no-op layers."""
    name = name.replace(".to_wrap", "").replace("adapter.linear_in.weight", "weight_down")
    config, name = model.config, local_name(name).replace("adapter.linear_out.weight", "lora_up")
    if found := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name):
        index = model.decoder.layers[int(found[1])].layer_number - 1
        skipped = sum(other < index for other in getattr(config, "noop_layers", None) or ())
        name = f"layers.{index - skipped}.{found[2]}"
    if found := re.fullmatch(r"(.*)\.local_experts\.(\d+)\.(.*)", name):
        each = config.num_moe_experts // config.expert_model_parallel_size
        expert = parallel_state.get_expert_model_parallel_rank() * each + int(found[2])
        name = f"{found[1]}.{expert}.{found[3]}"
    if name == "output_layer.weight" and model.share_embeddings_and_output_weights:
        return "embedding.word_embeddings.weight"
    name = name.replace("mtp.layers.0.", "mtp.")
    return re.sub(r"^mtp\.(mtp_model|transformer)_layer", "mtp.layer", name)


def _is_idle(model, name):
    """A stage that has a tied embedding for MTP's sake also gets a head, which nothing reads."""
    tied = model.share_embeddings_and_output_weights
    return name == "output_layer.weight" and tied and model.mtp_process


def place_of(config, name, weight):
    """Which of how many tensor-parallel parts this rank has."""
    if ".experts." in name:
        group = parallel_state.get_expert_tensor_parallel_group()
    else:
        group = parallel_state.get_tensor_model_parallel_group()
    split = re.search(f"{_BY_ROWS}|{_BY_COLUMNS}", name)
    if "q_down_proj" in name:  # one layer spec splits these, and the other does not
        split = len(weight) < config.q_lora_rank
    elif "kv_down_proj" in name:
        split = len(weight) < config.kv_lora_rank + config.qk_pos_emb_head_dim
    return (dist.get_rank(group), dist.get_world_size(group)) if split else (0, 1)


def _array(tensor):
    """A tensor would travel as a handle to its rank's memory."""
    with torch.no_grad():
        return tensor.float().detach().cpu().numpy().copy()


class Recorder:
    """Make it once the chunks have their weights, and train inside `routing.watching`."""

    def __init__(self, chunks):
        self.config = chunks[0].config
        self.names = {
            weight: unsplit_name(chunk, name)
            for chunk in chunks
            for name, weight in chunk.named_parameters()
            if not _is_idle(chunk, name)
        }
        self.steps, self.routing = [], Routing()

    def start_a_step(self):
        self.steps.append({"batches": {}, "experts": [], "losses": []})

    def note_a_pass(self, chunk, number, batch, places, output):
        """`places` says which of the microbatch's tokens this rank had, as [rows, length]."""
        step, key = self.steps[-1], (parallel_state.get_data_parallel_rank(), number)
        step["batches"][key] = [each.numpy() for each in batch]
        if chunk.post_process:
            step["losses"].append((key, places.flatten().numpy(), _array(output).flatten()))
        routed = places.T.flatten()
        if self.config.sequence_parallel:
            parts = routed.chunk(self.config.tensor_model_parallel_size)
            routed = parts[parallel_state.get_tensor_model_parallel_rank()]
        for router in chunk.modules():
            if router in self.routing.masks:
                layer = self.names[router.weight].removesuffix(".router.weight")
                step["experts"].append(
                    (key, layer, routed.numpy(), _array(self.routing.masks[router]))
                )

    def note_the_gradients(self, buffers, loss_scale=1, others=()):
        """Also the weights, which an overlapped gather has completed only by now.

        `others` are the names, weights and gradients of what the optimizer does not train.
        """
        step = self.steps[-1]
        step["weights"] = self.weights() + [self._part(name, it) for name, it, _ in others]
        gradients = [*self._reduced(buffers), *((name, it) for name, _, it in others)]
        step["gradients"] = [self._part(name, it.float() / loss_scale) for name, it in gradients]

    def note_the_update(self, norm):
        config, logged = self.config, {}
        if config.num_moe_experts:
            layers = {"num_layers": config.num_layers, "mtp_num_layers": config.mtp_num_layers}
            moe_utils.track_moe_metrics(1, 0, None, total_loss_dict=logged, **layers)
        self.steps[-1]["logged"] = {name: float(value) for name, value in logged.items()}
        self.steps[-1]["norm"] = float(norm or 0)

    def notes(self):
        """Call it once the last update is gathered."""
        return self.steps, self.weights()

    def weights(self):
        return [self._part(name, weight) for weight, name in self.names.items()]

    def _part(self, name, tensor):
        return Part(name, *place_of(self.config, name, tensor), _array(tensor))

    def _reduced(self, buffers):
        for buffer in buffers:
            whole, group = buffer.grad_data.to(torch.float32, copy=True), buffer.data_parallel_group
            if buffer.ddp_config.use_distributed_optimizer:  # a rank has its part of each bucket
                for bucket in buffer.buckets:
                    parts = whole.narrow(0, bucket.offset, len(bucket.grad_data)).chunk(
                        group.size()
                    )
                    dist.all_gather(list(parts), parts[group.rank()].clone(), group=group)
            for weight, (start, end, _) in buffer.param_index_map.items():
                if weight in self.names:
                    yield self.names[weight], whole[start:end].view(weight.shape)


def unsplit(notes, gated):
    """The steps of a run, from each rank's `Recorder.notes()`."""
    notes = tree_map_only(np.ndarray, torch.from_numpy, notes)
    steps = list(zip(*(steps for steps, _ in notes), strict=True))
    weights = [_copies([rank["weights"] for rank in ranks], gated) for ranks in steps]
    weights.append(_copies([last for _, last in notes], gated))
    return [_step(ranks, *weights[index : index + 2], gated) for index, ranks in enumerate(steps)]


def _step(ranks, weights, updated, gated):
    batches = {key: Microbatch(*it) for rank in ranks for key, it in rank["batches"].items()}
    keys, length = sorted(batches), len(next(iter(batches.values())).tokens)
    experts = {key: {} for key in keys}
    for key, layer, places, chosen in (each for rank in ranks for each in rank["experts"]):
        whole = experts[key].setdefault(
            layer, torch.zeros(length, chosen.size(1), dtype=torch.bool)
        )
        whole[places] = chosen.bool()
    losses = collections.defaultdict(list)  # every tensor-parallel rank has a copy
    for key, places, values in (each for rank in ranks for each in rank["losses"]):
        for place, value in zip(places.tolist(), values.tolist(), strict=True):
            losses[key, place].append(value)
    return Step(
        batches=[batches[key] for key in keys],
        experts=[experts[key] for key in keys],
        weights=weights,
        losses=torch.tensor([losses[key, place] for key in keys for place in range(length)]).T,
        logged={
            name: torch.tensor([rank["logged"][name] for rank in ranks])
            for name in ranks[0]["logged"]
        },
        replicas=len({replica for replica, _ in keys}),
        gradients=_copies([rank["gradients"] for rank in ranks], gated),
        norm=torch.tensor([rank["norm"] for rank in ranks]),
        updated=updated,
    )


def _copies(ranks, gated):
    """Each tensor whole, with a first dimension for the copies that the ranks hold of it."""
    found, wholes = {}, {}
    for part in (part for rank in ranks for part in rank):
        found.setdefault(part.name, [[] for _ in range(part.count)])[part.index].append(part.values)
    for name, parts in found.items():
        parts = [torch.stack(copies) for copies in parts]
        if (
            gated and "linear_fc1" in name and "weight_down" not in name
        ):  # each rank has its share of both halves
            parts = [part.chunk(2, 1)[half] for half in (0, 1) for part in parts]
        wholes[name] = torch.cat(parts, 2 if re.search(_BY_COLUMNS, name) else 1)
    return wholes
