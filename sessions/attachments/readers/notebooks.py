"""Jupyter notebooks as Markdown: each cell and its output, with a mark for each picture."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from kvchat.sessions.attachments.readers.piece import PICTURES, Piece
from kvchat.sessions.markup.fences import fenced

_EMBEDDED_PICTURE = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=]+|(?<=\]\()attachment:[^)\n]+")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_TEXT_TYPES = ("text/markdown", "text/latex", "text/plain")
# What Python prints for an object that only its HTML shows.
_BARE_OBJECT = re.compile(r"<[\w.]+( object)?( at 0x\w+)?>")


def read_notebook(path: Path) -> Piece:
    notebook = json.loads(path.read_bytes())
    language = notebook.get("metadata", {}).get("language_info", {}).get("name", "")
    left_out: Counter[str] = Counter()
    blocks = []
    for cell in notebook["cells"]:
        # The format allows both a string and a list of lines.
        source = "".join(cell.get("source", ""))
        if cell["cell_type"] == "code":
            blocks.append(_code_block(source, language))
            blocks += [_output(each, left_out) for each in cell.get("outputs", ())]
        else:
            source, pictures = _EMBEDDED_PICTURE.subn("[image]", source)
            left_out[PICTURES] += pictures
            blocks.append(source)
    return Piece("\n\n".join(filter(None, blocks)), left_out)


def _output(output: dict[str, Any], left_out: Counter[str]) -> str:
    data = output.get("data", {})
    if any(kind.startswith("image/") for kind in data):
        left_out[PICTURES] += 1
        return "[image]"
    if output["output_type"] == "error":
        text = "\n".join(output.get("traceback", ())) or f"{output['ename']}: {output['evalue']}"
    else:
        shown = next((data[kind] for kind in _TEXT_TYPES if kind in data), output.get("text", ""))
        text = "".join(shown)
    if "text/html" in data and (not text or _BARE_OBJECT.fullmatch(text)):
        from kvchat.sessions.attachments.readers.web_pages import read_page

        page = read_page("".join(data["text/html"]).encode(), "utf-8")
        left_out.update(page.left_out)
        text = page.text
    if data and not text:
        left_out["interactive output(s)"] += 1
    return _code_block(_COLOUR.sub("", text), "output")


def _code_block(text: str, language: str) -> str:
    return fenced(text, language) if text.strip() else ""
