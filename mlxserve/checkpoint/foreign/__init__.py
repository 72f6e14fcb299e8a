"""Models that our own decoder lacks and mlx-lm has, as far as they can be known without MLX."""
