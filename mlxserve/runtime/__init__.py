"""The engine process: device, runner and sampler."""
