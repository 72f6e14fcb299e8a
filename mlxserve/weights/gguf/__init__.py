"""A GGUF file's tensors, converted to MLX's format."""
