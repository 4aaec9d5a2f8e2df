"""The user's own prompts: the files `prompts/NAME.md` beside config.toml."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from kvchat.backend.home import Home
from kvchat.sessions.errors import InputError

_MAX_BYTES = 10_000_000
# Other programs keep a prompt's description in YAML between two lines of dashes. Ordinary text
# between two such lines is part of the prompt.
_FRONT_MATTER = re.compile(
    r"\s*---[ \t]*\n((?:(?:[\w-]+:.*|[ \t#].*|- .*|)\n)*?)---[ \t]*(?:\n|\Z)"
)
_FIELD = re.compile(r"^([\w-]+):[ \t]*(?:[>|][+-]?\s+)?(.*)", re.MULTILINE)
# A price such as $5.00 is no placeholder.
_PLACEHOLDER = re.compile(r"(\\?)\$(ARGUMENTS\b|@|[1-9][0-9]{0,2}(?![0-9]|[.,][0-9]))")
_WORD = re.compile(r"""@"[^"]+"(?!\S)|(["'])(.*?)\1(?!\S)|\S+""")


@dataclass(frozen=True, slots=True)
class UserPrompt:
    template: str
    description: str
    # What the arguments are, in the words of the front matter's `argument-hint`.
    argument_hint: str = ""

    @property
    def takes_arguments(self) -> bool:
        return any(not escape for escape, _ in _PLACEHOLDER.findall(self.template))

    def expand(self, arguments: str, words: Sequence[str]) -> str:
        """The message. Words that no placeholder takes are added at its end, so none is lost."""
        used: set[int] = set()

        def fill(placeholder: re.Match[str]) -> str:
            escape, name = placeholder.groups()
            if escape:
                return f"${name}"
            # In `@$1` the argument is a path, and completion types a path with an @ of its own.
            is_path = self.template.endswith("@", 0, placeholder.start())
            if not name.isdigit():
                used.update(range(len(words)))
                return arguments.removeprefix("@") if is_path else arguments
            if int(name) > len(words):
                # With several digits and no such word, it is far more likely a price.
                return placeholder[0] if len(name) > 1 else ""
            used.add(int(name) - 1)
            word = words[int(name) - 1]
            return _as_path(word) if is_path else word

        text = _PLACEHOLDER.sub(fill, self.template).rstrip()
        left_over = (word for index, word in enumerate(words) if index not in used)
        unused = " ".join(left_over) if used else arguments
        return "\n\n".join(filter(None, [text, unused]))


def _as_path(word: str) -> str:
    path = word.removeprefix("@").strip('"')
    return f'"{path}"' if " " in path else path


def word_spans(arguments: str) -> list[tuple[int, int]]:
    """Where each word lies. Quotes around several words make them one; `don't` is no quote."""
    return [word.span(2 if word[1] else 0) for word in _WORD.finditer(arguments)]


def prompt_files(home: Home) -> dict[str, Path]:
    """Each prompt's file by its name, which is in lower case and has hyphens for spaces."""
    with suppress(OSError):
        return {
            _name(path.stem): path
            for path in sorted(_folder(home).iterdir())
            if path.suffix.lower() == ".md" and not path.name.startswith(".") and path.is_file()
        }
    return {}


def load_prompt(home: Home, name: str) -> UserPrompt:
    """Raises InputError. The name is looked up, and never used as a path."""
    files = prompt_files(home)
    if (path := files.get(_name(name)) or files.get(_name(name).removesuffix(".md"))) is None:
        known = f"The prompts are: {', '.join(files)}. " if files else ""
        raise InputError(
            f"There is no prompt named {name!r}.",
            f"{known}A prompt is a file NAME.md in {_folder(home)}.",
        )
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Correct that.") from error
    if len(raw) > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of 10 MB.", "Attach long texts instead.")
    return _parse(raw, path)


# Completion loads every prompt at each key, and finding a file's encoding is the slow part.
@lru_cache(maxsize=128)
def _parse(raw: bytes, path: Path) -> UserPrompt:
    from kvchat.sessions.decoding import decode_text

    text = decode_text(raw, str(path)).text if raw else ""
    fields: dict[str, str] = {}
    if (front := _FRONT_MATTER.match(text)) and (_FIELD.search(front[1]) or not front[1].strip()):
        fields = {name: value.strip().strip("\"'") for name, value in _FIELD.findall(front[1])}
        text = text[front.end() :]
    if not text.strip():
        raise InputError(f"{path.name} has no text.", f"Write the prompt in {path}.")
    description = fields.get("description") or text.strip().partition("\n")[0].lstrip("# ")
    return UserPrompt(text.lstrip("\n").rstrip(), description, fields.get("argument-hint", ""))


def _folder(home: Home) -> Path:
    return home.config / "prompts"


def _name(stem: str) -> str:
    return "-".join(stem.lower().split())
