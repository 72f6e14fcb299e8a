import logging
import re
import socket
from dataclasses import replace

import anthropic
import openai
import pytest

from mlxserve.core.errors import UserError
from mlxserve.launcher.http_server import access_to
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.server_config import read_server_config
from mlxserve.server.app import create_app
from mlxserve.server.http.access import Access, admits_any_site, read_origins
from mlxserve.server.registry import ModelRegistry
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.template import Conversation
from tests.server.support import HELLO, MEMORY, serve
from tests.text.support import smollm_assets

KEY = "sesame-42"
PAGE = "https://app.example"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def guarded():
    with serve(TextCodec(smollm_assets()), api_keys=("another", KEY), origins=(PAGE,)) as endpoint:
        yield endpoint


def test_every_route_needs_the_key_but_health_and_the_page(guarded):
    routes = create_app(ModelRegistry(), lambda: MEMORY, Access()).routes
    calls = {(method, route.path) for route in routes for method in getattr(route, "methods", None) or ()}
    calls |= {("POST", "/health"), ("GET", "/unknown"), ("GET", "/dashboard/%2e%2e/status")}
    answered = {
        path for method, path in calls if guarded.http.request(method, path).status_code not in (401, 404)
    }
    assert len(calls) > 20
    assert {path for path in answered if not path.startswith("/dashboard")} == {"/", "/health"}
    assert guarded.http.get("/unknown").status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"x-api-key": "another"}, 200),
        ({"x-api-key": KEY, "Authorization": "Bearer none"}, 200),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"x-api-key": f"{KEY}2"}, 401),
        ({"x-api-key": b"\xff"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_ways_to_send_the_key(guarded, headers, status):
    response = guarded.http.get("/status", headers=headers)
    assert (response.status_code, "sesame" in response.text) == (status, False)


def test_health_gives_its_reason_only_for_a_key(guarded, monkeypatch):
    monkeypatch.setattr(guarded.engine, "trouble", "Cannot read /models/private.")
    answers = [guarded.http.get("/health", headers={"x-api-key": key}) for key in ("", "wrong", KEY)]
    assert [(each.status_code, "private" in each.text) for each in answers] == [(503, False)] * 2 + [
        (503, True)
    ]


def test_the_sdks_take_the_key_and_recognise_a_refusal(guarded):
    with pytest.raises(openai.AuthenticationError, match="key is wrong"):
        guarded.chat()
    assert guarded.sdk.with_options(api_key=KEY).chat.completions.create(model="m", messages=HELLO).choices
    with anthropic.Anthropic(base_url=str(guarded.http.base_url), api_key=KEY) as client:
        assert client.messages.create(model="m", max_tokens=9, messages=HELLO).content
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client.with_options(api_key="other").messages.create(model="m", max_tokens=9, messages=HELLO)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LocalHost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example:8000", "Origin": "http://page.example:8000"}, 403),
        ({"Host": "localhost.page.example"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Host": "page.example@localhost"}, 403),
    ],
    ids=str,
)
def test_only_the_servers_own_page_may_use_it(api, headers, status):
    response = api.http.post(CHAT, json={"messages": HELLO}, headers=headers | {"Content-Type": "text/plain"})
    assert (response.status_code, len(api.engine.requests)) == (status, status == 200)
    assert "Access-Control-Allow-Origin" not in response.headers


def test_an_allowed_page_gets_cors_headers_even_on_a_refusal(guarded):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = guarded.http.options(CHAT, headers={"Origin": PAGE} | asks)
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (
        200,
        "authorization",
    )
    assert guarded.http.options(CHAT, headers={"Origin": f"{PAGE}.net"} | asks).status_code == 403
    for key, status in ((KEY, 200), ("other", 401)):
        headers = {"Origin": PAGE, "Host": "app.example", "x-api-key": key}
        response = guarded.http.post(CHAT, json={"messages": HELLO, "stream": True}, headers=headers)
        assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (status, PAGE)


@pytest.mark.parametrize(
    ("typed", "origins"),
    [
        (['["http://a:1", "*"]'], ("http://a:1", "*")),
        (["[*]", "[]"], ("*",)),
        (["HTTPS://A.b:443/,app://c.md", "http://[::1]"], ("https://a.b", "app://c.md", "http://[::1]")),
    ],
)
def test_origins_are_read_as_browsers_write_them(typed, origins):
    assert read_origins(typed) == origins


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('api-key = ""', "empty"),
        ('api-key = "sésame 4242"', "ASCII"),
        ("api-key = 4242", "quotes"),
        ("api-key = sk4242", "not valid TOML"),
        ("api-key = []", "empty"),
        ('api-key = ["a", 4242]', "quotes"),
        ('api-key = [\n"a"\n"sk4242"\n]', "not shown"),
        ("key = sk4242", "not valid TOML"),
        ('allowed-origins = "http://local*"', "not an origin"),
        ('allowed-origins = "*://localhost"', "not an origin"),
        ('allowed-origins = "http://"', "not an origin"),
        ('allowed-origins = "localhost:3000"', "not an origin"),
        ('allowed-origins = ["http://a/chat"]', "not an origin"),
    ],
)
def test_a_bad_setting_is_refused_without_showing_the_key(tmp_path, line, words):
    (config := tmp_path / "server.toml").write_text(line, encoding="utf-8")
    with pytest.raises(UserError, match=words) as refusal:
        read_server_config([], {}, config)
    assert "4242" not in str(refusal.value).replace(str(config), "")


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("127.0.0.1", None, False), ("0.0.0.0", None, True), ("0.0.0.0", KEY, False)]
)
def test_listening_wider_takes_any_host_and_warns_without_a_key(caplog, host, key, warns):
    with socket.socket() as bound, caplog.at_level(logging.WARNING):
        bound.bind((host, 0))
        access = access_to(bound, ServerFlags(host=host, api_key=key and [key]))
    assert ("without a key" in caplog.text) == warns
    assert access.takes_host("studio.local:8000") == (host == "0.0.0.0")
    assert not access.takes_origin("https://page.example", "studio.local:8000")


@pytest.mark.parametrize("source", ["{{ cycler.__init__.__globals__.os }}", "{{ messages.pop() }}"])
def test_a_template_reaches_neither_python_nor_the_request(source):
    with pytest.raises(UserError, match="unsafe"):
        TextCodec(replace(smollm_assets(), chat_template=source)).prompt(Conversation(HELLO))


def test_a_request_can_name_no_file_and_no_address(api, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as site:
        url = f"http://127.0.0.1:{site.getsockname()[1]}/a"
        image = {"type": "image_url", "image_url": {"url": url}}
        for fields in (
            {"guided_json": {"$ref": url}},
            {"guided_json": {"$ref": schema.as_uri()}},
            {"chat_template": str(schema)},
            {"messages": [{"role": "user", "content": [image]}]},
        ):
            assert api.http.post(CHAT, json={"messages": HELLO} | fields).status_code == 400
        site.setblocking(False)
        with pytest.raises(BlockingIOError):
            site.accept()


@pytest.mark.parametrize(
    ("pattern", "taken", "refused"),
    [
        ("moz-extension://*", ["moz-extension://0a-1b"], ["https://a.b", "chrome-extension://a", "null"]),
        (
            "http://localhost:*",
            ["http://localhost:5173", "http://localhost"],
            ["http://localhost.a.b", "http://localhost:1.a.b", "https://localhost:1", "http://a.localhost:1"],
        ),
        (
            "https://*.a.b",
            ["https://x.y.a.b"],
            ["https://a.b", "https://xa.b", "https://x.a.b:1", "https://x.a.bc"],
        ),
        ("file://", ["file://"], ["null", "file://a"]),
        ("file://*", ["file://"], ["null"]),
        ("http://[::1]:*", ["http://[::1]:3"], ["http://1:3"]),
        ("https://a.b", ["https://a.b:443"], ["https://axb", "https://a.b:444"]),
    ],
)
def test_a_pattern_lets_in_what_it_names_and_no_more(pattern, taken, refused):
    access = Access(origins=read_origins([pattern]))
    assert [each for each in taken + refused if access.takes_origin(each, "127.0.0.1:1")] == taken
    assert not admits_any_site(access.origins)


def test_only_a_web_origins_own_name_becomes_a_host():
    access = Access(origins=read_origins(["moz-extension://*,https://*,app://c.md,https://*.a.b,*"]))
    assert [host for host in ("page.example", "c.md", "a.b", "x.a.b") if access.takes_host(host)] == ["x.a.b"]
    assert all(admits_any_site(read_origins([each])) for each in ("*", "null", "https://*", "http://*:*"))


def test_what_a_refusal_advises_works(api):
    origins = [
        "file://",
        "null",
        "app://.",
        "safari-web-extension://0A-FF",
        "http://[::1]:3",
        "http://a_b:80",
    ]
    sent = [*({"Origin": origin} for origin in origins), {"Host": "mac.example.net:8443"}]
    messages = [api.http.get("/status", headers=headers).json()["error"]["message"] for headers in sent]
    advised = [re.search(r"--allowed-origins '(.+)'", message)[1] for message in messages]
    assert "any site" in messages[1]
    assert "--allowed-origins" not in api.http.get("/status", headers={"Origin": "https://*"}).text
    with serve(next(iter(api.app.state.models)).make_codec(), origins=read_origins(advised)) as opened:
        for headers in sent:
            response = opened.http.get("/status", headers=headers)
            allowed = response.headers.get("Access-Control-Allow-Origin")
            assert (response.status_code, allowed) == (200, headers.get("Origin"))
        assert opened.http.get("/status", headers={"Origin": PAGE}).status_code == 403
