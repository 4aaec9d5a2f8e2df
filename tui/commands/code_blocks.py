"""Choosing one of a reply's code blocks, for /copy and /write."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvchat.backend.errors import KvchatError
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.wording import counted

if TYPE_CHECKING:
    from kvchat.sessions.markup.code_blocks import CodeBlock


def numbered_blocks(text: str) -> dict[str, "CodeBlock"]:
    """The blocks by their numbers as the user types them, from "1". Raises KvchatError if none."""
    from kvchat.sessions.markup.code_blocks import find_code_blocks

    if not (blocks := find_code_blocks(text)):
        raise KvchatError("That message has no code block.", "/copy copies all of it.")
    return {str(number): block for number, block in enumerate(blocks, 1)}


def choose_block(
    controller: ChatController,
    blocks: dict[str, "CodeBlock"],
    number: str,
    question: str,
    chosen: Callable[[str], None],
) -> None:
    """Call `chosen` with a block's number. The user is asked if `number` is empty among several."""
    if number and number not in blocks:
        raise KvchatError(
            f"There is no code block {number}.",
            f"That message has {counted(len(blocks), 'block')}.",
        )
    if number or len(blocks) == 1:
        chosen(number or "1")
    else:
        options = [(key, _describe(block)) for key, block in blocks.items()]
        controller.choose(question, "", options, chosen)


def _describe(block: "CodeBlock") -> str:
    size = counted(block.code.count("\n"), "line")
    facts = [block.file_name or block.language, size, block.code.strip()[:200]]
    return " · ".join(filter(None, facts))
