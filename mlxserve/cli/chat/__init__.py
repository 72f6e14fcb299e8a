"""The terminal chat, a client of the endpoint."""
