"""The code blocks of a reply."""

import re
from dataclasses import dataclass

from kvchat.sessions.markup.parser import reply_parser

# A relative path with a suffix. None of its parts is "..".
_FILE_NAME = r"(?:[\w-][\w.-]*/)*[\w-][\w.-]*\.[A-Za-z]\w{0,9}"
_NAME_IN_TITLE = re.compile(rf"""(?:^|[\s:="'])({_FILE_NAME})(?=$|[\s"'])""")
_NAME_IN_PROSE = re.compile(rf"(?:`|\*\*|^#* *)({_FILE_NAME})(?:`|:?\*\*|:?$)")

_FENCE_LINE = re.compile(r"[ >]*(`{3,}|~{3,})[ \t]*([^`]*)")


@dataclass(frozen=True, slots=True)
class CodeBlock:
    # As the model wrote it, with the newline of its last line.
    code: str
    language: str
    # The file that the reply names for it, in the fence's title or in the line above. May be "".
    file_name: str
    # False if the reply ends inside the block.
    is_closed: bool


def find_code_blocks(text: str) -> list[CodeBlock]:
    text = re.sub(r"\r\n?", "\n", text)
    while repaired := _lengthen_outer_fence(text):
        text = repaired
    lines = text.rstrip().split("\n")
    blocks = []
    for token in reply_parser().parse(text):
        if token.type not in ("fence", "code_block") or not token.map:
            continue
        start, end = token.map
        code = token.content and token.content.removesuffix("\n") + "\n"
        # A closed fence spans two lines more than its code.
        has_both_fences = end - start > code.count("\n") + 1
        is_closed = token.type == "code_block" or has_both_fences or end < len(lines)
        if not is_closed and not code.strip():
            # The reply was cut off at the block's opening fence, so there is no code to offer.
            continue
        above = next((line.strip() for line in reversed(lines[:start]) if line.strip()), "")
        names = _NAME_IN_TITLE.findall(token.info) or _NAME_IN_PROSE.findall(above[-300:])
        language = "".join(token.info.lower().split()[:1])
        blocks.append(CodeBlock(code, language, names[-1] if names else "", is_closed))
    return blocks


def _lengthen_outer_fence(text: str) -> str | None:
    """Models put ```sh blocks inside a ```markdown block, with fences of the same length.

    Markdown would end the outer block with the first inner one, and so cut off the file. This
    returns the text with the first such block repaired, or None if it has none.
    """
    lines = text.split("\n")
    for token in reply_parser().parse(text):
        if token.type == "fence" and token.map:
            start, end = token.map
            last = _matching_fence(lines, start, token.markup)
            # A block also ends where its list item or quote does, and then no fence can mend it.
            ends_at_fence = end - start > token.content.count("\n") + 1
            if ends_at_fence and last is not None and last >= end:
                longer = token.markup + token.markup[0]
                for index in (start, last):
                    lines[index] = lines[index].replace(token.markup, longer, 1)
                return "\n".join(lines)
    return None


def _matching_fence(lines: list[str], start: int, marker: str) -> int | None:
    """The line that closes the fence at `start`, if each fence with a language opens a block."""
    depth = 1
    for index in range(start + 1, len(lines)):
        if (fence := _FENCE_LINE.fullmatch(lines[index])) and fence[1] == marker:
            depth += 1 if fence[2] else -1
            if depth == 0:
                return index
    return None
