"""Several ranks as one engine. Rank 0 schedules and samples, and the others run their share of each step."""
