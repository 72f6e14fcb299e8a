"""Decides whether a failed request to the hub is tried again, and after how long."""

import logging
import math
import threading
import time
from datetime import MAXYEAR
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from socksio import SOCKSError

from mlxserve.core.errors import UserError

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = max(20, constants.HF_HUB_DOWNLOAD_TIMEOUT)
# httpx2 lets the second through when a SOCKS proxy hangs up, or is no SOCKS proxy.
CONNECTION_ERRORS = (httpx2.TransportError, SOCKSError)
# One pause for each attempt in a row that brings nothing new. Together they outlast a change of Wi-Fi.
_PAUSES_SECONDS = (1, 2, 4, 8, 16, 30, 30)
# The hub counts requests in windows of five minutes, so this waits out two.
_RATE_LIMIT_WAIT_SECONDS = 600
_SHORTEST_SLEEP_SECONDS = 5
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class CancelledError(Exception):
    """Ends a download thread, after Ctrl-C or a failure in another."""


def is_passing(response: httpx2.Response) -> bool:
    """Tells whether the same request may succeed later."""
    # The storage hosts answer 403 when their signed address has expired, and sometimes for no reason.
    is_from_storage = bool(response.history) and "X-Error-Code" not in response.headers
    status = response.status_code
    return status in _PASSING_STATUSES or (status == HTTPStatus.FORBIDDEN and is_from_storage)


def connection_problem(error: Exception) -> str:
    if isinstance(error, httpx2.ProxyError | SOCKSError):
        return f"the proxy failed: {error}".rstrip(".")
    if isinstance(error, httpx2.ConnectError):
        return f"no connection: {error}"
    return "the server went silent" if isinstance(error, httpx2.TimeoutException) else "connection lost"


class Retries:
    """Counts the failures in a row of one file or listing. `subject` begins its log lines."""

    def __init__(self, subject: str, cancelled: threading.Event | None = None) -> None:
        self._subject = subject
        self._cancelled = cancelled or threading.Event()
        self.reset()

    def reset(self) -> None:
        self._failures = 0
        self._limited_seconds = 0
        self._slept_seconds = _seconds_asleep()

    def pause(self, cause: str, response: httpx2.Response | None = None) -> bool:
        """Waits for the next attempt. Returns False if there shall be none."""
        if self._cancelled.is_set():
            raise CancelledError
        # A sleep kills every connection, and a laptop wakes many times without a network.
        if _seconds_asleep() > self._slept_seconds + _SHORTEST_SLEEP_SECONDS:
            self.reset()
        if response is not None and response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            seconds = self._rate_limit_pause(_asked_seconds(response))
        elif self._failures == len(_PAUSES_SECONDS):
            return False
        else:
            seconds = _PAUSES_SECONDS[self._failures]
            logger.warning("%s: %s. Trying again in %s s.", self._subject, cause, seconds)
        self._failures += 1
        self._wait(seconds)
        return True

    def _rate_limit_pause(self, asked_seconds: int | None) -> int:
        advice = "" if hf.get_token() else " Setting HF_TOKEN raises the limit."
        if self._failures < len(_PAUSES_SECONDS):
            seconds = max(asked_seconds or 0, _PAUSES_SECONDS[self._failures])
            self._limited_seconds += seconds
            if self._limited_seconds <= _RATE_LIMIT_WAIT_SECONDS:
                logger.warning(
                    "%s: Hugging Face's rate limit is reached. Waiting %s s.%s",
                    self._subject,
                    seconds,
                    advice,
                )
                return seconds
        when = f"in {math.ceil(asked_seconds / 60)} min" if asked_seconds else "later"
        raise UserError(
            f"{self._subject} stopped at Hugging Face's rate limit. Run the same command {when} to resume."
            + advice
        )

    def _wait(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise CancelledError


def _seconds_asleep() -> float:
    """Returns a figure that grows by the length of each sleep, in which only the wall clock runs."""
    return time.time() - time.monotonic()


def _asked_seconds(response: httpx2.Response) -> int | None:
    """Returns how long a 429 asks us to wait, by whichever of its two headers asks for longer."""
    asked = []
    # Every answer has a RateLimit header, which is the cause only once no request remains.
    if (limit := parse_ratelimit_headers(response.headers)) and limit.remaining == 0:
        asked.append(limit.reset_in_seconds + 1)  # it is rounded down
    retry_after = response.headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        asked.append(int(retry_after))
    elif (date := parsedate_tz(retry_after)) and date[0] <= MAXYEAR:
        asked.append(max(0, math.ceil(mktime_tz(date) - time.time())))
    return max(asked, default=None)
