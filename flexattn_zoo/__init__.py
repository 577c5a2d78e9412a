"""Write an attention variant once; run it on a laptop, on a GPU and inside Megatron."""
