"""What a model may call, in three implementations: mlx, metal and cpu."""
