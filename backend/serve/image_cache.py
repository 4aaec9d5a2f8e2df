"""Clients send every image again at every turn, so converted images are kept for a while."""

import base64
import hashlib
import threading
from collections.abc import Callable, Collection

from kvchat.backend.errors import KvchatError
from kvchat.backend.images import Image
from kvchat.backend.serve.errors import ApiError

MAX_KEPT_BYTES = 128 * 2**20


class ImageCache:
    """Any thread may call it."""

    def __init__(self, convert: Callable[[bytes], Image]) -> None:
        self._convert = convert
        # By the hash of their base64 text, the least recently used first.
        self._images: dict[bytes, Image] = {}
        self._guard = threading.Lock()

    def from_address(self, address: str) -> Image:
        """Raises ApiError unless `address` is a `data:` address that holds an image."""
        kind, _, encoded = address.partition(",")
        if not (kind.startswith("data:") and kind.endswith(";base64")):
            problem = "An image must be a base64 `data:` address. No other is fetched or opened."
            raise ApiError(400, problem, param="messages")
        key = hashlib.sha256(encoded.encode()).digest()
        image = self._images.get(key) or self._converted(encoded)
        with self._guard:
            self._images.pop(key, None)
            self._images[key] = image
        return image

    def trim(self, in_use: Collection[str]) -> None:
        """Drop the oldest images beyond the limit, except those whose hashes are `in_use`.

        Dropping while a history is read would remove each image just before its turn came again.
        """
        with self._guard:
            size = sum(len(image.data) for image in self._images.values())
            for key, image in list(self._images.items()):
                if size > MAX_KEPT_BYTES and image.sha256 not in in_use:
                    del self._images[key]
                    size -= len(image.data)

    def _converted(self, encoded: str) -> Image:
        try:
            return self._convert(base64.b64decode(encoded))
        except ValueError:
            raise ApiError(400, "An image is not valid base64.", param="messages") from None
        except KvchatError as error:
            raise ApiError(400, str(error), param="messages") from None
