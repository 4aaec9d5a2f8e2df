"""Reaching servers that are not llama.cpp: addresses, fields, retries, proxies and certificates."""

import errno
import json
import os
import shutil
import ssl
import subprocess

import huggingface_hub.constants
import pytest
from filelock import FileLock

from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.server import server_signature
from kvchat.backend.engine.target import ServerTarget
from kvchat.backend.errors import Cancelled, RequestRefused
from kvchat.backend.events import Status
from kvchat.backend.home import write_private
from kvchat.backend.http.refused_fields import RefusedFields
from kvchat.backend.tokens import digest_of
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.support.hosted import FAR_HOST, HostedServer, answer, refusal, reply
from tests.support.in_process import run, run_json
from tests.support.replaying import chunk, stream_of

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait for a server, which pass at once."""
    seen, sleep = [], Cancel.sleep

    def note(cancel, seconds):
        is_retry = seconds == int(seconds)
        seen.extend([seconds] * is_retry)
        sleep(cancel, 0 if is_retry else seconds)

    monkeypatch.setattr(Cancel, "sleep", note)
    return seen


def ask(url, *flags, **options):
    return run("ask", "hi", "--url", url, *flags, **options)


@pytest.mark.parametrize(
    ("typed", "prefix"),
    [
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/api/paas/v4", "/api/paas/v4"),
        ("/chat/completions", ""),
        ("/openai", "/openai"),
        # As 0.1.0 read them.
        ("/team", "/team/v1"),
        ("/v2/team", "/v2/team/v1"),
        ("/chat/completions", "/v1"),
    ],
)
def test_addresses(typed, prefix):
    with HostedServer(prefix=prefix) as server:
        assert ask(server.url + typed).stdout == "Fine.\n"


def test_a_whole_endpoint_keeps_its_query_and_needs_no_list():
    with HostedServer(prefix="/deployments/big", models=refusal(404, "no list")) as server:
        path = "/deployments/big/chat/completions?api-version=1"
        chat = run_json("ask", "hi", "--url", server.url + path)["chat_id"]
        run("ask", "again", "--chat", chat)
    assert server.paths == [path, path] and "model" not in server.bodies[0]


@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/chat/completions", "/chat/completions"])
def test_an_address_names_the_checkpoints_that_it_always_did(end):
    signature = server_signature(ServerTarget(f"host:8080/v2/a{end}"))
    assert signature == digest_of(["http://host:8080/v2/a", None, None])


@pytest.mark.parametrize(
    ("field", "complaint"),
    [
        ("seed", 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'),
        ("max_tokens", "'max_tokens' is not supported here. Use 'max_completion_tokens' instead."),
        ("chat_template_kwargs", "Unrecognized request argument: chat_template_kwargs"),
        (
            "reasoning_content",
            "this must be satisfied: property 'reasoning_content' is unsupported",
        ),
        ("stream_options", None),
        ("temperature", None),
    ],
)
def test_a_refused_field_is_dropped_said_once_and_remembered(field, complaint):
    def respond(body):
        if f'"{field}"' not in json.dumps(body):
            return reply({"reasoning_content": "hm"}, {"content": "Fine."})
        detail = [{"input": body, "loc": ["body", field], "msg": "Extra inputs are not permitted"}]
        return refusal(400, complaint) if complaint else answer(422, {"detail": detail})

    with HostedServer(respond) as server:
        first = ask(server.url, "--max-tokens", 9, "--think", "--temperature", 1, "--json")
        later = [run("ask", "more", "--chat", json.loads(first.stdout)["chat_id"]) for _ in "ab"]
    assert sum(f"refuses {field}" in each.stderr for each in (first, *later)) == 1
    assert len(server.bodies) == 4 and later[-1].stdout == "Fine.\n"
    kept = {"seed", "max_tokens", "stream_options", "temperature"} - {field}
    assert kept <= server.bodies[-1].keys()
    assert server.bodies[-1].get("max_completion_tokens") == (9 if field == "max_tokens" else None)


@pytest.mark.parametrize("complaint", ["max_tokens is too large: 9", "no seed, no service"])
def test_a_refusal_that_no_field_explains_teaches_nothing(complaint):
    with HostedServer(lambda body: refusal(400, complaint)) as server:
        assert complaint in ask(server.url, "--max-tokens", 9, status=1).stderr
        server.respond = lambda body: None
        ask(server.url, "--max-tokens", 9)
    assert all(body["max_tokens"] == 9 for body in server.bodies) and "seed" in server.bodies[-1]


def test_only_common_fields_are_sent():
    with HostedServer() as server, Workspace() as workspace:
        workspace.new_chat(ChatSettings(url=server.url, repeat_penalty=1.1)).send("hi")
    common = {"model", "messages", "seed", "stream", "stream_options", "repetition_penalty"}
    assert server.bodies[0].keys() == common


def test_a_profile_adds_headers_and_fields_and_its_secrets_stay_out(home, monkeypatch):
    with HostedServer() as server:
        profile = f"""[servers.far]\nurl = "{server.url}"
            headers = {{ api-key = "${{FAR_KEY}}", X-Team = "docs" }}
            body = {{ temperature = 0.1, provider = {{ sort = "price" }} }}"""
        write_private(home.config_file, profile.encode())
        assert "FAR_KEY is not set" in run("ask", "hi", "--server", "far", status=1).stderr
        monkeypatch.setenv("FAR_KEY", "very-s3cret")
        run("ask", "hi", "--server", "far", "--temperature", 0.5)
        events = stream_of(chunk({"content": "So"}), {"error": "bad very-s3cret"})
        server.respond = lambda body: (200, {}, events)
        assert "bad ***" in run("ask", "hi", "--server", "far", status=1).stderr
    assert (server.headers[0]["api-key"], server.headers[0]["x-team"]) == ("very-s3cret", "docs")
    assert [body["temperature"] for body in server.bodies] == [0.5, 0.1]
    assert server.bodies[0]["provider"] == {"sort": "price"}
    assert not any(b"s3cret" in p.read_bytes() for p in home.data.parent.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    "line", ["body = { id_slot = 1 }", 'headers = { "a b" = "c" }', "body = 1"]
)
def test_a_wrong_profile_is_refused(home, line):
    write_private(home.config_file, f'[servers.far]\nurl = "127.0.0.1:1"\n{line}'.encode())
    assert "servers.far." in run("ask", "hi", "--server", "far", status=1).stderr


def test_a_busy_server_is_waited_for(waits):
    limited = {"code": 429, "message": "Provider error", "metadata": {"raw": "slow down"}}
    busy = [answer(429, {"error": limited}, Retry_After="7"), refusal(503, "full")]
    busy.append((200, {}, stream_of(chunk({"role": "assistant"}), {"error": limited})))
    with HostedServer(lambda body: busy.pop(0) if busy else None) as server:
        asked = ask(server.url)
    assert asked.stdout == "Fine.\n" and "slow down" in asked.stderr and waits == [7, 2, 4]


@pytest.mark.parametrize(
    ("response", "requests"),
    [
        (refusal(503, "full"), 5),
        (refusal(429, "come back", Retry_After="3600"), 1),
        (refusal(429, "come back", Retry_After="Fri, 01 Jan 2100 00:00:00 GMT"), 1),
        ((200, {}, stream_of(chunk({"content": "So"}), {"error": {"code": 429}})), 1),
    ],
)
def test_retries_are_bounded_and_never_follow_text(waits, response, requests):
    with HostedServer(lambda body: response) as server:
        ask(server.url, status=1)
    assert len(server.bodies) == requests


def test_a_stop_ends_the_wait():
    busy = refusal(429, "busy", Retry_After="50")
    with HostedServer(lambda body: busy) as server, Workspace() as workspace:
        chat = workspace.new_chat(ChatSettings(url=server.url))
        with pytest.raises(Cancelled):
            chat.send("hi", listener=lambda event: isinstance(event, Status) and chat.stop())
    assert len(server.bodies) == 1


THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}


@pytest.mark.parametrize(
    "response",
    [
        reply({"content": [THOUGHT]}, {"content": [{"type": "text", "text": "42"}]}),
        answer(200, {"choices": [{"message": {"content": "42", "reasoning": "hm"}}]}),
        (200, {"Content-Type": "text/plain"}, reply({"content": "<think>hm</think>42"})[2]),
    ],
)
def test_other_shapes_of_answer(response):
    with HostedServer(lambda body: response, models=answer(200, [{"id": "bare"}])) as server:
        result = run_json("ask", "hi", "--url", server.url)
    assert (result["text"], result["reasoning"], result["model"]) == ("42", "hm", "bare")


# Each with the tokens that Llama 3 makes of it, roughly, and a count that shows a cut.
LONG_TEXTS = {
    "han": ("天气很好啊" * 4500, 12000, 2051),
    "kana": ("ありがとう" * 4500, 4500, 2051),
    "code": ("total = items[3].price*rate(day)\n" * 200, 2200, 1024),
}


@pytest.mark.parametrize(("text", "whole", "cut"), LONG_TEXTS.values(), ids=LONG_TEXTS)
def test_a_cut_prompt_is_an_overflow_and_a_whole_one_is_not(text, whole, cut):
    def ask_counting(status, **usage):
        events = stream_of(chunk({"content": "Fine."}), {"usage": usage})
        with HostedServer(lambda body: (200, {}, events)) as server:
            return run("ask", text, "--url", server.url, status=status)

    assert "dropped" in ask_counting(1, prompt_tokens=cut).stderr
    ask_counting(0, prompt_tokens=whole)
    ask_counting(0, prompt_tokens=9, cache_read_input_tokens=whole)
    ask_counting(0, prompt_tokens=9, prompt_tokens_details={"cached_tokens": whole})


def test_a_text_completion_suits_a_server_that_refuses_fields(tmp_path):
    fields, body = RefusedFields(tmp_path / "refused.json"), {"prompt": "Once", "seed": 1}
    suspect = fields.suspect(RequestRefused(400, "Unknown field: seed"), body)
    assert fields.adapted(body, [suspect]) == {"prompt": "Once"}


@pytest.mark.parametrize("scheme", ["socks", "socks5", "http"])
def test_proxies_as_desktops_write_them(monkeypatch, scheme):
    with HostedServer() as proxy:
        monkeypatch.setenv("ALL_PROXY", value := proxy.url.replace("http", scheme))
        monkeypatch.setenv("NO_PROXY", "localhost,[::1],fd00::/8")
        assert ask(f"http://{FAR_HOST}").stdout == "Fine.\n"
        monkeypatch.setenv("HF_ENDPOINT", f"http://{FAR_HOST}")
        # The library makes requests of its own, to the address that it read on import.
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://{FAR_HOST}")
        huggingface_hub.close_session()
        try:
            assert "has no repository" in run("models", "pull", "some/model", status=1).stderr
        finally:
            huggingface_hub.close_session()
    assert set(proxy.socks_hosts) == (set() if scheme == "http" else {FAR_HOST})
    assert os.environ["ALL_PROXY"] == value


@pytest.mark.parametrize("scheme", ["socks4", "socks5", "http"])
def test_a_proxy_that_fails_is_named_without_its_password(monkeypatch, scheme):
    with HostedServer() as closed:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:s3cret@127.0.0.1:{closed.server_port}")
    failure = ask(f"http://{FAR_HOST}", status=1).stderr
    assert "ALL_PROXY" in failure and "s3cret" not in failure


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_certificate_of_ones_own(monkeypatch, tmp_path):
    certificate, key = tmp_path / "own.pem", tmp_path / "own.key"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=own"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = HostedServer()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        url = server.url.replace("http", "https")
        assert "SSL_CERT_FILE" in ask(url, status=1).stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
        assert "SSL_CERT_FILE" in ask(url, status=1).stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert ask(url).stdout == "Fine.\n"


def test_a_folder_without_locks_is_named(home, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(FileLock, "acquire", refuse)
    with HostedServer() as server:
        failure = ask(server.url, status=1).stderr
    assert "KVCHAT_HOME" in failure and str(home.data.parent) in failure
