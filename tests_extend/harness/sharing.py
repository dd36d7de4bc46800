"""Several ranks on one GPU. It does not import mega_adapt, so that a stock job can use it."""

import os

import torch


def share_a_gpu():
    """With fewer GPUs than ranks: NCCL lets them share one if it takes them for different hosts."""
    if torch.cuda.is_available() and torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
        device = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        os.environ["LOCAL_RANK"] = str(device)  # which Megatron's training loop takes for its GPU
