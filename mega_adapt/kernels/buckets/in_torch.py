"""The bucket kernels in torch, for CPU tensors. See `bucket_triton` for what they compute."""

import torch


def scale_and_square(gradient: torch.Tensor, scale: float | None) -> torch.Tensor:
    squares = gradient.float().square().sum().view(1)
    if scale is not None:
        gradient.mul_(scale)
    return squares


def sum_rows(rows: torch.Tensor, out: torch.Tensor) -> None:
    out.view(-1).copy_(rows.sum(0, dtype=torch.float32))
