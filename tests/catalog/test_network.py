"""Rate limits, the hub's refusals, proxies, and a Mac that sleeps during a download."""

import asyncio
import time
from email.utils import formatdate

import huggingface_hub as hf
import pytest

from mlxserve.catalog import retries
from mlxserve.core.errors import UserError
from mlxserve.launcher.client import Endpoint
from tests.catalog.support import WEIGHTS, add_repo, find
from tests.mock_hub import Fault
from tests.socks_proxy import socks_proxy

MODEL = "maker/m:Q4_K_M"


@pytest.fixture(autouse=True)
def waits(hub, tmp_path, unchecked, monkeypatch):
    """The pauses between attempts, in seconds, which are recorded in place of being waited."""
    add_repo(hub, tmp_path, {"m-Q4_K_M.gguf": WEIGHTS})
    waits = []
    monkeypatch.setattr(retries, "_PAUSES_SECONDS", (1, 2, 4))
    monkeypatch.setattr(retries.Retries, "_wait", lambda self, seconds: waits.append(seconds))
    return waits


@pytest.mark.parametrize("role", ["info", "tree", "hub", "storage"])
def test_every_request_waits_as_a_429_asks_and_says_so(hub, waits, caplog, monkeypatch, role):
    monkeypatch.setattr(hf, "get_token", lambda: None)
    hub.faults.append(Fault(status=429, role=role, headers={"Retry-After": 45}))
    assert find(MODEL).read_bytes() == WEIGHTS
    assert waits == [45]
    assert "rate limit is reached. Waiting 45 s. Setting HF_TOKEN" in caplog.text


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"resolvers";r=0;t=280'}, 281),
        ({"RateLimit": '"resolvers";r=0;t=10', "Retry-After": 60}, 60),
        ({"RateLimit": '"resolvers";r=2999;t=280'}, 1),
        ({"Retry-After": formatdate(2_000_000_090, usegmt=True)}, 90),
        *(({"Retry-After": odd}, 1) for odd in ("0", "-5", "soon", "Sun, 06 Nov 99999 08:49:37 GMT")),
    ],
)
def test_the_ways_of_asking_for_a_wait(hub, waits, monkeypatch, headers, seconds):
    monkeypatch.setattr(time, "time", lambda: 2_000_000_000)
    hub.faults.append(Fault(status=429, headers=headers))
    find(MODEL)
    assert waits == [seconds]


@pytest.mark.parametrize("role", ["tree", "storage"])
@pytest.mark.parametrize(
    ("asked", "waited", "when"),
    [(7200, [], "in 120 min"), (300, [300, 300], "in 5 min"), (0, [1, 2, 4], "later")],
)
def test_a_rate_limit_is_not_waited_for_for_ever(hub, waits, role, asked, waited, when):
    hub.faults += [Fault(status=429, role=role, headers={"Retry-After": asked})] * 9
    with pytest.raises(UserError, match=f"rate limit. Run the same command {when} to resume"):
        find(MODEL)
    assert waits == waited


@pytest.mark.parametrize("role", ["info", "hub"])
@pytest.mark.parametrize(("status", "remedy"), [(402, "allowance"), (403, "HF_TOKEN may read")])
def test_the_hubs_own_refusal_is_quoted_and_not_retried(hub, waits, role, status, remedy):
    hub.faults.append(Fault(status=status, role=role, headers={"X-Error-Message": "Not this month"}))
    with pytest.raises(UserError, match=f'answered {status} for maker/m: "Not this month".*{remedy}'):
        find(MODEL)
    assert not waits


def test_failures_before_a_sleep_do_not_count_after_it(hub, waits, monkeypatch):
    hub.faults += [Fault(cut_after_bytes=1000), *[Fault(cut_after_bytes=0)] * 8]
    # The lid closes for an hour in every third pause, during which only the wall clock runs.
    wall_clock = time.time
    monkeypatch.setattr(time, "time", lambda: wall_clock() + len(waits) // 3 * 3600)
    assert find(MODEL).read_bytes() == WEIGHTS
    assert waits == [1, 2, 4, 1, 2, 4, 1, 2]
    assert hub.transfers[-1].start == 1000


@pytest.fixture
def proxy(monkeypatch):
    for name in ("no_proxy", "http_proxy", "https_proxy"):
        monkeypatch.setenv(name, "")
    # The library's client reads the variables when it is made.
    hf.close_session()
    with socks_proxy() as server:
        monkeypatch.setenv("all_proxy", f"socks5://{server.address}")
        yield server
    hf.close_session()


@pytest.mark.parametrize(("start", "logins"), [("socks5://", set()), ("socks5h://me:pw@", {(b"me", b"pw")})])
def test_a_download_goes_through_a_socks_proxy(hub, proxy, monkeypatch, start, logins):
    monkeypatch.setenv("all_proxy", start + proxy.address)
    assert find(MODEL).read_bytes() == WEIGHTS
    assert {f"http://{each}" for each in proxy.targets} == {hub.environment["HF_ENDPOINT"], hub.storage_url}
    assert proxy.logins == logins


def test_a_proxy_that_fails_is_named(proxy):
    proxy.hangs_up = True
    with pytest.raises(UserError, match="the proxy failed"):
        find(MODEL)


def test_a_proxy_of_another_kind_is_refused_without_its_login(proxy, monkeypatch):
    monkeypatch.setenv("all_proxy", f"socks4://someone:secret@{proxy.address}")
    with pytest.raises(UserError, match=r"ALL_PROXY.* socks5://") as refusal:
        find(MODEL)
    assert "someone" not in str(refusal.value)


def test_the_chat_reaches_this_machine_without_the_proxy(hub, proxy):
    async def ask():
        endpoint = Endpoint(hub.environment["HF_ENDPOINT"], "key")
        try:
            await endpoint.find_model(None)
        finally:
            await endpoint.aclose()

    with pytest.raises(UserError):  # the hub is no chat server
        asyncio.run(ask())
    assert (hub.tokens, proxy.targets) == ({("hub", "Bearer key")}, set())
