"""Prompts that hold images: from text to tokens, and from a prefix of those back to a request.

An engine takes images only with a prompt given as text, and aborts on a token list that has their
positions. So the text that each prompt was made from is kept, to be cut where the tokens are.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from kvchat.backend.engine.vision import Vision
from kvchat.backend.images import PLACEHOLDER, Image, has_images, image_spans, image_tokens
from kvchat.backend.tokens import Tokens, as_tokens, common_length

if TYPE_CHECKING:
    from kvchat.backend.http.api import Api


@dataclass(frozen=True)
class _Text:
    """The text before, between or after images. The engine tokenises each by itself."""

    api: "Api"
    text: str
    is_start: bool

    @cached_property
    def tokens(self) -> Tokens:
        return self.api.tokenize(self.text, self.is_start)

    def opening(self, count: int) -> str | None:
        """The text that gives exactly the first `count` tokens, if there is one."""
        if count == len(self.tokens):
            return self.text
        text = self.text.encode()[: self.token_ends[count - 1]].decode(errors="ignore")
        return text if self.api.tokenize(text, self.is_start) == self.tokens[:count] else None

    @cached_property
    def token_ends(self) -> list[int]:
        """The byte at which each token ends."""
        data, ends, at = self.text.encode(), [], 0
        for piece in self.api.pieces(self.text, self.is_start):
            # Some tokenisers add a space after a control token, and some drop one there.
            piece = piece if data.startswith(piece, at) else piece.removeprefix(b" ")
            if (found := data.find(piece, at, at + len(piece) + 8)) >= 0:
                at = found + len(piece)
            ends.append(at)
        return ends


@dataclass(frozen=True)
class _Prompt:
    tokens: Tokens
    # One more text than images.
    texts: list[_Text]
    images: list[Image]


class ImagePrompts:
    """Owns the prompts with images of one reply or job. Tokens without images pass through."""

    def __init__(self, api: "Api", vision: Vision | None) -> None:
        self._api = api
        self._vision = vision
        self._prompts: list[_Prompt] = []
        self._texts: dict[tuple[str, bool], _Text] = {}

    def tokenize(self, text: str, images: Mapping[str, Image]) -> Tokens:
        """`text` has a placeholder for each image, and `images` has them by their hash."""
        found: list[Image] = []
        texts, start = [], 0
        for match in PLACEHOLDER.finditer(text) if images else ():
            if image := images.get(match[1]):
                texts.append(self._text(text[start : match.start()], is_start=not found))
                found.append(image)
                start = match.end()
        if not found:
            return self._api.tokenize(text)
        assert self._vision is not None
        texts.append(self._text(text[start:], is_start=False))
        tokens = as_tokens(texts[0].tokens)
        for image, following in zip(found, texts[1:], strict=True):
            count = self._vision.count(self._api, image)
            tokens += image_tokens(image.sha256, self._vision.projector_token, count)
            tokens += following.tokens
        self._prompts.append(_Prompt(tokens, texts, found))
        return tokens

    def token_ends(self, text: str, images: Mapping[str, Image]) -> list[int]:
        """For each token that `tokenize` gives, the byte of `text` at which it ends."""
        ends: list[int] = []
        start = offset = 0
        for match in PLACEHOLDER.finditer(text) if images else ():
            if (image := images.get(match[1])) and self._vision:
                before = self._text(text[start : match.start()], is_start=not start)
                ends += (offset + end for end in before.token_ends)
                offset += len(text[start : match.end()].encode())
                ends += [offset] * self._vision.count(self._api, image)
                start = match.end()
        rest = self._text(text[start:], is_start=not start)
        return ends + [offset + end for end in rest.token_ends]

    def request(self, tokens: Tokens) -> dict[str, object] | None:
        """The prompt that reads exactly these tokens, which hold images. None if there is none."""
        assert self._vision is not None
        *_, last_image = image_spans(tokens)
        if last_image.stop == len(tokens):
            return None
        prompt = max(self._prompts, key=lambda each: common_length(each.tokens, tokens))
        assert common_length(prompt.tokens, tokens) == len(tokens)
        count = tokens.count(self._vision.projector_token)
        *earlier, last = prompt.texts[: count + 1]
        if (opening := last.opening(len(tokens) - last_image.stop)) is None:
            return None
        return {
            "prompt_string": self._vision.marker.join([*(each.text for each in earlier), opening]),
            "multimodal_data": [image.base64() for image in prompt.images[:count]],
        }

    def at_most(self, tokens: Tokens) -> Tokens:
        """The longest prefix at which a request can end: not in an image or a character."""
        return next(self._ends(tokens, range(len(tokens), -1, -1)))

    def at_least(self, tokens: Tokens, length: int) -> Tokens:
        """The shortest such prefix of this length or more. All of `tokens` must be one."""
        return next(self._ends(tokens, range(length, len(tokens))), tokens)

    def _ends(self, tokens: Tokens, lengths: range) -> Iterator[Tokens]:
        for length in lengths:
            if length and tokens[length - 1] < 0:
                continue
            if not has_images(prefix := tokens[:length]) or self.request(prefix):
                yield prefix

    def _text(self, text: str, is_start: bool) -> _Text:
        return self._texts.setdefault((text, is_start), _Text(self._api, text, is_start))
