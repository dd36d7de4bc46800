"""Which pipeline stage gets which layers. Plain numbers: no torch and no Megatron."""
