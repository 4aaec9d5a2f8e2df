"""The tools of one chat. They are frozen with it, since any change alters its whole prompt."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from kvchat.backend.prompt.history import ToolDefinition

UNKNOWN_OUTCOME = "The call was interrupted, so its outcome is unknown. It may have taken effect."


@dataclass(frozen=True, slots=True)
class Tool:
    set_name: str
    # What its set calls it.
    own_name: str
    # What the model calls it: the same, unless another tool of the chat has that name too.
    name: str
    description: str
    # A JSON schema, as text.
    parameters: str

    @property
    def definition(self) -> ToolDefinition:
        return ToolDefinition(self.name, self.description, self.parameters)


@dataclass(frozen=True)
class ChatTools:
    # Sorted by name.
    tools: tuple[Tool, ...] = ()
    # The model sees this many characters of a result, even once the tools are off. With 0, all.
    result_limit: int = 0
    # The permissions that were given for the rest of this chat.
    always: tuple[str, ...] = ()

    @cached_property
    def definitions(self) -> tuple[ToolDefinition, ...]:
        return tuple(tool.definition for tool in self.tools)

    @property
    def sets(self) -> list[str]:
        return sorted({tool.set_name for tool in self.tools})

    def of_set(self, set_name: str) -> list[Tool]:
        return [tool for tool in self.tools if tool.set_name == set_name]

    def find(self, name: str) -> Tool | None:
        return next((tool for tool in self.tools if tool.name == name), None)


class Permission(Enum):
    ONCE = "once"
    # For every call of this tool in this chat.
    ALWAYS = "always"
    # For every call in this chat of the tools that it now has from this tool's set.
    ALWAYS_SET = "always set"
    NO = "no"


@dataclass(frozen=True, slots=True)
class Refusal:
    """As `Permission.NO`, with a message from the user to the model."""

    message: str


@dataclass(frozen=True, slots=True)
class PermissionRequest:
    tool: Tool
    arguments: dict[str, object]


def named_and_sorted(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    """Tools whose names clash get their set's name in front."""
    by_origin = {(tool.set_name, tool.own_name): tool for tool in tools}
    uses = Counter(own_name for _, own_name in by_origin)
    taken = {name for name, count in uses.items() if count == 1}
    named = []
    for (set_name, name), tool in sorted(by_origin.items()):
        if uses[name] > 1:
            prefix = "".join(c if c.isascii() and c.isalnum() else "_" for c in set_name)
            name = f"{prefix}_{name}"
            while name in taken:
                name += "_"
            taken.add(name)
        named.append(replace(tool, name=name))
    return tuple(sorted(named, key=lambda tool: tool.name))
