"""Converts between text and tokens: prompts on the way in, and thinking, answers and calls on the way out."""
