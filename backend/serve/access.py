"""Who may use the endpoint: programs that have its key, and no web page unless it is allowed."""

import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from kvchat.backend.errors import ConfigError
from kvchat.backend.home import Home, write_private
from kvchat.backend.http.address import is_loopback
from kvchat.backend.serve.errors import ApiError

KEY_VARIABLE = "KVCHAT_SERVE_KEY"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")


def serve_key(home: Home) -> str:
    """The variable's value, or else a key that is made once and kept."""
    path = home.config / "serve.key"
    try:
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            return key
        if not (path.exists() and (key := path.read_text(encoding="utf-8-sig").strip())):
            key = f"kv-{secrets.token_hex(16)}"
            write_private(path, key.encode())
        return key
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot use the key file {path}: {error}.", f"Delete it, or set {KEY_VARIABLE}."
        ) from error


@dataclass(frozen=True)
class Access:
    key: str
    # Whether the server listens on loopback alone.
    is_local: bool
    # Those of the web pages and apps that may call, as `parse_origin` gives them.
    origins: tuple[str, ...] = ()

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises ApiError."""
        self.check_sender(headers)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send both if they have both, and only one need be kvchat's.
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        key = os.fsencode(self.key)
        if not any(secrets.compare_digest(each.strip().encode("latin-1"), key) for each in given):
            problem = "The key is missing or wrong. `kvchat serve` says at its start which to use."
            raise ApiError(401, problem, code="invalid_api_key")

    def check_sender(self, headers: Mapping[str, str]) -> None:
        """All of `check` but the key."""
        # Browsers add these to whatever a page sends, and a page cannot remove them.
        is_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
        if is_page and headers.get("origin") not in self.origins:
            advice = "Start it with --allow-origin to let one in."
            raise ApiError(403, f"Web pages may not use this server. {advice}")
        # A page's own name can be made to point at this machine, and then it sends no origin.
        if self.is_local and not is_loopback(_host_name(headers.get("host", ""))):
            raise ApiError(403, "Use 127.0.0.1 or localhost as the address, or start with --host.")


def parse_origin(text: str) -> str:
    """The origin as a browser sends it. Raises ConfigError for anything else, such as `*`."""
    origin = text.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise ConfigError(
            f"--allow-origin cannot be {text!r}.",
            "Give one app's scheme, host and port, such as http://localhost:3000.",
        )
    usual_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(usual_port)


def _host_name(header: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""
