"""Reads what a checkpoint says about text: its tokenizer, template, sampling and pooling."""
