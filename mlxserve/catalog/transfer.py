"""Downloads one file so that it can be resumed, which huggingface_hub does not do across runs."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from mlxserve.catalog.local import file_bytes
from mlxserve.core.errors import UserError
from mlxserve.core.units import GIB, MIB, format_size

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = max(20, constants.HF_HUB_DOWNLOAD_TIMEOUT)
# One pause for each attempt in a row that brings nothing new.
_PAUSES_SECONDS = (1, 2, 4, 8, 16)
# The hub does not serve more than 50 GB in one response.
_REQUEST_BYTES = 16 * GIB
_HASH_CHUNK_BYTES = 4 * MIB
_SHA256_DIGITS = 64
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    size_bytes: int
    digest: str
    """The SHA-256 of a large file, or Git's SHA-1 of a small one."""


def is_intact(path: Path, file: RemoteFile, report: Callable[[int], None]) -> bool:
    """`report` is told how many bytes have been read."""
    if not path.is_file() or file_bytes(path) != file.size_bytes:
        return False
    is_large = len(file.digest) == _SHA256_DIGITS
    digest = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % file.size_bytes)
    with path.open("rb") as stream:
        while chunk := stream.read(_HASH_CHUNK_BYTES):
            digest.update(chunk)
            report(stream.tell())
    return digest.hexdigest() == file.digest


def fill(partial: Path, file: RemoteFile, report: Callable[[int], None]) -> None:
    """Appends to `partial` until it has the file's size. `report` is told how many bytes it has."""
    partial.touch()
    most_bytes, failures = file_bytes(partial), 0
    while file_bytes(partial) < file.size_bytes:
        cause = _attempt(partial, file, report)
        if file_bytes(partial) > most_bytes:
            most_bytes, failures = file_bytes(partial), 0
            continue
        if failures == len(_PAUSES_SECONDS):
            raise UserError(
                f"Downloading {file.name} stopped at {format_size(file_bytes(partial))} of "
                f"{format_size(file.size_bytes)} ({cause}). Check the network, then run the same command "
                "to resume."
            )
        logger.warning(
            "Downloading %s: %s. Trying again in %s s.", file.name, cause, _PAUSES_SECONDS[failures]
        )
        time.sleep(_PAUSES_SECONDS[failures])
        failures += 1


def _attempt(partial: Path, file: RemoteFile, report: Callable[[int], None]) -> str:
    """Returns why it ended, for the case that the file is still short."""
    start = file_bytes(partial)
    end = min(start + _REQUEST_BYTES, file.size_bytes) - 1
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end}", "Accept-Encoding": "identity"}
    try:
        # The client drops the token when a redirect leaves the hub's origin. Each attempt starts at the
        # hub, because the address that it redirects to expires.
        with hf.get_session().stream(
            "GET", file.url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                start = 0
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                return "the server sent the wrong range"
            _write(response, partial, start, file, report)
    except httpx2.TransportError as error:
        return "the server went silent" if isinstance(error, httpx2.TimeoutException) else "connection lost"
    except HfHubHTTPError as error:
        if error.response.status_code not in _PASSING_STATUSES:
            raise
        return f"the server answered {error.response.status_code}"
    return "the server sent too little"


def _write(
    response: httpx2.Response, partial: Path, start: int, file: RemoteFile, report: Callable[[int], None]
) -> None:
    # Checked before anything is overwritten: a sign-in page must not cost what has been downloaded.
    if response.headers.get("Content-Type", "").startswith("text/html"):
        raise UserError(
            f"The server sent an HTML page in place of {file.name}. Sign in to this network or check the "
            "proxy, then run the same command to resume."
        )
    with partial.open("r+b") as stream:
        stream.truncate(start)
        stream.seek(start)
        for chunk in response.iter_bytes():
            stream.write(chunk[: file.size_bytes - stream.tell()])
            stream.flush()
            report(stream.tell())
            if stream.tell() == file.size_bytes:
                break
        os.fsync(stream.fileno())
