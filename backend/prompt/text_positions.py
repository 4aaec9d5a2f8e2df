"""Where files and lines lie among a prompt's tokens.

Parts are found by searching the rendered prompt, since a template may trim or escape them. A part
that is missed or misplaced costs only a less useful save point: any prefix is a valid state.
"""

from bisect import bisect_right

from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.prompt.parts import Content, File, PipedInput
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.tokens import Tokens, common_length

# A part is recognised by this many bytes at each of its ends.
_SAMPLE_BYTES = 48


class TextPositions:
    """All positions that it takes and gives are counts of tokens."""

    def __init__(self, renderer: PromptRenderer, history: History, tokens: Tokens) -> None:
        rendered = renderer.tokens(history)
        if len(rendered) < len(tokens) or common_length(rendered, tokens) < len(tokens):
            # These are the tokens of a finished turn, which only a later message shows.
            history = history.then(HistoryMessage.of("user", "§"))
            rendered = renderer.tokens(history)
        self._text, ends = renderer.text_and_token_ends(history)
        self._token_ends = ends[: common_length(rendered, tokens)]
        self._parts = _find_parts(history, self._text)

    def file_ends(self) -> list[int]:
        return [self._before(end) for part, _, end in self._parts if isinstance(part, File)]

    def starts_around(self, position: int) -> list[int]:
        """The start of the file or piped input that holds this token, if any, then of its line."""
        if not 0 < position <= len(self._token_ends):
            return []
        # White space is tokenised by what follows it, so the real difference comes after it.
        offset = len(self._text) - len(self._text[self._token_ends[position - 1] :].lstrip())
        starts = [
            start
            for part, start, end in self._parts
            if isinstance(part, File | PipedInput) and start <= offset < end
        ]
        starts.append(self._text.rfind(b"\n", 0, offset) + 1)
        return [min(self._before(start), position) for start in starts]

    def _before(self, offset: int) -> int:
        """The tokens before this byte, less the white space that could merge with what follows."""
        while offset and self._text[offset - 1 : offset].isspace():
            offset -= 1
        return bisect_right(self._token_ends, offset)


def _find_parts(history: History, prompt: bytes) -> list[tuple[Content, int, int]]:
    """Each part of the user's messages, with the bytes at which it starts and ends."""
    found, cursor = [], 0
    for message in history.messages:
        for part in message.parts_of(Content) if message.role == "user" else ():
            text = part.text.strip().encode(errors="replace")
            if not text or (start := prompt.find(text[:_SAMPLE_BYTES], cursor)) < 0:
                continue
            # Splitting control tokens makes the text longer in the prompt, never shorter.
            tail, shortest_end = text[-_SAMPLE_BYTES:], start + len(text)
            tail_start = prompt.find(tail, shortest_end - len(tail))
            cursor = max(tail_start + len(tail), shortest_end)
            found.append((part, start, cursor))
    return found
