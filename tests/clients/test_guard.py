"""Whom the key guard lets in, and what it hands on."""

import asyncio

import pytest

from instinct_serve.arguments import parse_arguments
from instinct_serve.inside.instinct_guard import RequireKey
from instinct_serve.recipes.user_checks import check_users

KEY = "the-key"
PREFLIGHT = {"origin": "https://chat.example", "access-control-request-method": "POST"}


@pytest.fixture
def through(monkeypatch):
    """The headers that reach vLLM, or None if the guard answers 401."""

    def send_one(method, path, headers, key=KEY):
        monkeypatch.setenv("VLLM_API_KEY", key)
        reached, sent = [], []

        async def app(scope, receive, send):
            reached.append([(name.decode(), value.decode()) for name, value in scope["headers"]])

        async def send(message):
            sent.append(message)

        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        asyncio.run(RequireKey(app)({"type": "http", "method": method, "path": path, "headers": pairs}, None, send))
        assert [message.get("status") for message in sent[:1]] == ([] if reached else [401])
        return reached[0] if reached else None

    return send_one


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": f"Bearer {KEY}"},
        {"authorization": f"bearer {KEY}"},
        {"x-api-key": KEY},
        {"x-api-key": KEY, "authorization": "Bearer another"},
        {"x-api-key": "another", "authorization": f"Bearer {KEY}"},
    ],
)
def test_either_header_gets_in_and_vllms_own_check_sees_one_bearer(through, headers):
    reached = through("POST", "/v1/messages", headers)
    assert [value for name, value in reached if name == "authorization"] == [f"Bearer {KEY}"]


@pytest.mark.parametrize(
    "headers", [{}, {"x-api-key": ""}, {"x-api-key": KEY[:-1]}, {"x-api-key": "clé"}, {"authorization": f"Basic {KEY}"}]
)
def test_no_other_key_gets_in_and_none_does_if_the_server_lacks_its_own(through, headers):
    assert through("POST", "/invocations", headers) is None
    assert through("POST", "/invocations", headers, key="") is None


def test_only_a_whole_preflight_needs_no_key_and_it_is_given_none(through):
    assert through("OPTIONS", "/v1/chat/completions", PREFLIGHT) == list(PREFLIGHT.items())
    assert through("POST", "/v1/chat/completions", PREFLIGHT) is None
    for name, value in PREFLIGHT.items():
        assert through("OPTIONS", "/metrics", {name: value}) is None


@pytest.mark.parametrize(
    ("origins", "warning"),
    [
        ('["https://chat.example", "http://localhost:3000"]', None),
        ('["*"]', None),
        ("[]", None),
        ("https://chat.example", "is not JSON"),
        ("[https://chat.example]", "is not JSON"),
        ('"https://chat.example"', "is not a list"),
        ('["https://chat.example/"]', "no browser sends"),
        ('["chat.example"]', "no browser sends"),
        ('["https://*.example"]', "no browser sends"),
    ],
)
def test_origins_that_would_not_work_get_a_warning(origins, warning):
    found = check_users(parse_arguments(["--allowed-origins", origins], "user"), {}, None)
    assert [warning in one for one in found] == [True] * bool(warning)
