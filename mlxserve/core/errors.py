"""Defines the failures that a user can act on. Their text names cause and remedy, and is shown as it is."""


class UserError(Exception):
    """A command cannot go on. Printed as one message, with no traceback."""


class GaveUpError(UserError):
    """The server ends on purpose, and starting it again unchanged would do harm."""


class EngineUnavailableError(Exception):
    """The engine cannot serve a request now: it is loading, restarting, overloaded or stopping."""


class RequestFailedError(Exception):
    """The engine gave up on one request."""
