"""Writing text as a Markdown code block."""

import re


def fenced(text: str, language: str = "") -> str:
    """The fence is longer than any run of backticks in the text, so the text cannot end it."""
    fence = "`" + max(re.findall("`{2,}", text), key=len, default="``")
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
