"""The built-in set `files`: list, read and search under the working folder. It never writes."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice, takewhile
from pathlib import Path

from kvchat.sessions.attachments.documents import HTML, kind_by_name, kind_of
from kvchat.sessions.attachments.files import Unattachable, read_text
from kvchat.sessions.attachments.folders import (
    SECRET,
    Entry,
    FolderRule,
    LeftOut,
    describe_left_out,
    reason_in_text,
)
from kvchat.sessions.attachments.material import MAX_DOCUMENTS
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.chat.tools import Tool
from kvchat.sessions.decoding import SAMPLE_BYTES, decode_text, is_binary
from kvchat.sessions.errors import InputError
from kvchat.sessions.tools.toolset import Arguments, ToolError, ToolResult, new_tool, on_thread

FILES = "files"
_MAX_FILE_BYTES = 10_000_000
_MAX_ENTRIES = 1000
_MAX_MATCHES = 200
_MATCH_CHARACTERS = 240
# After a path, as for `--attach`: the file's own text, even if it is a web page or a notebook.
_SOURCE = ":1-"


def _parameter(kind: str, description: str) -> dict[str, str]:
    return {"type": kind, "description": description}


_FOLDER = _parameter("string", "A folder. Default: the working folder.")
# By name: the description, the parameters, and those that are required.
_TOOLS: dict[str, tuple[str, dict[str, dict[str, str]], list[str]]] = {
    "list_files": ("List a folder under the working folder.", {"path": _FOLDER}, []),
    "read_file": (
        "Read a text file or a document under the working folder.",
        {
            "path": _parameter("string", "The file."),
            "first_line": _parameter("integer", "Default: 1."),
            "last_line": _parameter("integer", "Default: the end."),
        },
        ["path"],
    ),
    "search_files": (
        "Find the lines and file names that hold a text, in any case.",
        {"text": _parameter("string", "Plain text, not a pattern."), "path": _FOLDER},
        ["text"],
    ),
}


class FileTools:
    """The tools for one working folder. They see only what attaching the folder would send."""

    def __init__(self, folder: Path) -> None:
        self._root = folder.resolve()

    @property
    def scope(self) -> str:
        return str(self._root)

    def list_tools(self) -> Future[list[Tool]]:
        tools = [
            new_tool(FILES, name, description, {"properties": properties, "required": required})
            for name, (description, properties, required) in _TOOLS.items()
        ]
        return on_thread(lambda _: tools)

    def call(self, name: str, arguments: Arguments) -> Future[ToolResult]:
        return on_thread(partial(self._run, name, arguments))

    def _run(self, name: str, arguments: Arguments, is_cancelled: Callable[[], bool]) -> ToolResult:
        if name not in _TOOLS:
            raise ToolError(f"The set {FILES} no longer has the tool {name}.")
        _, properties, required = _TOOLS[name]
        given = {key: value for key, value in arguments.items() if value is not None}
        if given.keys() - properties.keys() or set(required) - given.keys():
            needs = f", and needs {required[0]}" if required else ""
            raise ToolError(f"{name} takes only {', '.join(properties)}{needs}.")
        shown = str(given.get("path", "."))
        as_source = shown.endswith(_SOURCE)
        shown = shown.removesuffix(_SOURCE)
        try:
            # A new rule for each call, since the ignore files may have changed.
            rule = FolderRule(self._root)
            path = _allowed_path(rule, shown)
            if name == "list_files":
                return ToolResult(_listing(rule, path))
            if name == "read_file":
                first, last = (_line_number(given, key) for key in ("first_line", "last_line"))
                file = _read(path, shown, as_source)
                note = _format_note(file, shown)
                if not as_source and kind_by_name(path.name) is HTML:
                    note += f"[For the page's HTML, read {shown}{_SOURCE}]\n"
                return ToolResult(note + _lines(file.text, first or 1, last))
            return ToolResult(_search(rule, path, str(given["text"]).casefold(), is_cancelled))
        except InputError as error:
            raise ToolError(error.problem) from error
        except (OSError, ValueError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not a valid path"
            raise ToolError(f"Cannot read {shown}: {cause}.") from error


class _Withheld(ToolError):
    """The model may not see this file. `reason` is as an attached folder would give it."""

    def __init__(self, shown: str, reason: str) -> None:
        super().__init__(f"{shown} is left out: {reason}.", "The user can attach it by name.")
        self.reason = reason


def _allowed_path(rule: FolderRule, shown: str) -> Path:
    """The real path, with links and `..` resolved. Raises ToolError if the model may not see it."""
    typed = rule.root / shown
    real = typed.resolve()
    if not real.is_relative_to(rule.root):
        raise ToolError(f"{shown} is outside the working folder.")
    # A link can be left out by its own name, as when `.env` points to `settings/local`.
    for step in (typed, *typed.parents):
        link = step.parent.resolve() / step.name
        if link.is_symlink() and link.is_relative_to(rule.root):
            _check(shown, rule.reason(link))
    _check(shown, rule.reason(real))
    return real.resolve(strict=True)


def _check(shown: str, reason: str | None) -> None:
    if reason:
        raise _Withheld(shown, reason)


def _read(path: Path, shown: str, as_source: bool = False) -> Attachment:
    # Opening a pipe or a device could block for ever.
    if not path.is_file():
        raise ToolError(f"{shown} is not a regular file.")
    with path.open("rb") as opened:
        head = opened.read(SAMPLE_BYTES)
    kind = None if as_source else kind_of(path.name, head)
    file = None
    if kind:
        status = path.stat()
        try:
            file = _read_document(path, shown, (status.st_mtime_ns, status.st_ctime_ns))
        except InputError:
            # The source is still worth reading, as of a page that a script fills in.
            if not kind.has_source:
                raise
    file = file or _read_plain(path, shown, head)
    _check(shown, reason_in_text(file.text))
    return file


@lru_cache(maxsize=MAX_DOCUMENTS)
def _read_document(path: Path, shown: str, version: tuple[int, int]) -> Attachment:
    """Each reading starts a process, and a model searches the same files many times."""
    return read_text(path, shown)


def _read_plain(path: Path, shown: str, head: bytes) -> Attachment:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise _Withheld(shown, f"larger than {_MAX_FILE_BYTES // 10**6} MB")
    if len(head) == SAMPLE_BYTES and is_binary(head):
        raise _Withheld(shown, "binary")
    try:
        text, encoding, line_ends = decode_text(path.read_bytes(), shown)
    except InputError as error:
        raise _Withheld(shown, "binary") from error
    return Attachment(shown, text, encoding, line_ends=line_ends)


def _read_entry(entry: Entry, as_source: bool = False) -> Attachment | str:
    """The file's text, or why there is none to show."""
    try:
        return entry.left_out or _read(entry.path, entry.relative, as_source)
    except (_Withheld, Unattachable) as error:
        return error.reason
    except (ToolError, InputError, OSError):
        return "unreadable"


def _listing(rule: FolderRule, folder: Path) -> str:
    left_out: list[LeftOut] = []

    def names() -> Iterator[str]:
        for entry in rule.entries(folder):
            name = entry.relative.removeprefix(f"{folder.relative_to(rule.root).as_posix()}/")
            # A binary or large file cannot be read, but its name is worth knowing.
            if entry.left_out or _read_entry(entry, as_source=True) == SECRET:
                left_out.append(LeftOut(name, entry.left_out or SECRET))
            else:
                yield name

    listed = _at_most(names(), _MAX_ENTRIES)
    return _left_out_note(left_out) + (listed or "There is nothing to list.")


def _search(rule: FolderRule, top: Path, text: str, is_cancelled: Callable[[], bool]) -> str:
    left_out: list[LeftOut] = []

    def matches() -> Iterator[str]:
        documents = 0
        for entry in takewhile(lambda _: not is_cancelled(), rule.walk(top)):
            is_document = not entry.left_out and kind_by_name(entry.relative) is not None
            documents += is_document
            if is_document and documents > MAX_DOCUMENTS:
                left_out.append(LeftOut(entry.relative, f"after {MAX_DOCUMENTS} documents"))
                continue
            file = _read_entry(entry)
            if not (entry.left_out or file == SECRET) and text in entry.path.name.casefold():
                yield entry.relative
            if isinstance(file, str):
                left_out.append(LeftOut(entry.relative, file))
            else:
                if file.left_out:
                    left_out.append(LeftOut(f"{entry.relative}: {file.left_out}", "in part"))
                yield from _matching_lines(file, entry.relative, text)

    found = _at_most(matches(), _MAX_MATCHES)
    return _left_out_note(left_out) + (found or "Nothing matches.")


def _matching_lines(file: Attachment, shown: str, text: str) -> Iterator[str]:
    # The encoding goes before the first match. Line ends do not show in single lines.
    note = _format_note(replace(file, line_ends=None, left_out=None), shown)
    for number, line in enumerate(file.text.split("\n"), 1):
        if (at := line.casefold().find(text)) >= 0:
            start = max(at - _MATCH_CHARACTERS // 2, 0)
            yield f"{note}{shown}:{number}: {line[start : start + _MATCH_CHARACTERS].strip()}"
            note = ""


def _format_note(file: Attachment, shown: str) -> str:
    """A note comes before the result, since the end of a long result is cut."""
    facts = [f"was read as {file.encoding}"] if file.encoding else []
    if file.line_ends:
        facts.append(f"has {file.line_ends} line ends")
    if file.left_out:
        facts.append(f"is shown without {file.left_out}")
    return f"[{shown} {', and '.join(facts)}.]\n" if facts else ""


def _left_out_note(left_out: list[LeftOut]) -> str:
    return f"[Left out: {describe_left_out(left_out)}.]\n" if left_out else ""


def _line_number(arguments: Arguments, key: str) -> int | None:
    if key not in arguments:
        return None
    if not (digits := str(arguments[key])).isdecimal():
        raise ToolError(f"{key} must be a whole number.")
    return int(digits)


def _lines(text: str, first: int, last: int | None) -> str:
    lines = text.removesuffix("\n").split("\n")
    if first > len(lines):
        raise ToolError(f"The file ends at line {len(lines)}.")
    return "\n".join(lines[first - 1 : last])


def _at_most(lines: Iterator[str], count: int) -> str:
    shown = list(islice(lines, count))
    more = [f"[Only the first {count:,} are shown.]"] if next(lines, None) else []
    return "\n".join([*shown, *more])
