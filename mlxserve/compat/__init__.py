"""Models that our own decoder lacks, on mlx-lm's classes: loading them, and moving their caches about."""
