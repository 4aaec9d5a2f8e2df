"""The code blocks of a reply."""

import re
from dataclasses import dataclass

from kvchat.sessions.markup.parser import reply_parser

# A relative path with a suffix. None of its parts is "..".
_FILE_NAME = r"(?:[\w-][\w.-]*/)*[\w-][\w.-]*\.[A-Za-z]\w{0,9}"
_NAME_IN_TITLE = re.compile(rf"""(?:^|[\s:="'])({_FILE_NAME})(?=$|[\s"'])""")
_NAME_IN_PROSE = re.compile(rf"(?:`|\*\*|^#* *)({_FILE_NAME})(?:`|:?\*\*|:?$)")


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
    lines = re.split(r"\r\n?|\n", text.rstrip())
    blocks = []
    for token in reply_parser().parse(text):
        if token.type not in ("fence", "code_block") or not token.map:
            continue
        start, end = token.map
        code = token.content and token.content.removesuffix("\n") + "\n"
        # A closed fence spans two lines more than its code.
        has_both_fences = end - start > code.count("\n") + 1
        is_closed = token.type == "code_block" or has_both_fences or end < len(lines)
        above = next((line.strip() for line in reversed(lines[:start]) if line.strip()), "")
        names = _NAME_IN_TITLE.findall(token.info) or _NAME_IN_PROSE.findall(above[-300:])
        language = "".join(token.info.lower().split()[:1])
        blocks.append(CodeBlock(code, language, names[-1] if names else "", is_closed))
    return blocks
