"""The head's GEMM with the loss in its epilogue, so that no logit is read from memory."""
