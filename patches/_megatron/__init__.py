"""What several features need to know about Megatron."""
