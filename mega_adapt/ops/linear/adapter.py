"""One call of a linear layer's adapter. Its wide product is a part of the layer's own GEMM."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.gemm.low_rank import LowRank
from .._collectives import gather_tokens, scatter_tokens
from .._device import kernels_for
from .._dropout import Dropout
from .delivery import deliver
from .description import Adapter, Linear
from .wgrad import add_weight_gradient, weight_gradient


def why_two_passes(x: Tensor, layer: Linear) -> str | None:
    """Why, on a GPU, torch writes the adapter's product and the layer's GEMM then adds to it."""
    if layer.adapter is None or not x.is_cuda:
        return None
    return kernels_for("linear", x).why_unserved(layer.weight, layer.adapter.up.size(1))


class AdapterCall:
    def __init__(self, layer: Linear, adapter: Adapter) -> None:
        self.layer, self.adapter, self.dropout = layer, adapter, Dropout(adapter.dropout)
        self.shared = {"column": 0, "row": 1, None: None}[layer.parallel_mode]
        self.factors = [adapter.down, adapter.up]
        if adapter.sharing == "sharded" and self.shared is not None:
            self.factors[self.shared] = gather_tokens(self.factors[self.shared], layer.group)[0]

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
        """Gives the narrow product, which is all that backward needs besides x."""
        narrow = self.narrow(x)
        kernels_for("linear", x).gemm(x, weight, LowRank(narrow, self.factors[1]), bias, out)
        return narrow

    def narrow(self, x: Tensor) -> Tensor:
        return self._scaled(self.dropout(x), self.factors[0].t())

    def narrow_gradient(self, dy: Tensor) -> Tensor:
        return self._scaled(dy, self.factors[1])

    def input_gradient(self, dy: Tensor, weight: Tensor, d_narrow: Tensor) -> Tensor:
        down = self.factors[0]
        if self.adapter.dropout or torch.is_grad_enabled():
            return self.dropout(d_narrow @ down).addmm_(dy, weight)
        dx = dy.new_empty(len(dy), weight.size(1))
        kernels_for("linear", dy).gemm(dy, weight.t(), LowRank(d_narrow, down.t()), None, dx)
        return dx

    def factor_gradient(self, index: int, inputs: Tensor, upstream: Tensor) -> Tensor | None:
        """What autograd gets for `down`, which is 0, or for `up`."""
        if torch.is_grad_enabled():
            return upstream.t() @ inputs
        summed = None
        if index == self.shared and self.adapter.sharing:
            summed = weight_gradient(inputs, upstream)
            if self.adapter.sharing == "sharded":
                summed = scatter_tokens(summed, self.layer.group)[0]
            else:
                dist.all_reduce(summed, group=self.layer.group)

        def compute(totals: Any, add: bool) -> None:
            if summed is not None:
                (totals[0].add_ if add else totals[0].copy_)(summed)
            elif add:
                add_weight_gradient(inputs, upstream, totals[0])
            else:
                torch.mm(upstream.t(), inputs, out=totals[0])

        weights: Any = self.adapter[index : index + 1]
        return deliver(weights, [True], self.layer.accumulation_fusion, compute)[0]

    def _scaled(self, wide: Tensor, factor: Tensor) -> Tensor:
        unread = wide.new_empty(len(wide), factor.size(1))
        return unread.addmm_(wide, factor, beta=0, alpha=self.adapter.scale)
