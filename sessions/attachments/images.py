"""Turns any common picture into the one form that is stored and sent."""

import hashlib
import io
import math
import re
import warnings
from typing import TYPE_CHECKING

from kvchat.backend.images import Image
from kvchat.backend.units import format_bytes
from kvchat.sessions.arguments import check_type
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.errors import InputError

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGE_BYTES = 50_000_000
MAX_IMAGE_PIXELS = 120_000_000
# Print on a screenshot stays legible at this size. More costs tokens and seldom shows more.
LONGEST_SIDE = 1568
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_OPENING = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a.{0,16}\0|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*"
    rb"|\0\0\0.ftyp(avi[fs]|hei[cx]|mif1)",
    re.DOTALL,
)
_HEIC = re.compile(rb"\0\0\0.ftyp(hei[cx]|mif1)", re.DOTALL)
_LARGEST_PNG_BYTES, _LARGEST_KEPT_BYTES = 1_000_000, 4_000_000
_HARMLESS_INFO = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi"}
_LIGHT = 224
# An image is cut into tiles if it is this many times as high as wide. A phone's screen is not.
_TALL = 2.3
# A line of print that one tile cuts is whole in the next.
_TILE_OVERLAP = 64
MAX_TILES = 16


def is_image(opening: bytes) -> bool:
    """Whether a file that begins with these bytes is a picture."""
    return _OPENING.match(opening) is not None


def image_attachment(name: str, data: bytes) -> Attachment:
    """An attachment of the picture in `data`. Raises InputError if that cannot be read.

    The result is upright, opaque and free of metadata. Converting it again changes no byte.
    """
    check_type("name", name, str)
    check_type("data", data, bytes)
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(
            f"{name} is {format_bytes(len(data))}, and the limit for an image is "
            f"{format_bytes(MAX_IMAGE_BYTES)}.",
            "Attach a smaller copy.",
        )
    import PIL.Image

    try:
        # Pillow warns of large sizes and odd metadata, and both are dealt with here.
        with warnings.catch_warnings(action="ignore"):
            return Attachment(name, _note_of_frames(data), image=_converted(data))
    except PIL.Image.DecompressionBombError as error:
        raise InputError(
            f"{name} has over {MAX_IMAGE_PIXELS // 10**6} million pixels.", "Attach a smaller copy."
        ) from error
    # Each of Pillow's decoders has errors of its own.
    except Exception as error:
        problem = "is a HEIC image, which cannot be read" if _HEIC.match(data) else None
        raise InputError(
            f"{name} {problem or 'is damaged, or is no image of a known kind'}.",
            "Save it as PNG or JPEG.",
        ) from error


def image_tiles(name: str, data: bytes) -> tuple[Attachment, ...]:
    """As `image_attachment`, but a tall image gives tiles, from the top down.

    Shrunk to fit in one piece, the print on a screenshot of a whole page cannot be read.
    """
    import PIL.Image
    import PIL.ImageOps

    # This also refuses whatever cannot be read.
    whole = image_attachment(name, data)
    assert whole.image is not None
    if whole.image.height < max(LONGEST_SIDE, _TALL * whole.image.width):
        return (whole,)
    with warnings.catch_warnings(action="ignore"):
        original = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        picture = _opaque(PIL.ImageOps.exif_transpose(original))
    picture.thumbnail((LONGEST_SIDE, picture.height), PIL.Image.Resampling.LANCZOS)
    picture.info.clear()
    # Shrinking by a fifth leaves print readable, and saves a tile that would be nearly empty.
    if picture.height <= 1.25 * LONGEST_SIDE:
        return (whole,)
    count = math.ceil((picture.height - _TILE_OVERLAP) / (LONGEST_SIDE - _TILE_OVERLAP))
    step = math.ceil((picture.height - _TILE_OVERLAP) / count)
    left_out = f"all below tile {MAX_TILES} of {count}" if count > MAX_TILES else None
    tiles = []
    for index in range(min(count, MAX_TILES)):
        bottom = min((index + 1) * step + _TILE_OVERLAP, picture.height)
        tile = picture.crop((0, index * step, picture.width, bottom))
        text = f"{whole.text}Tile {index + 1} of {count}, from the top.\n"
        image = _converted(_saved(tile, "PNG"))
        tiles.append(Attachment(name, text, image=image, left_out=left_out))
    return tuple(tiles)


def readable_image(name: str, data: bytes) -> Attachment | None:
    """As `image_attachment`, for data that came unasked and may be anything."""
    try:
        return image_attachment(name, data) if is_image(data) else None
    except InputError:
        return None


def _note_of_frames(data: bytes) -> str:
    """Tells the model and the user that an animation or a scan has more than is sent."""
    import PIL.Image

    picture = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    # A camera's MPO file holds one photo, with previews of it.
    if picture.format == "MPO" or not getattr(picture, "is_animated", False):
        return ""
    return f"Only the first {'page' if picture.format == 'TIFF' else 'frame'} is shown.\n"


def _converted(data: bytes) -> Image:
    import PIL.Image
    import PIL.ImageOps

    picture: PIL.Image.Image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    if picture.width * picture.height > MAX_IMAGE_PIXELS:
        raise PIL.Image.DecompressionBombError
    kind, fits = picture.format, max(picture.size) <= LONGEST_SIDE
    picture.draft(None, (LONGEST_SIDE, LONGEST_SIDE))
    picture.load()
    is_plain = picture.mode == "RGB" and picture.info.keys() <= _HARMLESS_INFO
    if not (kind in ("PNG", "JPEG") and fits and is_plain and len(data) <= _LARGEST_KEPT_BYTES):
        # The engine ignores both a camera's rotation and transparency.
        picture = _opaque(PIL.ImageOps.exif_transpose(picture))
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE), PIL.Image.Resampling.LANCZOS)
        picture.info.clear()
        is_photo = kind in ("JPEG", "MPO")
        kind, data = ("JPEG", b"") if is_photo else ("PNG", _saved(picture, "PNG"))
        if is_photo or len(data) > _LARGEST_PNG_BYTES:
            kind, data = "JPEG", _saved(picture, "JPEG")
    return Image(hashlib.sha256(data).hexdigest(), f"image/{kind}".lower(), *picture.size, data)


def _opaque(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image
    import PIL.ImageStat

    if picture.mode.startswith("I"):
        # Converting 16-bit grey directly would turn all but the darkest to white.
        picture = picture.convert("I").point(lambda value: value / 256)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    picture = picture.convert("RGBA")
    alpha = picture.getchannel("A")
    visible = PIL.ImageStat.Stat(picture.convert("L"), alpha)
    # A white logo would vanish on white.
    is_light = visible.count[0] and visible.extrema[0][0] > _LIGHT
    flat = PIL.Image.new("RGB", picture.size, "black" if is_light else "white")
    flat.paste(picture, mask=alpha)
    return flat


def _saved(picture: "PIL.Image.Image", kind: str) -> bytes:
    picture.save(file := io.BytesIO(), kind, quality=90)
    return file.getvalue()
