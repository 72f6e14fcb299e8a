"""Asks Hugging Face for a repository's files at one commit, and explains a refusal."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from mlxserve.catalog.hub_name import MAIN, HubName
from mlxserve.catalog.retries import (
    CONNECTION_ERRORS,
    TIMEOUT_SECONDS,
    Retries,
    connection_problem,
    is_passing,
)
from mlxserve.catalog.transfer import RemoteFile
from mlxserve.core.errors import UserError

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_MESSAGE_CHARACTERS = 400
_REMEDIES = {
    HTTPStatus.UNAUTHORIZED: "Check HF_TOKEN, or sign in again with `hf auth login`.",
    HTTPStatus.PAYMENT_REQUIRED: "Check the download allowance of HF_TOKEN's account, or try again later.",
    HTTPStatus.FORBIDDEN: "Check that HF_TOKEN may read this repository, and that no proxy blocks it.",
    HTTPStatus.NOT_FOUND: "Check the spelling and HF_ENDPOINT.",
}


class UnreachableError(UserError):
    """There is no network, or the user has switched it off."""


class Listing:
    """A repository's files at the commit that a revision has now, which every later request names.

    huggingface_hub's own calls are not used, because one does not retry and the other may wait for ever.
    """

    def __init__(self, name: HubName) -> None:
        self.repo_id = name.repo_id
        _check_client()
        url = f"{constants.ENDPOINT}/api/models/{name.repo_id}"
        revision = "" if name.revision in (None, MAIN) else f"/revision/{quote(str(name.revision), safe='')}"
        try:
            # With no network at all, the first request fails at once.
            info = self._get(url + revision, retries_connections=False).json()
            self.commit, self._is_gated = str(info["sha"]), bool(info.get("gated"))
            if not _HASH.fullmatch(self.commit):
                raise self._malformed()
            tree = self._entries(f"{url}/tree/{self.commit}?recursive=true")
            self._files = {entry["path"]: RepoFile(**entry) for entry in tree if entry["type"] == "file"}  # type: ignore[no-untyped-call]
            self.sizes = {str(path): int(entry.size) for path, entry in self._files.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._malformed() from None

    def file(self, name: str) -> RemoteFile:
        if name not in self._files:
            raise UserError(
                f"{self.repo_id} has no {name}. Choose a repository with a complete GGUF model, or with "
                "config.json, tokenizer.json and safetensors weights."
            )
        entry = self._files[name]
        digest = str(entry.lfs.sha256 if entry.lfs else entry.blob_id)
        # Both become paths in the cache.
        if not _HASH.fullmatch(digest) or {"", ".", ".."} & set(name.split("/")):
            # The hub masks the digests of a gated repository.
            raise _gated(self.repo_id) if self._is_gated else self._malformed()
        url = hf.hf_hub_url(self.repo_id, name, revision=self.commit)
        return RemoteFile(name, url, self.sizes[name], digest)

    def _entries(self, url: str | None) -> Iterator[Any]:
        while url:
            page = self._get(url, retries_connections=True)
            yield from page.json()
            url = page.links.get("next", {}).get("url")

    def _get(self, url: str, retries_connections: bool) -> httpx2.Response:
        retries = Retries(f"Listing {self.repo_id}")
        while True:
            try:
                response = hf.get_session().get(url, headers=build_hf_headers(), timeout=TIMEOUT_SECONDS)
            except CONNECTION_ERRORS as error:
                if retries_connections and retries.pause(connection_problem(error)):
                    continue
                raise
            cause = f"the server answered {response.status_code}"
            if not (is_passing(response) and retries.pause(cause, response)):
                hf_raise_for_status(response)
                return response

    def _malformed(self) -> UserError:
        return UserError(
            f"The answer about {self.repo_id} is not a Hugging Face listing. Sign in to this network, or "
            "check the proxy and HF_ENDPOINT."
        )


def _check_client() -> None:
    try:
        hf.get_session()
    except (ValueError, OSError, httpx2.InvalidURL):
        # The error's own text may hold the proxy's user name.
        raise UnreachableError(
            "The proxy or certificate variables cannot be used. ALL_PROXY, HTTPS_PROXY and HTTP_PROXY take "
            "an http://, https://, socks5:// or socks5h:// address, and SSL_CERT_FILE a file of certificates."
        ) from None


def _gated(repo_id: str) -> UserError:
    return UserError(
        f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, then set HF_TOKEN."
    )


def _refused(repo_id: str, error: errors.HfHubHTTPError) -> UserError:
    status = error.response.status_code
    message = textwrap.shorten(error.server_message or "", _MESSAGE_CHARACTERS)
    quoted = f': "{message}"' if message else ""
    remedy = next((words for code, words in _REMEDIES.items() if code == status), "Try again later.")
    return UserError(f"Hugging Face answered {status} for {repo_id}{quoted}. {remedy}")


@contextmanager
def explained(name: HubName) -> Iterator[None]:
    """Turns the errors of a listing or a download into a UserError with a cause and a remedy."""
    repo_id = name.repo_id
    try:
        yield
    except errors.GatedRepoError:
        raise _gated(repo_id) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{repo_id} is neither a local path nor a model on Hugging Face. Check the spelling, or set "
            "HF_TOKEN if it is private."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{repo_id} has no branch, tag or commit named {name.revision or MAIN}. Its revisions are shown "
            f"at https://huggingface.co/{repo_id}/tree/main."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise UnreachableError(
            f"{repo_id} cannot be downloaded while HF_HUB_OFFLINE is set. Unset it."
        ) from None
    except errors.HfHubHTTPError as error:
        raise _refused(repo_id, error) from None
    except (httpx2.HTTPError, *CONNECTION_ERRORS) as error:
        raise UnreachableError(
            f"Hugging Face cannot be reached to download {repo_id} ({connection_problem(error)}). Check the "
            "network and any proxy, or choose a model from `mlxserve list`."
        ) from None
    except OSError as error:
        raise UserError(
            f"Downloading {repo_id} failed: {error}. Check the disk, then run the same command to resume."
        ) from None
