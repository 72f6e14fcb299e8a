"""The terminal chat is a client of the endpoint."""
