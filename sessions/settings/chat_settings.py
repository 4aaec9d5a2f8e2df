"""What a chat can remember. The same names serve `config.toml`, presets and `/set`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from kvchat.backend.errors import ConfigError
from kvchat.backend.prompt.thinking import EFFORTS
from kvchat.backend.settings import setting
from kvchat.sessions.settings.validation import build, check_names, checked, without_secrets

SAMPLERS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
)
# The words that choose no set of tools.
NO_TOOLS = ("none", "off")
# These name files, programs and hosts, so they are never taken from an imported file.
LOCAL_SETTINGS = ("model", "server", "url", "slot_dir", "llama_server", "mmproj")


@dataclass(frozen=True)
class ChatSettings:
    """None leaves a setting to the next source in line. A wrong value raises ConfigError."""

    model: str | None = setting(
        None, "A GGUF path, a Hugging Face name or a catalogue name.", locator=True
    )
    server: str | None = setting(None, "The name of a `[servers.NAME]` profile.", locator=True)
    url: str | None = setting(
        None, "A running server to use in place of kvchat's engine.", url=True
    )
    slot_dir: str | None = setting(
        None, "That server's `--slot-save-path`, as seen from here.", locator=True
    )
    llama_server: str | None = setting(
        None, "Your own llama-server program, for kvchat to start.", locator=True
    )
    ctx_size: int | None = setting(
        None, "A fixed context, in tokens. Default: it grows as the chat does.", least=64
    )
    system: str | None = setting(None, "The system prompt.")
    date: str | None = setting(
        None, "A fixed date to tell the model. Default: the true one.", date=True
    )
    exact: bool | None = setting(None, "Bit-identical replies whatever the cache holds.")
    thinking: bool | None = setting(None, "Whether a reasoning model thinks first.")
    seed: int | None = setting(
        None, "Sampling seed. Default: a new one for each reply.", least=0, most=2**32 - 2
    )
    max_tokens: int | None = setting(
        None, "Longest reply. Default: the model's limit, or a server's.", least=1, most=2**31 - 1
    )
    temperature: float | None = setting(None, "Randomness; 0 takes the likeliest token.", least=0)
    top_k: int | None = setting(None, "Sample among this many tokens.", least=0, most=2**31 - 1)
    top_p: float | None = setting(None, "Sample within this probability mass.", least=0, most=1)
    min_p: float | None = setting(
        None, "Drop tokens below this share of the best.", least=0, most=1
    )
    repeat_penalty: float | None = setting(None, "Discourages recent tokens; 1 is off.", least=0)
    presence_penalty: float | None = setting(None, "Discourages any token seen.", least=-2, most=2)
    frequency_penalty: float | None = setting(
        None, "Discourages frequent tokens.", least=-2, most=2
    )
    stop: tuple[str, ...] | None = setting(
        None, 'Texts that end a reply, such as `END "\\nUser:"`, or a list.', texts=16
    )
    mmproj: str | None = setting(
        None, "The model's image projector, where it is not found by itself.", locator=True
    )
    reasoning_effort: str | None = setting(
        None, "How hard a model thinks, if it takes an effort.", choices=EFFORTS
    )
    thinking_budget: int | None = setting(
        None, "Most tokens of reasoning. The model must then answer.", least=0, most=2**31 - 1
    )
    follow_date: bool | None = setting(
        None, "Tell the model when the date has changed. Setting `date` turns it off."
    )

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None:
                object.__setattr__(self, field.name, checked(field, value, field.name))

    def chosen(self) -> dict[str, Any]:
        """The settings that have a value."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: value for name, value in values if value is not None}

    def with_values(self, values: Mapping[str, object]) -> "ChatSettings":
        """A copy with these settings changed. None clears one."""
        check_names(ChatSettings, values)
        merged = self.chosen() | dict(values)
        return build(ChatSettings, {name: v for name, v in merged.items() if v is not None})

    def over(self, base: "ChatSettings") -> "ChatSettings":
        """These settings, with gaps filled from `base`."""
        # A model name or slot folder belongs to one server, so choosing another target drops them.
        if self.url or self.server:
            if (self.url, self.server) != (base.url, base.server):
                base = replace(base, model=None, server=None, url=None, slot_dir=None)
        elif self.llama_server or (self.model or "").lower().endswith(".gguf"):
            base = replace(base, server=None, url=None, slot_dir=None)
        # A projector belongs to one model.
        if (self.model and self.model != base.model and base.model) or self.url or self.server:
            base = replace(base, mmproj=None)
        if self.date:
            base = replace(base, follow_date=None)
        return replace(base, **self.chosen())


def stored_settings(values: Mapping[str, object]) -> ChatSettings:
    """The valid ones among a chat's stored settings. The API of 0.1.0 stored any value."""
    valid: dict[str, Any] = {}
    for field in fields(ChatSettings):
        value = values.get(field.name)
        # Dropping the address instead would move the chat to another model without a word.
        if field.name == "url" and isinstance(value, str) and set(value) & set("@?#"):
            try:
                checked(field, value, field.name)
            except ConfigError:
                value = without_secrets(value)
        if value is not None:
            with suppress(ConfigError):
                valid[field.name] = checked(field, value, field.name)
    return ChatSettings(**valid)
