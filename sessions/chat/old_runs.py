"""Brings a run that 0.1.0 or 0.2.0 recorded up to date, in the database or in an imported file."""

from collections.abc import Mapping
from typing import Any

from kvchat.backend.prompt.chat_defaults import THINKING_WORDS, ChatDefaults

# 0.2.0 put this among a run's conditions. It is absent from those of 0.1.0, which had no defaults.
_MARK_OF_DEFAULTS = "model_defaults"


def with_chat_defaults(
    conditions: Mapping[str, str], settings: Mapping[str, Any]
) -> dict[str, str]:
    """A run's conditions, with the defaults that were in force when it was made."""
    upgraded = dict(conditions)
    if "model" not in upgraded or "default_thinking" in upgraded:
        return upgraded
    if upgraded.pop(_MARK_OF_DEFAULTS, None) is None:
        defaults = ChatDefaults(
            thinking=THINKING_WORDS[None], off_lowers_effort=False, catalogue_sampling=False
        )
    elif upgraded.get("engine") != "own" or {"thinking", "reasoning_effort"} & settings.keys():
        # A server or the chat itself decided on thinking, so the run does not show the default.
        defaults = ChatDefaults()
    else:
        arguments = settings.get("template_arguments")
        sent = arguments.get("enable_thinking") if isinstance(arguments, dict) else None
        defaults = ChatDefaults(thinking=THINKING_WORDS[sent if isinstance(sent, bool) else None])
    return upgraded | defaults.as_conditions()
