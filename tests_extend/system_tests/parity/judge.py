"""How far a run is from float64, and how far it may be. It imports neither Megatron nor us.

Each step is judged from that step's own weights and choices of experts, and each update from that
step's own gradients, so errors do not compound. docs/verify.md gives the reasons for the bounds.
"""

import collections
import dataclasses
import math
from typing import NamedTuple

import torch

from tests_extend.system_tests.parity.model import Architecture, Model

LOSS, LOGGED, GRADIENT, NORM, UPDATE = "loss", "logged", "gradient", "norm", "update"


class Step(NamedTuple):
    """A step of a run. Its results have a first dimension for the copies that ranks hold."""

    batches: list  # of all data-parallel replicas
    experts: list  # for each of those, a [tokens, experts] mask by layer
    replicas: int
    weights: dict
    losses: torch.Tensor  # of each token
    logged: dict  # the routers' losses
    gradients: dict
    norm: torch.Tensor
    updated: dict  # the weights after the step


class Errors:
    """For each (kind, name), the norms over all steps of the error and of the true value."""

    def __init__(self):
        self._squares = collections.defaultdict(lambda: [0.0, 0.0])
        self.misrouting = 0.0  # by how much a better expert was passed over, in largest logits

    def add(self, kind, name, gaps, true):
        """`gaps` has a row for each copy, and the worst counts."""
        squares = self._squares[kind, name]
        squares[0] += float(gaps.square().reshape(len(gaps), -1).sum(1).max())
        squares[1] += float(true.square().sum())

    def __iter__(self):
        return iter(self._squares)

    def error(self, key):
        return math.sqrt(self._squares[key][0])

    def size(self, key):
        return math.sqrt(self._squares[key][1])

    def whole_error(self, kind):
        return math.hypot(*(self.error(key) for key in self if key[0] == kind))

    def whole_share(self, kind):
        size = math.hypot(*(self.size(key) for key in self if key[0] == kind))
        return self.whole_error(kind) / size


@dataclasses.dataclass(frozen=True)
class Judge:
    architecture: Architecture
    dtype: torch.dtype
    adam: dict  # lr, adam_eps, weight_decay and clip_grad
    model_class: type = Model
    loss_scale: float = 1

    def errors(self, steps, of_the_plain_model=False):
        """Those of the run, or those of our model in the run's type, on the same steps."""
        errors = Errors()
        for step in steps:
            losses, logged, gradients, misrouting = self._compute(step, torch.float64)
            errors.misrouting = max(errors.misrouting, misrouting)
            found = step.losses, step.logged, step.gradients
            if of_the_plain_model:
                found = self._compute(step, self.dtype)
            errors.add(LOSS, "of each token", found[0] - losses, losses)
            for name, true in logged.items():
                errors.add(LOGGED, name, found[1][name] - true, true)
            for name, true in gradients.items():
                errors.add(GRADIENT, name, found[2][name] - true, true)
        return errors

    def _compute(self, step, dtype):
        weights = {name: copies[0].to(dtype, copy=True) for name, copies in step.weights.items()}
        trained = [weights[name].requires_grad_() for name in step.gradients]
        gradients = [torch.zeros(1, *weight.shape, dtype=torch.float64) for weight in trained]
        counted = sum(batch.mask.sum() for batch in step.batches).item()
        losses, logged, misrouting = [], collections.Counter(), 0.0
        for batch, experts in zip(step.batches, step.experts, strict=True):
            model = self.model_class(self.architecture, weights, batch, experts)
            each, mean, routers = model.losses()
            if self.architecture.calculate_per_token_loss:  # routers see masked tokens too
                loss = (mean * batch.mask.sum() + routers * len(batch.mask)) / counted
            else:
                loss = (mean + routers) / len(step.batches)
            parts = torch.autograd.grad(loss * self.loss_scale, trained, materialize_grads=True)
            for gradient, part in zip(gradients, parts, strict=True):
                gradient += part.double() / self.loss_scale
            losses.append(each.detach().double())
            # Megatron logs a sum over the microbatches, and a mean over layers and replicas.
            for name, layers in model.router_losses.items():
                logged[name] += torch.stack(layers).mean().item() / step.replicas
            for layer, logits in model.router_logits.items():
                misrouting = max(misrouting, self._misrouting(logits.detach(), experts[layer]))
        logged = {name: torch.tensor([it], dtype=torch.float64) for name, it in logged.items()}
        gradients = dict(zip(step.gradients, gradients, strict=True))
        return torch.cat(losses)[None], logged, gradients, misrouting

    def _misrouting(self, logits, chosen):
        if (chosen.sum(1) != self.architecture.moe_router_topk).any():
            return math.inf
        worst_taken = logits.masked_fill(~chosen, math.inf).amin(1)
        best_left = logits.masked_fill(chosen, -math.inf).amax(1)
        return float((best_left - worst_taken).max() / logits.abs().max())

    def _add_the_optimizers(self, errors, steps):
        """The norm, clipping and AdamW in float64. A weight without a gradient must not move."""
        start = {name: steps[0].weights[name][0].double() for name in steps[-1].updated}
        masters = {name: weight.clone() for name, weight in start.items()}
        trained = [name for name in masters if name in steps[0].gradients]
        rate, epsilon, decay, limit = map(
            self.adam.get, ("lr", "adam_eps", "weight_decay", "clip_grad")
        )
        moments = dict.fromkeys(trained, (0, 0))
        for count, step in enumerate(steps, 1):
            gradients = {name: step.gradients[name][0].double() for name in trained}
            norm = torch.stack([each.norm() for each in gradients.values()]).norm()
            if limit or step.norm.any():  # without clipping, an optimizer may leave it out
                errors.add(NORM, "of the gradient", step.norm.double() - norm, norm)
            for name, gradient in gradients.items():
                gradient = gradient * min(1, limit / (norm + 1e-6)) if limit else gradient
                mean, square = moments[name]
                mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
                moments[name] = mean, square
                spread = (square / (1 - 0.999**count)).sqrt() + epsilon
                masters[name] -= rate * (mean / (1 - 0.9**count) / spread + decay * masters[name])
            for name, master in masters.items():
                # Its fp32 copy is rounded twice in a step, and then once to the model's type.
                rounding = (2 * count * _unit(torch.float32) + _unit(self.dtype)) * master.abs()
                rounding += _unit(self.dtype) * torch.finfo(self.dtype).smallest_normal
                gaps = (step.updated[name] - master).abs() - rounding * (name in trained)
                errors.add(UPDATE, name, gaps.clamp(min=0), master - start[name])

    def shares_of_the_bounds(self, steps, stocks_steps=None, coarser=False):
        """Each figure's error over its bound, and the name of the yardstick.

        A `coarser` run keeps some numbers in fewer bits than the plain model can, as fp8 does.
        """
        ours, fp32 = self.errors(steps), _fp32_bound(steps[0])
        self._add_the_optimizers(ours, steps)
        bounds = {key: fp32 * ours.size(key) for key in ours}
        routing, called = 2 * fp32, "the arithmetic of fp32"
        if self.dtype != torch.float32:
            yardstick, called = self._yardstick(steps, stocks_steps, coarser)
            for key in ours:
                if key[0] in (LOSS, LOGGED, GRADIENT):
                    bounds[key] = 2 * self._usual_share(yardstick, key) * ours.size(key)
                elif key[0] == UPDATE and coarser:
                    bounds[key] += 2 * yardstick.whole_error(UPDATE)
            routing = 4 * yardstick.whole_share(GRADIENT)
        shares = {key: _share(ours.error(key), bounds[key]) for key in ours}
        return shares | {("routing", "of any token"): ours.misrouting / routing}, called

    def _yardstick(self, steps, stocks_steps, coarser):
        stock = stocks_steps and self.errors(stocks_steps)
        if coarser:
            self._add_the_optimizers(stock, stocks_steps)
            return stock, f"stock, whose gradient is off by {stock.whole_share(GRADIENT):.1%}"
        plain = self.errors(steps, of_the_plain_model=True)
        for key in plain if stock else ():
            if not stock.error(key) <= 4 * self._usual_share(plain, key) * stock.size(key):
                return plain, f"the plain model, as stock is wrong in the {' '.join(key)}"
        best, called = (stock, "stock") if stock else (plain, "the plain model")
        return best, f"{called}, whose gradient is off by {best.whole_share(GRADIENT):.1%}"

    def _usual_share(self, errors, key):
        """A relative error, with a floor, since that of a few numbers can be near zero by luck."""
        floor = _unit(self.dtype) / 2 if key[0] == LOGGED else errors.whole_share(key[0])
        return max(errors.error(key) / (errors.size(key) or math.inf), floor)


def _unit(dtype):
    """The most by which one rounding changes a number, relative to it."""
    return torch.finfo(dtype).eps / 2


def _share(error, bound):
    assert math.isfinite(bound), "the yardstick overflowed"
    return error / bound if bound else math.inf if error else 0.0


def _fp32_bound(step):
    """A chain of n roundings errs by less than 10 sqrt(n) units, all but surely.

    A product rounds once for each of its terms. A gradient's chain goes forward and back through
    each matrix, of which only one expert's count, and then sums over the tokens.
    """
    lengths = [
        sum(copies.shape[1:])
        for name, copies in step.weights.items()
        if copies.dim() == 3 and (".experts." not in name or ".experts.0." in name)
    ]
    return 10 * math.sqrt(sum(lengths) + step.losses.size(1)) * _unit(torch.float32)


def report(shares, yardstick):
    """Prints the largest shares of each kind, and returns a line for each figure out of bounds."""
    print(f"Errors against float64 as shares of their bounds, which come from {yardstick}:")
    for kind in dict.fromkeys(kind for kind, _ in shares):
        keys = sorted((key for key in shares if key[0] == kind), key=shares.get, reverse=True)
        print(f"  {kind}:", ", ".join(f"{shares[key]:.3f} {key[1]}" for key in keys[:3]))
    return [f"{' '.join(key)}: {share:.3g}" for key, share in shares.items() if not share <= 1]
