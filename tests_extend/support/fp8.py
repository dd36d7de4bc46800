"""fp8 in float64, from the recipes' definitions. It shares no code with our kernels or twins."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(matrix, scaling, square=False):
    """What a GEMM that sums along the rows sees of this matrix."""
    matrix, largest = matrix.detach().float(), torch.finfo(scaling.dtype).max
    result, whole = matrix.double(), max(*matrix.shape, 1)
    height, width = (128 if square else 1, 128) if scaling.by_block else (whole, whole)
    for left in range(0, matrix.size(1) if len(matrix) else 0, width):
        for top in range(0, len(matrix), height) if height > 1 else [0]:
            place = slice(top, top + height if height > 1 else None), slice(left, left + width)
            size = matrix[place].abs().where(~matrix[place].isnan(), 0)
            amax = size.amax() if height > 1 else size.amax(1, keepdim=True)
            scale = (largest / amax.double()).clamp(max=torch.finfo().max).float()
            scale = scale.where((amax != 0) & amax.isfinite(), 1)
            if scaling.power_of_two:
                scale = torch.ldexp(torch.full_like(scale, 0.5).double(), scale.frexp()[1]).float()
            values = (matrix[place] * scale).clamp(-largest, largest).to(scaling.dtype)
            result[place] = values.double() * (1 / scale.double()).float()
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.given = x.detach(), weight.detach(), recipe
        return rounded(x, recipe.forward) @ rounded(weight, recipe.forward, True).t()

    @staticmethod
    def backward(ctx, dy):
        x, weight, (forward, backward) = ctx.given
        dx = rounded(dy, backward) @ rounded(weight, forward, True)
        return dx, rounded(dy.t(), backward) @ rounded(x.t(), forward).t(), None


def linear(x, weight, recipe):
    """In float64, but for the rounding of its three GEMMs' operands. With no recipe, for none."""
    if recipe is None:
        return x @ weight.t()
    return _Linear.apply(x.flatten(0, -2), weight, recipe).unflatten(0, x.shape[:-1])


def distance(found, wanted):
    return ((found.double() - wanted).norm() / wanted.norm()).item()
