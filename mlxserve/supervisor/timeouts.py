"""Sets how long the supervisor waits for each thing, and how many sequences it holds."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    """The supervisor's time limits and the size of its queue."""

    unhealthy_seconds: float = 10
    """This and the next two are the least times without a step. They grow for an engine with slow steps."""
    frozen_seconds: float = 20
    """An engine is killed after this long, if it runs on the CPU and leaves a free processor unused."""
    spinning_seconds: float = 60
    """Any other engine is killed after this long."""
    dead_seconds: float = 300
    """The most that any of them grows to, and how long a load may report nothing."""
    ping_seconds: float = 5
    """How often an idle engine must answer."""
    resume_seconds: float = 20
    """How long requests wait for a restart, beyond twice the time that the last load took."""
    rank_loss_seconds: float = 25
    """With several ranks, the most that they wait from the last step on, or on a GPU from the loss on."""
    first_delay_seconds: float = 1
    """The delay before the second restart in a row. It then doubles."""
    longest_delay_seconds: float = 60
    stable_seconds: float = 60
    """An engine that lives this long, or finishes a request, ends a row of failures."""
    unread_seconds: float = 600
    """How long a reply is kept for a client that does not read."""
    idle_seconds: float = math.inf
    """How long a model that loads on demand stays without a request."""
    awake_seconds: float = 120
    """How long after a request or a load the Mac is still kept awake, since agents pause between turns."""
    max_open_sequences: int = 4096
