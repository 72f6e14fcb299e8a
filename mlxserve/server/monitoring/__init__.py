"""Reports what the server does, in the log, /status and /metrics."""
