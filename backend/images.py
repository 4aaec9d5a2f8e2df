"""An image as it is stored and sent, and how it stands in a text and in a list of tokens."""

import base64
import hashlib
import re
import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from kvchat.backend.tokens import Tokens, as_tokens

# Private-use characters around an image's hash: its place in a message's text.
PLACEHOLDER = re.compile("\ue0a8([0-9a-f]{64})\ue0a9")
_IMAGE_FOLLOWS = "[The image follows in the next message.]"


@dataclass(frozen=True, slots=True)
class Image:
    """A PNG or JPEG file. To an engine the same pixels in other bytes are another image."""

    sha256: str
    media_type: str
    width: int
    height: int
    data: bytes = field(default=b"", repr=False)

    @property
    def placeholder(self) -> str:
        return f"\ue0a8{self.sha256}\ue0a9"

    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    def data_url(self) -> str:
        """The only kind of address that is sent: a server would download any other."""
        return f"data:{self.media_type};base64,{self.base64()}"


def image_part(url: str) -> dict[str, object]:
    """An image as a part of an OpenAI message."""
    return {"type": "image_url", "image_url": {"url": url}}


def projector_token(projector_digest: str) -> int:
    """The stand-in that ends every image that this projector encoded."""
    return _stand_ins(projector_digest, 1)[0]


def image_tokens(sha256: str, projector: int, count: int) -> Tokens:
    """Stand-ins for an image's `count` positions, and for the tokens that frame it.

    The engine writes -1 for every image. These are negative too, but depend on the image and the
    projector, so whatever compares tokens also tells those apart. They never reach an engine.
    """
    return as_tokens([*_stand_ins(f"{sha256} {projector} {count}", count - 1), projector])


def has_images(tokens: Tokens) -> bool:
    # No real token has a last byte that is not zero, so this needs no loop in Python.
    return bool(tokens.tobytes()[3::4].strip(b"\0"))


def ends_in_image(tokens: Tokens) -> bool:
    """No request can end there, so no state can be made there."""
    return has_images(tokens[-1:])


def encoded_by(projector: int, tokens: Tokens) -> bool:
    """Whether the images among `tokens` are this projector's. A state never mixes two."""
    return projector < 0 and projector in tokens


def stands_for(tokens: Tokens, written: Tokens, hashes: Collection[str]) -> bool:
    """Whether `tokens` are those that an engine wrote, with images of these hashes."""
    expected = as_tokens(written)
    for span in image_spans(tokens) if len(tokens) == len(written) else ():
        run = tokens[span.start : span.stop]
        if -1 not in written[span.start : span.stop]:
            return False
        while run:
            count = run.index(run[-1]) + 1
            if not any(image_tokens(each, run[-1], count) == run[:count] for each in hashes):
                return False
            run = run[count:]
        expected[span.start : span.stop] = tokens[span.start : span.stop]
    return expected == tokens


def image_spans(tokens: Tokens) -> Iterator[range]:
    """The positions of each run of stand-ins."""
    for run in re.finditer(b"[^\0]+", tokens.tobytes()[3::4]):
        yield range(*run.span())


def _stand_ins(seed: str, count: int) -> list[int]:
    numbers = struct.unpack(f"<{count}I", hashlib.shake_128(seed.encode()).digest(4 * count))
    return [-2 - number % (2**31 - 1) for number in numbers]


def with_results_images_apart(messages: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Only llama.cpp takes images in a tool's result. For others they follow as the user's."""
    for is_result, group in groupby(messages, key=lambda each: each["role"] == "tool"):
        pictures = []
        for message in group:
            if is_result and isinstance(parts := message["content"], list):
                pictures += [part for part in parts if part["type"] != "text"]
                text = "".join(part.get("text", _IMAGE_FOLLOWS) for part in parts)
                message = message | {"content": text}
            yield message
        if pictures:
            yield {"role": "user", "content": pictures}
