"""A GGUF file's header, config and tokenizer."""
