"""Converting pictures, keeping them with a chat, and carrying them in exports."""

import io
import json

import PIL.Image
import pytest

from kvchat.backend.home import Home
from kvchat.sessions import Attachment, ChatSettings, Workspace, image_attachment
from kvchat.sessions.attachments.images import LONGEST_SIDE, is_image
from kvchat.sessions.attachments.material import read_material
from kvchat.sessions.errors import InputError
from tests.support.vision import encoded, picture

ORIENTATION, CAMERA = 0x112, 0x110


def converted(data):
    image = image_attachment("a", data).image
    assert is_image(data)
    assert image_attachment("a", image.data).image.data == image.data
    opened = PIL.Image.open(io.BytesIO(image.data))
    assert (opened.mode, opened.size) == ("RGB", (image.width, image.height))
    assert opened.get_format_mimetype() == image.media_type in ("image/png", "image/jpeg")
    return opened


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_every_format_becomes_one_that_engines_read(kind):
    red = encoded(PIL.Image.new("RGB", (40, 30), "red"), kind)
    assert converted(red).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=8)


def test_a_photo_is_turned_upright_and_loses_its_metadata():
    photo, exif = PIL.Image.new("RGB", (64, 32), "black"), PIL.Image.Exif()
    photo.paste("white", (0, 0, 32, 32))
    exif[ORIENTATION], exif[CAMERA] = 6, "Pocket 9"
    upright = converted(encoded(photo, "JPEG", exif=exif))
    assert upright.size == (32, 64) and not upright.getexif()
    assert upright.getpixel((16, 8))[0] > 200 > upright.getpixel((16, 56))[0]


@pytest.mark.parametrize(("ink", "backdrop"), [(0, 255), (255, 0)])
def test_a_drawing_on_nothing_stays_visible(ink, backdrop):
    drawing = PIL.Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    drawing.putpixel((1, 1), (ink, ink, ink, 255))
    flat = converted(encoded(drawing))
    assert (flat.getpixel((1, 1)), flat.getpixel((5, 5))) == ((ink,) * 3, (backdrop,) * 3)


def test_deep_grey_keeps_its_shade_and_a_large_picture_its_shape():
    assert converted(encoded(PIL.Image.new("I;16", (8, 8), 2**15))).getpixel((0, 0)) == (128,) * 3
    assert converted(picture(size=(4000, 100))).size == (LONGEST_SIDE, 39)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (picture()[:300], "damaged"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (encoded(PIL.Image.new("1", (12_000, 11_000)), "TIFF", compression="group4"), "pixels"),
    ],
    ids=["cut", "heic", "huge"],
)
def test_what_cannot_be_read_is_refused_with_its_cause(data, problem):
    assert is_image(data)
    with pytest.raises(InputError, match=problem):
        image_attachment("a", data)


def test_text_that_opens_like_a_picture_is_text():
    assert not any(map(is_image, [b"BMW sales, 2025\n", b"GIF89a is a format from 1989.\n"]))


def chat_with(workspace, *files):
    chat = workspace.new_chat(ChatSettings())
    chat.post("Look.", files)
    return chat.chat.id


def copies(home, image):
    files = (path for path in home.data.rglob("*") if path.is_file())
    return sum(path.read_bytes().count(image.data[40:140]) for path in files)


def test_an_image_is_stored_once_and_erased_with_its_last_chat(home):
    file = image_attachment("a.png", picture())
    with Workspace(home) as workspace:
        first, second = chat_with(workspace, file), chat_with(workspace, file, file)
        workspace.store.delete_chat(first)
    with Workspace(home) as workspace:
        record = workspace.store.load(second)
        assert [each.data for each in record.messages[0].images] == [file.image.data] * 2
        branch = workspace.store.delete_branch(second, record.messages[0].id)
        assert copies(home, file.image) == 0
        workspace.store.restore_branch(second, branch)
        assert workspace.store.load(second).messages[0].images[0].data == file.image.data
        assert copies(home, file.image) > 0
        workspace.store.delete_chat(second)
    assert copies(home, file.image) == 0


@pytest.mark.parametrize("kind", ["json", "openai", "markdown", "html"])
def test_images_travel_in_exports(home, tmp_path, kind):
    file, out = image_attachment("a.png", picture()), tmp_path / "out"
    with Workspace(home) as workspace:
        workspace.export_file(
            [chat_with(workspace, file, Attachment("b.txt", "Words."))], kind, out
        )
    assert file.image.data_url() in out.read_text() and "Words." in out.read_text()
    if kind in ("json", "openai"):
        with Workspace(Home.under(tmp_path / "other")) as workspace:
            (chat_id,) = workspace.import_files([out]).chat_ids
            assert workspace.store.load(chat_id).messages[0].images[0].data == file.image.data


def test_an_export_whose_image_is_damaged_says_so(home, tmp_path):
    out = tmp_path / "out.json"
    with Workspace(home) as workspace:
        workspace.export_file([chat_with(workspace, image_attachment("a", picture()))], "json", out)
        document = json.loads(out.read_text())
        document["messages"][0]["attachments"][0]["image"] = "data:image/png;base64,AAAA"
        out.write_text(json.dumps(document))
        with pytest.raises(InputError, match="an image cannot be read"):
            workspace.import_files([out])


def test_a_folder_leaves_pictures_out_and_a_glob_for_them_does_not(tmp_path):
    (tmp_path / "notes.txt").write_text("Words.")
    (tmp_path / "shot.webp").write_bytes(picture(format="WEBP"))
    assert [each.image for each in read_material(tmp_path).attachments] == [None]
    for named in ("*.webp", "shot.webp"):
        (file,) = read_material(f"{tmp_path}/{named}").attachments
        assert (file.image.media_type, file.image.width) == ("image/png", 256)


@pytest.mark.parametrize(("kind", "part"), [("GIF", "frame"), ("TIFF", "page")])
def test_the_model_and_the_user_are_told_of_frames_that_are_not_sent(tmp_path, kind, part):
    first, second = (PIL.Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "many", kind, save_all=True, append_images=[second])
    first.save(tmp_path / "one", kind)
    many = read_material(tmp_path / "many")
    assert many.attachments[0].text == f"Only the first {part} is shown.\n"
    assert f"only the first {part} is shown" in many.facts
    assert read_material(tmp_path / "one").attachments[0].text == ""
