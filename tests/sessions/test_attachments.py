import os
import random
import zlib

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvchat.sessions.attachments import documents
from kvchat.sessions.attachments.files import MAX_ATTACHMENT_BYTES, read_parts
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.decoding import StreamDecoder, decode_text
from kvchat.sessions.errors import InputError

TEXT = "Café “crème” – 5 €\nsecond line\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


def pdf(*pages):
    """A minimal PDF. It has no index of objects, which readers rebuild."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
    ]
    for lines in pages:
        drawing = "BT /F 12 Tf 14 TL 20 150 Td " + " ".join(f"({line}) '" for line in lines) + " ET"
        objects.append(
            "<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Resources<</Font<</F 3 0 R>>>>"
            f"/Contents {len(objects) + 2} 0 R>>"
        )
        objects.append(f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream")
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode("cp1252")


@pytest.fixture
def attach(tmp_path):
    def attach(raw, name="notes.txt"):
        (tmp_path / name).write_bytes(raw)
        return read_parts(tmp_path / name)[0]

    return attach


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_end(attach, encoding, line_end):
    named = {"\r\n": "CRLF", "\r": "CR"}.get(line_end)
    attached = attach(TEXT.replace("\n", line_end).encode(encoding))
    assert attached == Attachment("notes.txt", TEXT, line_ends=named)


@given(
    st.text(st.characters(exclude_categories=["Cc", "Cs", "Cf"])),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_text_decodes_to_itself(text, encoding):
    assert decode_text(text.encode(encoding), "x").text == text


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[31mred\x1b[0m\n" * 50,
        "N\bNA\bAM\bME\bE\n",
        "8=FIX.4.2\x019=65\x0135=A\x01",
        "a log with a stray \0 in it",
        "GIF is a format",
        "name;price\nMüller;5 €\nSøren;£3\n",
        "→←↑↓ ≤≥±",
        '<meta charset="windows-1252"> café',
    ],
)
def test_odd_text_is_still_text(text):
    assert decode_text(text.encode(), "x") == (text, None, None)


SAVED = [
    ("Завтра в школе будет собрание, приходите вовремя.", "cp1251", "Windows-1251"),
    ("今天天气很好，我们去公园散步。", "gb18030", "GB18030"),
    ("今日は天気がいいので、散歩に行きます。", "cp932", "Shift JIS"),
    ("오늘은 날씨가 좋아서 산책을 갑니다.", "cp949", "EUC-KR"),
    ("错误：文件未找到", "gb18030", "GB18030"),
    ("id;ok\n1;да\n2;нет\n", "cp1251", "Windows-1251"),
    ("Завтра в школе будет собрание, приходите вовремя.", "koi8-r", "KOI8-R"),
    ("今天天氣很好，我們去公園散步。", "big5", "Big5"),
    ("今日は天気がいいので、散歩に行きます。", "euc-jp", "EUC-JP"),
    ("Zażółć gęślą jaźń", "cp1250", "Windows-1250"),
    (TEXT, "cp1252", "Windows-1252"),
    ("\x1b[31mОшибка\x1b[0m: файл не найден, проверьте путь.", "cp1251", "Windows-1251"),
    ("Привет, мир 🙂", "utf-16-le", "UTF-16"),
    ("Привет, мир 🙂", "utf-8", None),
]


@pytest.mark.parametrize(("text", "codec", "name"), SAVED)
def test_a_file_says_what_it_was_read_as(attach, text, codec, name):
    attached = attach(text.encode(codec))
    assert (attached.text, attached.encoding) == (text, name)


@pytest.mark.parametrize(("text", "codec", "name"), SAVED)
@pytest.mark.parametrize("size", [2002, 2005])
def test_a_stream_may_be_cut_anywhere(text, codec, name, size):
    whole = f"{text}\n" * 300
    raw = whole.encode(codec)
    decoder = StreamDecoder(raw[:size])
    pieces = [decoder.decode(raw[at : at + size]) for at in range(0, len(raw), size)]
    assert ("".join(pieces) + decoder.decode(b"", final=True), decoder.encoding) == (whole, name)


def test_a_cut_off_character_spoils_no_other():
    assert decode_text("Привет, мир 🙂".encode()[:-1], "x").text == "Привет, мир �"


def test_an_accent_late_in_a_long_file_is_read(attach):
    text = "plain words\n" * 30_000 + TEXT
    assert attach(text.encode("cp1252")).text == text


@pytest.mark.parametrize(
    "raw",
    [
        random.Random(1).randbytes(4000),
        b"RIFF\x24\0\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0\x44\xac\0\0",
        b"\x7fELF\x02\x01\x01" + bytes(200),
        bytes(100),
        b"text first\n" * 1000 + bytes(5000),
    ],
    ids=range(5),
)
def test_binary_files_are_refused(attach, raw):
    with pytest.raises(InputError, match=r"notes\.txt is binary"):
        attach(raw)


def test_a_pdf_gives_its_text_whatever_its_name(attach):
    assert attach(pdf(["Café", "two"], [], ["three"]), "a.bin").text == "Café\ntwo\n\nthree"


@pytest.mark.parametrize(
    ("raw", "problem"),
    [(pdf([]), "no text.*OCR"), (b"%PDF-1.4 and no more", "damaged PDF"), (b" \n", "empty")],
    ids=range(3),
)
def test_files_with_nothing_to_read_are_refused(attach, raw, problem):
    with pytest.raises(InputError, match=problem):
        attach(raw)


def bomb(drawing):
    packed = zlib.compress(drawing, 1)
    stream = b"<</Length %d/Filter/FlateDecode>>\nstream\n%s\n" % (len(packed), packed)
    before, _, rest = pdf(["x"]).partition(b"<</Length")
    return before + stream + rest[rest.index(b"endstream") :]


@pytest.mark.parametrize(
    ("piece", "times", "limit", "problem"),
    [
        (b"(" + b"word " * 200 + b")Tj ", 30_000, {"MAX_MEMORY_BYTES": 200_000_000}, "memory"),
        (b"0 0 m 1 1 l S ", 10_000_000, {"MAX_PAGE_SECONDS": 0.2}, "page that takes over|memory"),
    ],
    ids=["text", "paths"],
)
def test_a_pdf_bomb_is_refused_and_leaves_no_process(
    attach, monkeypatch, piece, times, limit, problem
):
    monkeypatch.setattr(documents, *limit.popitem())
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match=problem):
        attach(bomb(b"BT /F 12 Tf " + piece * times + b" ET"))
    assert set(psutil.Process().children()) <= before


def test_what_is_no_file_or_too_big_is_refused(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(MAX_ATTACHMENT_BYTES * 3)
    cases = {
        "big": "30.0 MB, and the limit is 10.0 MB",
        ".": "a folder",
        "none": "Cannot read",
        "\0": "Cannot read",
    }
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        cases["pipe"] = "a pipe"
    for name, problem in cases.items():
        with pytest.raises(InputError, match=problem):
            read_parts(tmp_path / name)
