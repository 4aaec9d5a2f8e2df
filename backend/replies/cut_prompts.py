"""Telling that a server dropped part of a prompt, when all that it reports is a count of tokens."""

import re
from collections.abc import Iterable
from typing import Any

from kvchat.backend.errors import ContextOverflow

# Scripts without spaces: Thai, Lao, Tibetan, Myanmar, Khmer and kana; then Chinese characters.
_UNSPACED, _HAN = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff", "\u3400-\u9fff"
_PUNCTUATION = r"!-/:-@\[-`{-~"
_LETTER = rf"[^\s0-9{_PUNCTUATION}{_UNSPACED}{_HAN}\u3000-\u303f\uff00-\uff20]"
# Tokenisers first split text into words, numbers and runs of punctuation, and no token spans two
# of these. One mark before a word can be part of the word's token, as in ".append".
_AT_LEAST_A_TOKEN = re.compile(
    rf"[{_UNSPACED}]{{1,8}}|[{_HAN}]{{1,3}}|[{_PUNCTUATION}]?{_LETTER}+(?:'{_LETTER}+)?|"
    rf"[0-9]{{1,4}}|[{_PUNCTUATION}]+"
)
# Gemma has one token for each common tag, so tags are not counted.
_HTML_TAG = re.compile(r"</?[a-z0-9]{1,10}>")
# Allows for tokenisers that split text in another way.
_CERTAIN_SHARE = 0.9
# No server has a smaller context, so a low count for a shorter prompt is no sign of a cut.
_SMALLEST_CONTEXT = 256
# Each request repeats the chat's older messages, so their counts are remembered. The key is a
# text's hash, so that long texts are not kept in memory.
_known_counts: dict[int, int] = {}
_MAX_KNOWN_COUNTS = 20_000


class PromptCut(ContextOverflow):
    """The server answered, but to a prompt of which it had dropped a part."""

    def __init__(self, read: int, fewest: int) -> None:
        super().__init__(None, read)
        self.problem = (
            f"The server read only {read:,} tokens of a chat of at least {fewest:,} and dropped "
            "the rest, so its reply does not answer the chat."
        )
        self.next_step = (
            "Raise the server's context length. Or give that length as --ctx-size and make room "
            "with /compact (ask: --overflow compact or --overflow latest)."
        )
        self.args = (f"{self.problem} {self.next_step}",)


def check_whole_prompt_was_read(read: int, fewest: int) -> None:
    if read < fewest and fewest > _SMALLEST_CONTEXT:
        raise PromptCut(read, fewest)


def fewest_tokens(messages: Iterable[dict[str, Any]]) -> int:
    """A count that no tokeniser goes below. The messages hold no images."""
    return int(sum(_fewest_in(message["content"]) for message in messages) * _CERTAIN_SHARE)


def _fewest_in(text: str) -> int:
    if (count := _known_counts.get(hash(text))) is None:
        if len(_known_counts) >= _MAX_KNOWN_COUNTS:
            _known_counts.clear()
        count = len(_AT_LEAST_A_TOKEN.findall(_HTML_TAG.sub(" ", text)))
        _known_counts[hash(text)] = count
    return count
