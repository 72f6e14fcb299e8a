"""Model architectures, written once against the ops."""
