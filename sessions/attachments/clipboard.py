"""Reads an image from the system's clipboard. A terminal pastes only text."""

import io
import time
from pathlib import Path

from kvchat.sessions.attachments.files import read_parts
from kvchat.sessions.attachments.images import image_tiles
from kvchat.sessions.attachments.material import Material
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.errors import InputError


def read_clipboard() -> Material:
    """The image, or the files that were copied. Raises InputError if there is neither."""
    files = _attachments(time.strftime("pasted-%H%M%S.png"))
    is_one_file = len({each.name for each in files}) == 1
    return Material(files[0].name if is_one_file else "clipboard", tuple(files))


def _attachments(name: str) -> list[Attachment]:
    from PIL import ImageGrab, UnidentifiedImageError

    by_path = "save the image and attach it with @."
    try:
        found = ImageGrab.grabclipboard()
        if isinstance(found, list) and found:
            return [part for path in found for part in read_parts(Path(path))]
        if found and not isinstance(found, list):
            found.save(file := io.BytesIO(), "PNG", compress_level=1, exif=found.getexif())
            return list(image_tiles(name, file.getvalue()))
    except UnidentifiedImageError:
        pass  # xclip hands over text even when it is asked for an image.
    except NotImplementedError as error:
        raise InputError(
            "This machine's clipboard cannot be read.",
            f"On a Linux desktop, install wl-clipboard or xclip. Over SSH, {by_path}",
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(f"The clipboard cannot be read: {error}", by_path.capitalize()) from error
    raise InputError("The clipboard holds no image.", "Text is pasted with the terminal's own key.")
