"""One of the experts' linear layers in fp8, behind the names of its 16-bit kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...kernels.activation.options import Activation
from ...kernels.fp8.options import Casts, Source
from ...kernels.gemm.low_rank import LowRank
from ...kernels.moe.options import Matrices, Sorting
from .._device import kernels_for
from .._fp8 import Recipe, WeightCasts


class Fp8Layer:
    """For one call, forward and backward. Each expert's rows and matrix have their own scales."""

    def __init__(self, recipe: Recipe, matrices: Sequence[Tensor], owner: Tensor) -> None:
        self._recipe, self._weights = recipe, WeightCasts(matrices, recipe.forward, owner)
        self._trains = any(each.requires_grad for each in matrices)
        self._kernels = kernels_for("fp8", owner)
        self._gradient: Casts | None = None

    def grouped_gemm(
        self,
        x: Tensor,
        sorting: Sorting,
        matrices: Sequence[Tensor],
        transposed: bool,
        term: LowRank | None = None,
        gathers: bool = False,
        biases: Tensor | None = None,
    ) -> Tensor:
        """It is `transposed` in forward, and otherwise x is a gradient."""
        source = Source(x, sorting=sorting, gathers=gathers)
        if transposed:
            rows = self._kernels.cast(source, self._recipe.forward, True, False).rowwise
        else:
            rows = self._cast_gradient(source).rowwise
        casts = self._weights.of(matrices)
        weights = casts.rowwise if transposed else casts.columnwise
        out = x.new_empty(len(sorting.slot_of_row), matrices[0].size(0 if transposed else 1))
        self._kernels.grouped_gemm(rows, weights, sorting, transposed, biases, out)
        if term is not None:
            out += kernels_for("moe", x).grouped_gemm(term.rows, sorting, term.factors, True)
        return out

    def gathered_gemm(
        self, x: Tensor, sorting: Sorting, matrices: Any, transposed: bool, term: Any
    ) -> Tensor:
        return self.grouped_gemm(x, sorting, matrices, transposed, term, gathers=True)

    def gemm_and_activation(
        self,
        tokens: Tensor,
        weights: Tensor,
        sorting: Sorting,
        matrices: Sequence[Tensor],
        biases: Tensor | None,
        activation: Activation,
        keep_preact: bool,
        term: LowRank | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        preact = self.grouped_gemm(tokens, sorting, matrices, True, term, True, biases)
        postact = kernels_for("moe", tokens).weighted_activation(
            preact, weights, sorting, activation
        )
        return postact, preact if keep_preact else None

    def weight_gradients(
        self,
        tokens: Tensor,
        rows: Tensor,
        sorting: Sorting,
        transposed: bool,
        totals: Matrices,
        add: bool,
    ) -> None:
        """If it is `transposed`, the rows are the gradient, and otherwise the tokens."""
        sources = Source(tokens, sorting=sorting, gathers=True), Source(rows, sorting=sorting)
        gradient = self._cast_gradient(sources[transposed]).columnwise
        inputs = self._kernels.cast(sources[not transposed], self._recipe.forward, False, True)
        self._kernels.weight_gradients(gradient, inputs.columnwise, sorting, totals, add)

    def finish(self) -> None:
        """After a backward pass, whose GEMMs have shared one cast of the gradient."""
        self._gradient = None

    def _cast_gradient(self, source: Source) -> Casts:
        if self._gradient is None:
            self._gradient = self._kernels.cast(source, self._recipe.backward, True, self._trains)
        return self._gradient
