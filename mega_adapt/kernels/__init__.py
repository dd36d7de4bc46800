"""Triton kernels, each with a torch twin for the CPU. No autograd and no process groups here."""
