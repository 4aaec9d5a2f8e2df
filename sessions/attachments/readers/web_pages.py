"""Web pages and EPUB books as Markdown."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import fromstring

from bs4 import BeautifulSoup, Tag, UnicodeDammit
from markdownify import MarkdownConverter

from kvchat.sessions.attachments.readers.mathml import as_tex
from kvchat.sessions.attachments.readers.piece import PICTURES, Piece

# A script, a style, a menu or a control is no part of what a page says.
_NOT_TEXT = (
    "head, title, script, style, template, svg, canvas, iframe, nav, button, dialog, "
    "[hidden], [role=navigation], [role=search], "
    # KaTeX and MediaWiki draw each formula a second time, beside its MathML.
    ".katex-mathml + .katex-html, img[class*=mwe-math-fallback]"
)
_MAX_COLUMN_SPAN = 1000
_UNSHOWN_INPUTS = ("hidden", "password", "submit", "reset", "button", "image", "search", "file")
_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408


class _Converter(MarkdownConverter):
    def convert_td(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        """A bar within a cell would push the later cells into other columns."""
        cell: str = super().convert_td(el, text.replace("|", r"\|"), parent_tags)  # type: ignore[misc]
        return cell

    convert_th = convert_td


def read_epub(path: Path) -> Iterator[Piece]:
    with zipfile.ZipFile(path) as book:

        def values(name: str, element: str, attribute: str) -> list[str]:
            found = fromstring(book.read(name)).iterfind(f".//{{*}}{element}")
            return [unquote(each.attrib[attribute]) for each in found]

        package, locks = values("META-INF/container.xml", "rootfile", "full-path")[0], []
        if "META-INF/encryption.xml" in book.namelist():
            locks = values("META-INF/encryption.xml", "CipherReference", "URI")
        ids, links = (values(package, "item", attribute) for attribute in ("id", "href"))
        files = dict(zip(ids, links, strict=True))
        for chapter in values(package, "itemref", "idref"):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(package), files[chapter]))
            if name in locks:
                raise PermissionError("DRM")
            yield read_page(book.read(name), "utf-8", titled=False)._replace(encoding="")


def read_page(html: bytes, charset: str, titled: bool = True) -> Piece:
    """Headings, lists, tables and code keep their shape. Links and pictures keep their words."""
    mended = _without_stray_bytes(html) if charset == "utf-8" else html
    decoded = UnicodeDammit(mended, user_encodings=[charset], is_html=True)
    page = BeautifulSoup(decoded.unicode_markup or "", "lxml")
    title = " ".join(page.title.get_text().split()) if titled and page.title else ""
    for formula in page.select('script[type^="math/tex"]'):
        formula.replace_with(f"${formula.string or ''}$")
    # An icon has no words, and a diagram or a chart has.
    drawings = sum(bool(each.find("text")) for each in page.select("svg"))
    for element in page.select(_NOT_TEXT):
        element.extract()
    for formula in page.find_all(re.compile(r"^(\w+:)?math$")):
        formula.replace_with(f"${as_tex(formula)}$")
    mains = [each for each in page.select("main") if each.get_text(strip=True)]
    content = mains[0] if len(mains) == 1 else page
    # Markdownify takes an empty string for the edge of a block, and drops the spaces around it.
    for picture in (pictures := content.select("img")):
        picture.replace_with(f"[image: {alt}]" if (alt := picture.get("alt")) else " ")
    for table in content.select("table"):
        _fill_row_spans(page, table)
    for control in content.select("input, select, textarea"):
        control.replace_with(f" {value} " if (value := _control_value(control)) else " ")
    for ordered in content.select("ol"):
        _label_items(ordered)
    converter = _Converter(
        strip=["a"],
        heading_style="atx",
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
        sup_symbol="<sup>",
        sub_symbol="<sub>",
    )
    text = converter.convert_soup(content)
    text = re.sub(r"\n{3,}", "\n\n", text.replace("\r\n", "\n")).strip()
    if text and title not in text[:1000]:
        text = f"{title}\n\n{text}"
    return Piece(text, {PICTURES: len(pictures) + drawings}, decoded.original_encoding or "")


def _control_value(control: Tag) -> str:
    """What has been entered in a form. Passwords and hidden fields are not on show."""
    if control.name == "select":
        return ", ".join(each.get_text(strip=True) for each in control.select("option[selected]"))
    if control.name == "textarea":
        return control.get_text()
    kind = str(control.get("type", "text")).lower()
    if kind in ("checkbox", "radio"):
        return "[x]" if control.has_attr("checked") else "[ ]"
    return "" if kind in _UNSHOWN_INPUTS else str(control.get("value", ""))


def _label_items(ordered: Tag) -> None:
    """Markdown only counts up by one. Any other list gets its labels as text."""
    items, kind = ordered.find_all("li", recursive=False), str(ordered.get("type", "1"))
    step = -1 if ordered.has_attr("reversed") else 1
    if kind == "1" and step == 1 and not any(item.has_attr("value") for item in items):
        return
    ordered.name = "ul"
    number = _number(ordered, "start", 1 if step == 1 else len(items))
    for item in items:
        number = _number(item, "value", number)
        item.insert(0, f"{_label(number, kind)}. ")
        number += step


def _label(number: int, kind: str) -> str:
    if kind.lower() not in ("a", "i") or number < 1:
        return str(number)
    label = ""
    if kind.lower() == "a":
        while number:
            number, letter = divmod(number - 1, 26)
            label = chr(ord("a") + letter) + label
    else:
        for numeral, value in _ROMAN.items():
            times, number = divmod(number, value)
            label += numeral * times
    return label.upper() if kind.isupper() else label


def _fill_row_spans(page: BeautifulSoup, table: Tag) -> None:
    """Put empty cells below one that spans rows, so that later cells stay in their columns."""
    for group in [table, *table.find_all(["thead", "tbody", "tfoot"], recursive=False)]:
        rows = group.find_all("tr", recursive=False)
        # For each column, the first row that a cell from above no longer covers.
        free_from: dict[int, int] = {}
        for number, row in enumerate(rows):
            column = 0
            for cell in row.find_all(["td", "th"], recursive=False):
                while free_from.get(column, 0) > number:
                    cell.insert_before(page.new_tag("td"))
                    column += 1
                width = min(_number(cell, "colspan") or 1, _MAX_COLUMN_SPAN)
                # A span of 0 reaches the last row.
                end = number + (_number(cell, "rowspan") or len(rows))
                free_from |= dict.fromkeys(range(column, column + width), end)
                column += width


def _number(element: Tag, attribute: str, default: int = 1) -> int:
    digits = re.match(r"\s*(\d{1,6})", str(element.get(attribute, "")))
    return int(digits[1]) if digits else default


def _without_stray_bytes(html: bytes) -> bytes:
    """One stray byte would have a whole page of UTF-8 read as some other encoding."""
    text = html.decode(errors="replace")
    not_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return text.encode() if text.count("\ufffd") * 2 < not_ascii else html
