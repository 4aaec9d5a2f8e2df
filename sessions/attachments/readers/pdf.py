"""PDFs as plain text, with their columns, superscripts, form values and comments in place."""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from kvchat.sessions.attachments.readers.pdf_layout import Box, PageLayout, Word
from kvchat.sessions.attachments.readers.piece import PICTURES, Piece, comment_mark

# PDFium gives one of these for a hyphen that ends a line, and then leaves the line break out.
_HYPHENS = (0x2, 0xFFFE)
_TICKED_FIELDS = (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON)
_CHOICE_FIELDS = (pdfium.FPDF_FORMFIELD_COMBOBOX, pdfium.FPDF_FORMFIELD_LISTBOX)
# A pop-up repeats the text of the comment that it belongs to.
_NOT_COMMENTS = (pdfium.FPDF_ANNOT_LINK, pdfium.FPDF_ANNOT_POPUP)


def read_pdf(path: Path) -> Iterator[Piece]:
    with closing(pypdfium2.PdfDocument(path)) as document:
        document.init_forms()
        is_xfa = document.get_formtype() == pdfium.FORMTYPE_XFA_FULL
        yield Piece("", {"attached file(s)": document.count_attachments(), "XFA form(s)": is_xfa})
        for page in document:
            with closing(page):
                yield _read_page(page, document.formenv)


def _read_page(page: Any, form: Any) -> Piece:
    rotation = page.get_rotation()
    layout = PageLayout()
    with closing(page.get_textpage()) as characters:
        _add_characters(layout, characters.raw, rotation)
    left_out: Counter[str] = Counter()
    pictures = _count_pictures(page.raw, pdfium.FPDFPage_CountObjects, pdfium.FPDFPage_GetObject)
    if layout.lines:
        left_out[PICTURES] = pictures
    elif pictures:
        left_out["scanned page(s)"] = 1
    comments = []
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        kind = pdfium.FPDFAnnot_GetSubtype(annotation)
        if kind == pdfium.FPDF_ANNOT_WIDGET:
            if form and (value := _field_value(form, annotation)):
                pdfium.FPDFAnnot_GetRect(annotation, rect := pdfium.FS_RECTF())
                name = _string(pdfium.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
                name = name or _string(pdfium.FPDFAnnot_GetFormFieldName, form, annotation)
                layout.add_field(name, Word(value, _upright(rect, rotation)))
        elif kind not in _NOT_COMMENTS and (text := _entry(annotation, b"Contents")):
            comments.append(comment_mark(_entry(annotation, b"T"), text))
        pdfium.FPDFPage_CloseAnnot(annotation)
    text = "\n".join([layout.text(), *comments])
    # A character beyond 16 bits can come as two halves.
    return Piece(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), left_out)


def _add_characters(layout: PageLayout, characters: Any, rotation: int) -> None:
    rect, x, y = pdfium.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    for index in range(pdfium.FPDFText_CountChars(characters)):
        code = pdfium.FPDFText_GetUnicode(characters, index)
        if code in (0x0A, 0x0D):
            layout.end_line()
        elif code == 0x20:
            layout.add_space()
        elif 0 < code <= 0x10FFFF:
            pdfium.FPDFText_GetLooseCharBox(characters, index, rect)
            pdfium.FPDFText_GetCharOrigin(characters, index, x, y)
            baseline = (y.value, -x.value, -y.value, x.value)[rotation // 90]
            character = "-" if code in _HYPHENS else chr(code)
            layout.add_character(character, _upright(rect, rotation), baseline)
            if code in _HYPHENS:
                layout.end_line()


def _upright(rect: Any, rotation: int) -> Box:
    """The rectangle as a reader sees it, once the page is turned clockwise by `rotation`."""
    box = Box(rect.left, rect.bottom, rect.right, rect.top)
    for _ in range(rotation // 90):
        box = Box(box.bottom, -box.right, box.top, -box.left)
    return box


def _field_value(form: Any, field: Any) -> str:
    kind = pdfium.FPDFAnnot_GetFormFieldType(form, field)
    if kind in _TICKED_FIELDS:
        return "[x]" if pdfium.FPDFAnnot_IsChecked(form, field) else "[ ]"
    options = pdfium.FPDFAnnot_GetOptionCount(form, field) if kind in _CHOICE_FIELDS else 0
    # A choice's value is often a code, and its label is what the user saw.
    labels = [
        _string(pdfium.FPDFAnnot_GetOptionLabel, form, field, option)
        for option in range(options)
        if pdfium.FPDFAnnot_IsOptionSelected(form, field, option)
    ]
    value = ", ".join(labels) or _string(pdfium.FPDFAnnot_GetFormFieldValue, form, field)
    return " ".join(value.split())


def _entry(annotation: Any, key: bytes) -> str:
    return _string(pdfium.FPDFAnnot_GetStringValue, annotation, key).strip()


def _string(getter: Callable[..., int], *arguments: object) -> str:
    """PDFium tells the size of a string in a first call, and writes it in a second."""
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")


def _count_pictures(parent: Any, count: Callable[..., int], get: Callable[..., Any]) -> int:
    pictures = 0
    for index in range(count(parent)):
        kind = pdfium.FPDFPageObj_GetType(child := get(parent, index))
        if kind == pdfium.FPDF_PAGEOBJ_FORM:
            within = (pdfium.FPDFFormObj_CountObjects, pdfium.FPDFFormObj_GetObject)
            pictures += _count_pictures(child, *within)
        pictures += kind == pdfium.FPDF_PAGEOBJ_IMAGE
    return pictures
