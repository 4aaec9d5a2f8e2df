"""Checks settings against the dataclasses that define them: typed, from TOML or from Python.

It is written by hand because importing pydantic-settings would add about 200 ms to every start.
"""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import Field, fields
from datetime import date
from types import UnionType
from typing import Any, TypeVar, get_args
from urllib.parse import parse_qsl, urlsplit

from kvchat.backend.errors import ConfigError
from kvchat.backend.units import parse_bytes

T = TypeVar("T")

_SWITCH = {"true": True, "on": True, "yes": True, "1": True}
_SWITCH |= {"false": False, "off": False, "no": False, "0": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ESCAPED = {"n": "\n", "t": "\t", "\\": "\\"}
_ESCAPE = re.compile(r"\\([nt\\])")
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")
# An address is stored with its chat, so its query may hold only what is known to be no secret.
_PUBLIC_PARAMETER = re.compile(r"(api[-_]?)?version|deployment|model|project|provider|region", re.I)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# These are kvchat's to set, or would put a slot's state out of step with its record.
_RESERVED_FIELDS = (
    *("messages", "model", "prompt", "stream", "n", "n_cmpl", "n_predict"),
    *("id_slot", "cache_prompt", "n_cache_reuse", "lora"),
)


def build(kind: type[T], values: Mapping[str, object], prefix: str = "") -> T:
    """An instance of a settings class. Text is converted; a wrong name or value is refused."""
    known = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    check_names(kind, values, prefix)
    return kind(**{name: checked(known[name], v, prefix + name) for name, v in values.items()})


def check_names(kind: Any, names: Iterable[str], prefix: str = "") -> None:
    known = [prefix + field.name for field in fields(kind)]
    for name in names:
        if prefix + name not in known:
            raise unknown_name(prefix + name, known)


def table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{name} must be a section.", f"Write it as [{name}].")
    return value


def unknown_name(name: str, known: Iterable[str], noun: str = "setting") -> ConfigError:
    from difflib import get_close_matches

    known = list(known)
    if close := get_close_matches(name, known, n=1, cutoff=0.5):
        hint = f"Did you mean {close[0]}?"
    else:
        hint = f"The choices are {', '.join(known)}." if known else "Add it to config.toml."
    return ConfigError(f"There is no {noun} named {name!r}.", hint)


def without_secrets(url: str) -> str:
    """An address less its user name, password, query and fragment."""
    return re.split("[?#]", _CREDENTIALS.sub("", url if "://" in url else f"http://{url}"))[0]


def without_secrets_in_addresses(text: str) -> str:
    """`text`, with `without_secrets` applied to each address that it quotes."""
    return re.sub(r"https?://\S+", lambda found: without_secrets(found[0]), text)


def checked(field: Field[Any], value: object, name: str) -> object:
    """`value` as the field's type. Raises ConfigError if it is outside the field's limits."""
    limits = field.metadata
    if kind_of_table := limits.get("table"):
        return (_headers if kind_of_table == "headers" else _body)(table(value, name), name)
    kind = get_args(field.type)[0] if isinstance(field.type, UnionType) else field.type
    try:
        if limits.get("size") and isinstance(value, str):
            value = parse_bytes(value)
        result: Any = _texts(value) if "texts" in limits else _converted(kind, value)
    except ValueError:
        expected = _EXPECTED.get(kind, "a list of text")  # type: ignore[arg-type]
        expected = 'a size such as "5GB"' if limits.get("size") else expected
        raise ConfigError(f"{name} cannot be {value!r}.", f"Give {expected}.") from None
    if limits.get("url") and not _is_address(result):
        # The value is left out of the message: it may hold a key.
        hint = "Give http://HOST:PORT, and put any key in KVCHAT_API_KEY."
        problem = (
            "must be an HTTP address with no key in it, and no query but the likes of api-version"
        )
        raise ConfigError(f"{name} {problem}.", hint)
    if limits.get("locator") and (_CREDENTIALS.search(result) or "\0" in result):
        hint = "Give a plain name or path, and put any key in KVCHAT_API_KEY or HF_TOKEN."
        raise ConfigError(f"{name} cannot hold a password or a NUL character.", hint)
    if limits.get("date") and not is_date(result):
        hint = "Write it as YYYY-MM-DD."
    elif "texts" in limits and (len(result) > limits["texts"] or not all(result)):
        hint = f"Give up to {limits['texts']} texts, none of them empty, or [] for none."
    elif "choices" in limits and result not in limits["choices"]:
        hint = f"Choose among {', '.join(limits['choices'])}."
    elif "least" in limits and result < limits["least"]:
        hint = f"The least is {limits['least']:,}."
    elif "most" in limits and result > limits["most"]:
        hint = f"The most is {limits['most']:,}."
    else:
        return result
    raise ConfigError(f"{name} cannot be {value!r}.", hint)


def _headers(headers: dict[str, object], name: str) -> dict[str, object]:
    for header, value in headers.items():
        if not (_HEADER_NAME.fullmatch(header) and isinstance(value, str)):
            hint = 'Write each as Name = "text", or Name = "${VARIABLE}".'
            raise ConfigError(f"{name} holds something that is no header.", hint)
    return headers


def _body(body: dict[str, object], name: str) -> dict[str, object]:
    if reserved := [each for each in body if each in _RESERVED_FIELDS]:
        raise ConfigError(f"{name} cannot set {reserved[0]}.", "Remove it.")
    table(body.get("chat_template_kwargs", {}), f"{name}.chat_template_kwargs")
    try:
        json.dumps(body, allow_nan=False)
    except (TypeError, ValueError):
        raise ConfigError(f"{name} holds a value that JSON cannot.", "Put it in quotes.") from None
    return body


def _is_address(text: str) -> bool:
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        is_plain = not (parts.fragment or "@" in parts.netloc or parts.port == 0)
        query = parse_qsl(parts.query, keep_blank_values=True)
        is_plain = is_plain and all(_PUBLIC_PARAMETER.fullmatch(name) for name, _ in query)
    except ValueError:
        return False
    return is_plain and parts.scheme in ("http", "https") and bool(parts.hostname)


def is_date(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _texts(value: object) -> tuple[str, ...]:
    """A list, a list in JSON, or words quoted as for a shell, with `\\n` and `\\t` spelt out."""
    if isinstance(value, str) and value.startswith("["):
        # What is not JSON is a word, such as [INST].
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, str):
        import shlex

        words = shlex.shlex(value, posix=True)
        words.whitespace_split, words.commenters, words.escape = True, "", ""
        return tuple(_ESCAPE.sub(lambda found: _ESCAPED[found[1]], word) for word in words)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return tuple(value)
    raise ValueError(value)


def _converted(kind: object, value: object) -> Any:
    if kind is bool:
        if (switch := _SWITCH.get(str(value).lower())) is not None:
            return switch
    elif kind is int:
        return int(str(value))
    elif kind is float:
        if math.isfinite(number := float(str(value))):
            return number
    elif kind is str:
        if isinstance(value, str | date):
            return str(value)
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
    elif isinstance(value, str):
        import shlex

        return tuple(shlex.split(value))
    elif isinstance(value, list | tuple):
        return tuple(str(item) for item in value)
    raise ValueError(value)
