"""The defaults that a chat took from its model, which each reply stores among its conditions.

A chat goes on with the defaults of its last reply for as long as it stays on that model. If it
followed the catalogue instead, a change there would alter its prompt and cost it a re-read.
"""

from collections.abc import Mapping
from dataclasses import dataclass

# How `default_thinking` is stored. None leaves thinking to the chat template.
THINKING_WORDS = {True: "on", False: "off", None: "template"}
# Stored while no default has been chosen, as on a server. The catalogue's is then taken.
UNDECIDED = "undecided"


@dataclass(frozen=True)
class ChatDefaults:
    model: str = ""
    # One of THINKING_WORDS, or UNDECIDED.
    thinking: str = UNDECIDED
    # Whether thinking off means the lowest effort, for a template that takes only an effort.
    off_lowers_effort: bool = True
    # Whether the catalogue's samplers and length limit apply, in place of the engine's.
    catalogue_sampling: bool = True

    @classmethod
    def from_conditions(cls, conditions: Mapping[str, str]) -> "ChatDefaults":
        thinking = conditions.get("default_thinking", UNDECIDED)
        return cls(
            model=conditions.get("model", ""),
            thinking=thinking if thinking in THINKING_WORDS.values() else UNDECIDED,
            off_lowers_effort=conditions.get("default_off_effort") != "template",
            catalogue_sampling=conditions.get("default_sampling") != "engine",
        )

    def as_conditions(self) -> dict[str, str]:
        conditions = {"default_thinking": self.thinking}
        if not self.off_lowers_effort:
            conditions["default_off_effort"] = "template"
        if not self.catalogue_sampling:
            conditions["default_sampling"] = "engine"
        return conditions
