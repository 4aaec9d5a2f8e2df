"""Files in a request. Clients send each again at every turn, so its text is kept for a while."""

import base64
import hashlib
import threading
from collections.abc import Callable

from kvchat.backend.errors import KvchatError
from kvchat.backend.prompt.parts import File
from kvchat.backend.serve.errors import ApiError

MAX_KEPT_CHARACTERS = 2**25
# Takes a file's name and bytes, and returns its text. Raises KvchatError.
ReadFile = Callable[[str, bytes], str]


class FileCache:
    """Any thread may call it."""

    def __init__(self, read: ReadFile) -> None:
        self._read = read
        # By the hash of their name and base64 text, the least recently used first.
        self._texts: dict[bytes, str] = {}
        self._guard = threading.Lock()

    def from_text(self, name: str, text: str) -> File:
        return File(f'<file name="{name}">\n{text}\n</file>')

    def from_address(self, name: str, address: str) -> File:
        """Raises ApiError unless `address` is base64 text, alone or in a `data:` address."""
        encoded = address.partition(",")[2] if address.startswith("data:") else address
        key = hashlib.sha256(f"{name}\0{encoded}".encode()).digest()
        text = self._texts.get(key) or self._converted(name, encoded)
        with self._guard:
            self._texts.pop(key, None)
            self._texts[key] = text
            while sum(map(len, self._texts.values())) > MAX_KEPT_CHARACTERS:
                del self._texts[next(iter(self._texts))]
        return self.from_text(name, text)

    def _converted(self, name: str, encoded: str) -> str:
        try:
            data = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            problem = f"The data of {name} is not base64. No address is fetched or opened."
            raise ApiError(400, problem) from None
        try:
            return self._read(name, data)
        except KvchatError as error:
            raise ApiError(400, str(error)) from None
