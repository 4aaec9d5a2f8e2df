"""Which of an MCP server's settings are secrets, and how they are hidden in what it sends."""

import json
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from urllib.parse import quote, unquote

from kvchat.sessions.tools.mcp_config import ServerConfig

_MASK = "***"
_SECRET_WORDS = "key|token|secret|pass|pwd|auth|credential|cookie"
# Names that hold one of those words by chance, or in another sense, as JIRA_PROJECT_KEY does.
_OTHER_SENSES = re.compile(
    r"author(?!i[sz])|key(?:board|cloak|space|word)|tokeni[sz]er|max.?tokens|bypass|passive"
    r"|(?:project|space|issue|board|team|sort|partition|cache).?key",
    re.IGNORECASE,
)
# AUTH_TYPE and TOKEN_URL describe a secret, and are not secrets themselves.
_DESCRIPTIVE_ENDING = re.compile(
    r"(?:file|path|dir|ur[il]|endpoint|host|domain|type|mode|method|scheme|provider|scopes?"
    r"|name|user|email|enabled|limit|ttl|timeout)$",
    re.IGNORECASE,
)
_IDENTIFIER_NAME = re.compile(r"(?<!session)[_-]id$", re.IGNORECASE)
# A setting inside a value: `-e TOKEN=x`, `?key=x`, `Password=x;` or `Authorization: Bearer x`.
_INNER_SETTING = re.compile(r"(?<![\w-])(?=([\w-]+)(?:=|: |:(?=Bearer ))([^;&]+))")
_ADDRESS_PASSWORD = re.compile(r"://[^/:@]*:([^/]+)@")
_LONG_CODE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}", re.ASCII)
# One part of a name such as "qwen3-8b-instruct-2507".
_NAME_PART = re.compile(r"[A-Z]?[a-z]*\d*|[A-Z]*\d*|\w{1,4}")
# A word in one case, or a small number. Five consonants in a row suggest random letters.
_ORDINARY = re.compile(r"(?!.*(?i:[^aeiouy\d]){5})(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,15}|\d{1,8})")
# "topsecret" and "mypassword" are no words, although "secret" and "password" are.
_MADE_UP_WORD = re.compile(
    r"..(?:secret|password|token)|(?:secret|password|token)...", re.IGNORECASE
)
_SWITCH_VALUES = {"true", "false", "none", "null", "yes", "no", "on", "off", "0", "1"}
# A shorter value occurs in ordinary text by chance.
_MIN_DISTINCTIVE_LENGTH = 6
# What precedes a value that is given as a secret: `"DB_PASSWORD": "`, `--token ` or `Bearer `.
_LABEL = (
    rf"(?:(?:{_SECRET_WORDS.replace('key', '[a-z_-]key', 1)})[a-z]{{0,9}}"
    r"[\\\"']{0,2} ?[:=]|password(?: is)?:? (?=[\"'`])|password is|--(?:password|token)|bearer)"
    r" ?[\\\"'`]{0,2}"
)


class Secrets:
    """Hides the secrets of one server.

    A secret that is also an ordinary word, such as the password "postgres", is hidden only where
    the text gives it as a secret. Hiding it everywhere would alter results, and give it away too.
    """

    def __init__(self, config: ServerConfig) -> None:
        values = {each for each in _secret_values(config) if each.lower() not in _SWITCH_VALUES}
        values.discard("")
        ordinary = set(filter(_could_be_ordinary, values))
        spellings = {spelling for each in values - ordinary for spelling in _spellings(each)}
        # The longest go first, since one secret may contain another.
        self._distinctive = sorted(spellings, key=len, reverse=True)
        self.max_length = max(map(len, spellings | ordinary), default=0)
        self._long_words = [each for each in ordinary if len(each) >= _MIN_DISTINCTIVE_LENGTH]
        self._labelled = None
        if words := "|".join(map(re.escape, sorted(ordinary, key=len, reverse=True))):
            self._labelled = re.compile(
                rf"(://[^/:@\s]*:)(?:{words})(?=@)|((?i:{_LABEL}))(?:{words})(?![\w-])"
            )

    def hide(self, text: str) -> str:
        for secret in self._distinctive:
            text = text.replace(secret, _MASK)
        return self._labelled.sub(rf"\1\2{_MASK}", text) if self._labelled else text

    def hide_in_log(self, text: str) -> str:
        """Also hides the secrets that are ordinary words, since no answer depends on a log."""
        text = self.hide(text)
        for word in self._long_words:
            text = text.replace(word, _MASK)
        return text

    def hide_in_json(self, value: object) -> object:
        """Changes only strings, so that the value is still valid JSON of the same shape."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide_in_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide_in_json(item) for item in value]
        return self.hide(value) if isinstance(value, str) else value


def _secret_values(config: ServerConfig) -> Iterator[str]:
    for name, value in _settings(config):
        if _is_secret_setting(name) and not _is_existing_path(value):
            yield value
            # The token of "Bearer TOKEN" may be quoted alone, and logs are read line by line.
            yield re.sub(r"(?i)^(?:bearer|basic|token) +", "", value)
            yield from (line for line in value.splitlines() if not _could_be_ordinary(line))
        for password in _ADDRESS_PASSWORD.findall(value):
            yield from (password, unquote(password))
        if not _IDENTIFIER_NAME.search(name):
            pieces = re.split("[/?]", value)[3:] if "://" in value else [value]
            yield from filter(_looks_like_key, pieces)


def _settings(config: ServerConfig) -> Iterator[tuple[str, str]]:
    """Each value that the server is given, with the name that it is given under, if any."""
    settings = [*config.env.items(), *config.headers.items(), *config.variables.items()]
    settings.append(("", config.url))
    for previous, argument in pairwise(("", *config.args)):
        is_flag_value = re.fullmatch(r"-[\w-]+", previous) and not argument.startswith("--")
        settings.append((previous if is_flag_value else "", argument))
    for name, value in settings:
        yield name, value
        yield from _INNER_SETTING.findall(value)


def _is_secret_setting(name: str) -> bool:
    if name == "PWD" or _DESCRIPTIVE_ENDING.search(name):
        return False
    return bool(re.search(_SECRET_WORDS, _OTHER_SENSES.sub("", name), re.IGNORECASE))


def _is_existing_path(value: str) -> bool:
    # Unlike Path.exists, this does not raise for a value that is too long to be a path.
    return os.path.isabs(value) and os.path.exists(value)  # noqa: PTH110, PTH117


def _looks_like_key(value: str) -> bool:
    parts = re.split("[-_=]", value)
    return bool(_LONG_CODE.fullmatch(value)) and not all(
        len(part) < 16 and _NAME_PART.fullmatch(part) for part in parts
    )


def _could_be_ordinary(value: str) -> bool:
    if len(value) < _MIN_DISTINCTIVE_LENGTH:
        return True
    return bool(_ORDINARY.fullmatch(value)) and not _MADE_UP_WORD.search(value)


def _spellings(secret: str) -> set[str]:
    """As it is, inside a JSON string, and inside an address."""
    in_json = (json.dumps(secret, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False))
    return {secret, *in_json, quote(secret, safe="", errors="replace")}
