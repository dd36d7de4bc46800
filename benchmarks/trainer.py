"""One GPTModel and its training step, which can switch between stock, the peers and us."""

from collections.abc import Callable
from typing import NamedTuple

import mega_adapt
import torch
from torch import Tensor

from benchmarks.rivals import Rival
from examples.train_gpt import build_model, gpt_config


class Sizes(NamedTuple):
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    vocabulary: int
    tokens: int
    row: int = 2048


MODELS = {
    "0.5B": Sizes(24, 896, 4864, 14, 2, 151936, 16384),
    "1.2B": Sizes(16, 2048, 8192, 32, 8, 128256, 8192),
}


class Setup(NamedTuple):
    disable: str = ""
    head_memory_mib: float | None = None  # the default
    loss: Rival | None = None  # in place of the model's own
    nan_check: bool = True
    accumulation_fusion: bool = False
    waits: bool = False  # the host, once, after backward


class Trainer:
    """One model serves every set-up, so that they share its weights and its memory."""

    def __init__(self, sizes: Sizes, setup: Setup) -> None:
        config = gpt_config(
            num_layers=sizes.layers,
            hidden_size=sizes.hidden,
            ffn_hidden_size=sizes.ffn,
            num_attention_heads=sizes.heads,
            num_query_groups=sizes.kv_heads,
        )
        self.model = build_model(config, sizes.vocabulary, sizes.row)
        rows = sizes.tokens // sizes.row
        self.tokens = torch.randint(sizes.vocabulary, (rows, sizes.row + 1), device="cuda")
        # Without Apex or Transformer Engine, Megatron's own optimizer runs unfused.
        self.weights = [weight.detach() for weight in self.model.parameters()]
        self.masters = [weight.float() for weight in self.weights]
        for master, weight in zip(self.masters, self.model.parameters(), strict=True):
            master.grad = weight.main_grad
        self.optimizer = torch.optim.AdamW(self.masters, lr=1e-5, fused=True)
        modules = list(self.model.modules())
        self.linears = [each for each in modules if hasattr(each, "gradient_accumulation_fusion")]
        (self.gpt,) = (
            each for each in modules if hasattr(type(each), "compute_language_model_loss")
        )
        self.switch(setup)

    def switch(self, setup: Setup) -> None:
        self.setup = setup
        mega_adapt.configure(disable=setup.disable, head_memory_mib=setup.head_memory_mib)
        for owner in self.model, *self.model.bucket_groups:
            owner.ddp_config.check_for_nan_in_grad = setup.nan_check
        for linear in self.linears:
            linear.gradient_accumulation_fusion = setup.accumulation_fusion
        # From 0.20, the model picks its loss when it is built, so its config cannot switch it.
        vars(self.gpt).pop("compute_language_model_loss", None)
        if setup.loss is not None:
            self.gpt.compute_language_model_loss = _as_model_loss(setup.loss)

    def backward(self) -> Tensor:
        self.model.zero_grad_buffer()
        loss = self.model(self.tokens[:, :-1], None, None, labels=self.tokens[:, 1:]).mean()
        loss.backward()
        self.model.finish_grad_sync()
        return loss.detach()

    def step(self) -> None:
        self.backward()
        if self.setup.waits:
            torch.cuda.synchronize()
        torch.nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        torch._foreach_copy_(self.weights, self.masters)

    def gradient(self) -> Tensor:
        return torch.cat([weight.main_grad.flatten() for weight in self.model.parameters()])


def _as_model_loss(rival: Rival) -> Callable[[Tensor, Tensor], Tensor]:
    """Labels and losses are [batch, sequence], and logits [sequence, batch, vocabulary]."""

    def model_loss(labels: Tensor, logits: Tensor) -> Tensor:
        labels = labels.T.contiguous()
        if rival.batch_axis:
            losses = rival.loss(logits, labels)
        else:
            losses = rival.loss(logits.flatten(0, 1), labels.flatten()).view_as(labels)
        return losses.T.contiguous()

    return model_loss
