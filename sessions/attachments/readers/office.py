"""Word, Excel, PowerPoint, OpenDocument and RTF files as Markdown, through anydoc.

Anydoc drops some content without a word, and reads 10³ as 103. So each file is first rewritten,
in memory, with that content as plain text, and what cannot be written out is counted.
"""

import re
from pathlib import Path
from typing import cast

import anydoc

from kvchat.sessions.attachments.readers import office_xml, open_document
from kvchat.sessions.attachments.readers.package import Package
from kvchat.sessions.attachments.readers.piece import Piece
from kvchat.sessions.attachments.readers.rtf import rewrite_rtf

_REWRITERS = {
    "docx": office_xml.rewrite_word,
    "xlsx": office_xml.rewrite_workbook,
    "pptx": office_xml.rewrite_slides,
    **dict.fromkeys(["odt", "ods", "odp"], open_document.rewrite),
}
_MARKUP = re.compile(
    # A backslash in code or in a formula escapes nothing.
    r"(?P<literal>^```.*?^```|`[^`\n]+`|\$\$.+?\$\$|\$[^$\n]+\$(?!\d))"
    r"|\\(?P<escaped>[!-/:-@\[-`{}~])"
    r"|!?\[(?P<label>(?:\\.|[^\[\]\\\n])*)\]\((?:<[^>\n]*>|[^)\s]*)\)"
    r"|(?P<ampersand>&)amp;"
    r'|<a id="[^"\n]*"></a>',
    re.DOTALL | re.MULTILINE,
)
# Anydoc gives a table an empty header unless the file marks a row as one.
_EMPTY_HEADER = re.compile(r"^\|(?: +\|)+\n(\|(?: --- \|)+\n)(\|.*\n)", re.MULTILINE)


def read_office(path: Path, format: str) -> Piece:
    if format == "rtf":
        data, left_out = rewrite_rtf(path.read_bytes())
        return Piece(_markdown(data, format), left_out)
    package = Package(path)
    _REWRITERS[format](package)
    text = _markdown(package.zipped(), format)
    return Piece("\n\n".join([text, *dict.fromkeys(package.appended)]), package.left_out)


def _markdown(data: bytes, format: str) -> str:
    # Any other choice of OCR would upload the file.
    text = anydoc.to_markdown_bytes(data, cast("anydoc.Format", format), ocr="reject")
    text = _EMPTY_HEADER.sub(r"\2\1", _plain(text) + "\n")
    return text.replace("</sup><sup>", "").replace("</sub><sub>", "").strip()


def _plain(markdown: str) -> str:
    """Without escapes and the targets of links, as a web page's text is."""

    def plain(found: re.Match[str]) -> str:
        kept = found["literal"] or found["escaped"] or found["ampersand"]
        return kept or _plain(found["label"] or "")

    return _MARKUP.sub(plain, markdown)
