"""Downloads one file so that it can be resumed, which huggingface_hub does not do across runs."""

import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import httpx2
import huggingface_hub as hf
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from mlxserve.catalog.local import file_bytes
from mlxserve.catalog.retries import (
    CONNECTION_ERRORS,
    TIMEOUT_SECONDS,
    CancelledError,
    Retries,
    connection_problem,
    is_passing,
)
from mlxserve.core.errors import UserError
from mlxserve.core.units import GIB, MIB, format_size

# The hub does not serve more than 50 GB in one response.
_REQUEST_BYTES = 16 * GIB
_HASH_CHUNK_BYTES = 4 * MIB
_SHA256_DIGITS = 64


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    size_bytes: int
    digest: str
    """The SHA-256 of a large file, or Git's SHA-1 of a small one."""


def is_intact(path: Path, file: RemoteFile, report: Callable[[int], None]) -> bool:
    """Return whether a file has the right checksum. `report` is told how many bytes have been read."""
    if not path.is_file() or file_bytes(path) != file.size_bytes:
        return False
    is_large = len(file.digest) == _SHA256_DIGITS
    digest = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % file.size_bytes)
    with path.open("rb") as stream:
        while chunk := stream.read(_HASH_CHUNK_BYTES):
            digest.update(chunk)
            report(stream.tell())
    return digest.hexdigest() == file.digest


def fill(
    partial: Path,
    file: RemoteFile,
    report: Callable[[int], None] = lambda done_bytes: None,
    cancelled: threading.Event | None = None,
) -> None:
    """Appends to `partial` until it has the file's size. `report` is told how many bytes it has."""
    partial.touch()
    cancelled = cancelled or threading.Event()
    retries, most_bytes = Retries(f"Downloading {file.name}", cancelled), file_bytes(partial)
    while file_bytes(partial) < file.size_bytes:
        if cancelled.is_set():
            raise CancelledError
        response = None
        try:
            cause = _attempt(partial, file, report)
        except CONNECTION_ERRORS as error:
            cause = connection_problem(error)
        except HfHubHTTPError as error:
            if not is_passing(response := error.response):
                raise
            cause = f"the server answered {response.status_code}"
        if file_bytes(partial) > most_bytes:
            most_bytes = file_bytes(partial)
            retries.reset()
        elif not retries.pause(cause, response):
            raise UserError(
                f"Downloading {file.name} stopped at {format_size(file_bytes(partial))} of "
                f"{format_size(file.size_bytes)} ({cause}). Check the network, then run the same command "
                "to resume."
            )


def _attempt(partial: Path, file: RemoteFile, report: Callable[[int], None]) -> str:
    """Returns why it ended, for the case that the file is still short."""
    start = file_bytes(partial)
    end = min(start + _REQUEST_BYTES, file.size_bytes) - 1
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end}", "Accept-Encoding": "identity"}
    # The client drops the token when a redirect leaves the hub's origin. Each attempt starts at the hub,
    # because the address that it redirects to expires.
    with hf.get_session().stream(
        "GET", file.url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            start = 0
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            return "the server sent the wrong range"
        _write(response, partial, start, file, report)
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
