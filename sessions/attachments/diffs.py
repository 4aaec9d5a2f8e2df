"""The shortest clear way to tell the model how a file differs from the version that it saw."""

import difflib
import re
from dataclasses import replace
from os.path import commonprefix

from kvchat.sessions.chat.file_versions import whole_version
from kvchat.sessions.chat.records import Attachment

# A whole file is easier to read than a diff, so a diff must be clearly shorter to be sent.
_MAX_DIFF_SHARE = 0.8
_CONTEXT_LINES = 3
# Where lines are whole paragraphs, fewer unchanged lines are shown around each change.
_MAX_CONTEXT_CHARACTERS = 200
# Comparing more lines could take minutes, and no context holds them.
_MAX_COMPARED_LINES = 30_000
_HUNK_START = re.compile(r"(?<=[-+])\d+")


def as_diff_if_shorter(old: Attachment, new: Attachment) -> Attachment:
    """`new` as a diff against `old`, or as it is where that is about as short."""
    if old.image or new.image:
        return new
    # A diff of some lines of a file still numbers them as the file does.
    lines = new.origin.lines if new.origin else None
    first_line = int(lines.partition("-")[0]) if lines else 1
    diff = unified_diff(old.text, new.text, first_line)
    if diff == "":
        diff = f"No text changed. The line ends are now {new.line_ends or 'LF'}."
    if diff is None or len(diff) > _MAX_DIFF_SHARE * len(new.text):
        return new
    return replace(new, text=diff, change="diff", whole_text=new.text)


def diff_against(old: Attachment | None, diff: Attachment) -> Attachment | None:
    """What brings a model that has version `old` to the version that `diff` leads to.

    Without `old` that is the whole file. None if `old` is that version already.
    """
    new = whole_version(diff)
    if old is None:
        return new
    if diff.origin is None:
        # An imported diff no longer says which lines of its file it is about.
        return diff
    if (old.text, old.line_ends) == (new.text, new.line_ends):
        return None
    return as_diff_if_shorter(old, replace(new, change="replacement"))


def unified_diff(old: str, new: str, first_line: int = 1) -> str | None:
    """The hunks, without the header that would only repeat the name. None if there are too many."""
    before, after = _lines(old), _lines(new)
    # difflib is slow on long texts, so it gets only the lines from the first change to the last.
    start = _shared_length(before, after)
    end = _shared_length(before[start:][::-1], after[start:][::-1])
    skipped, cut = max(start - _CONTEXT_LINES, 0), max(end - _CONTEXT_LINES, 0)
    before, after = before[skipped : len(before) - cut], after[skipped : len(after) - cut]
    if max(len(before), len(after)) > _MAX_COMPARED_LINES:
        return None
    for context in range(_CONTEXT_LINES, 0, -1):
        lines = list(difflib.unified_diff(before, after, n=context))[2:]
        hunks = sum(line[0] == "@" for line in lines)
        if sum(len(line) for line in lines if line[0] == " ") <= hunks * _MAX_CONTEXT_CHARACTERS:
            break
    return "".join(_finished(line, skipped + first_line - 1) for line in lines).removesuffix("\n")


def _lines(text: str) -> list[str]:
    """Unlike `splitlines`, only LF ends a line, as in an editor."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _shared_length(first: list[str], second: list[str]) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071


def _finished(line: str, offset: int) -> str:
    if line[0] == "@":
        return _HUNK_START.sub(lambda number: str(int(number[0]) + offset), line)
    if line.endswith("\n"):
        return line
    return line + ("\n" if line[0] == " " else "\n\\ No newline at end of file\n")
