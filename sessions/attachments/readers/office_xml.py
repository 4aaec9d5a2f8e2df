"""Writes out as plain text what anydoc would drop from a Word, Excel or PowerPoint file."""

import re

from lxml import etree

from kvchat.sessions.attachments.readers.package import Element, Package, attribute, count
from kvchat.sessions.attachments.readers.piece import MISSING_RESULTS, PICTURES, comment_mark
from kvchat.sessions.attachments.readers.symbol_fonts import as_drawn, is_symbol_font

_SCRIPTS = {"superscript": "sup", "subscript": "sub"}
_TRUE = ("1", "true")
_DRAWING = "http://schemas.openxmlformats.org/drawingml/2006/main"
# Excel shows a negative number without its sign if its format has a second part that has none.
_UNSIGNED_NEGATIVE = re.compile(
    r"^([^;<>=]*;(?:\[[A-Za-z]+ ?\d*\])+)((?:\[[^\]]*\]|[^-−(;\[])*)(?=;|$)"
)


def rewrite_word(package: Package) -> None:
    comments = {
        attribute(each, "id"): comment_mark(attribute(each, "author"), _text(each))
        for each in _write_out_signs(package.read("word/comments.xml")).iter("{*}comment")
    }
    styled = {
        attribute(style, "styleId"): _alignment(style)
        for style in package.read("word/styles.xml").iter("{*}style")
    }
    for name in package.names(r"word/(document\d*|footnotes|endnotes)\.xml"):
        with package.editing(name) as root:
            _write_out_signs(root)
            for run in root.iter("{*}r"):
                style = attribute(run.find("{*}rPr/{*}rStyle"), "val")
                _mark_script(run, _SCRIPTS.get(_alignment(run) or styled.get(style, "")))
            for reference in list(root.iter("{*}commentReference")):
                if comment := comments.pop(attribute(reference, "id"), None):
                    _add_text_after(reference, f" {comment}")
            package.left_out[PICTURES] += count(root, "pic") or count(root, "imagedata")
            package.left_out["embedded object(s)"] += count(root, "OLEObject", "altChunk")
    package.appended += comments.values()
    for kind in ("Header", "Footer"):
        parts = map(package.read, package.names(rf"word/{kind.lower()}.*xml"))
        texts = (_text(_write_out_signs(part)) for part in parts)
        package.appended += [f"[{kind}: {text}]" for text in texts if text]


def _write_out_signs(root: Element) -> Element:
    """Word keeps some hyphens, symbols and form values outside the text. 10-20 would be 1020."""
    for run in root.iter("{*}r"):
        _redraw(run, attribute(run.find("{*}rPr/{*}rFonts"), "ascii"))
    for hyphen in list(root.iter("{*}noBreakHyphen")):
        _add_text_after(hyphen, "-")
    for sign in list(root.iter("{*}sym")):
        code, font = int(attribute(sign, "char") or "0", 16), attribute(sign, "font")
        _add_text_after(sign, as_drawn(chr(code), font))
    for field in list(root.iter("{*}fldChar")):
        if value := _form_value(field):
            # Text within the field would be taken for its instruction.
            run = etree.Element(field.getparent().tag)
            field.getparent().addprevious(run)
            _add_text_after(etree.SubElement(run, field.tag.replace("fldChar", "rPr")), value)
    return root


def _form_value(field: Element) -> str:
    """What a tick box or a list of choices shows. Empty for any other field."""
    if (box := field.find("{*}ffData/{*}checkBox")) is not None:
        states = [*box.findall("{*}checked"), *box.findall("{*}default")]
        return "[x]" if states and attribute(states[0], "val") in ("", "on", *_TRUE) else "[ ]"
    if (choices := field.find("{*}ffData/{*}ddList")) is None:
        return ""
    states = [*choices.findall("{*}result"), *choices.findall("{*}default")]
    chosen = int(attribute(states[0], "val") or 0) if states else 0
    return "".join(attribute(each, "val") for each in choices.findall("{*}listEntry")[chosen:][:1])


def _add_text_after(element: Element, words: str) -> None:
    text = etree.Element(etree.QName(etree.QName(element).namespace, "t"))
    text.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    text.text = words
    element.addnext(text)


def _redraw(run: Element, font: str) -> None:
    for text in run.iterfind("{*}t") if is_symbol_font(font) else ():
        text.text = as_drawn(text.text or "", font)


def rewrite_workbook(package: Package) -> None:
    left_out = package.left_out
    with package.editing("xl/sharedStrings.xml") as strings:
        _rewrite_runs_of_cells(strings)
    with package.editing("xl/styles.xml") as styles:
        for style in styles.iter("{*}numFmt"):
            # Such a format shows the sign by colour alone, and the text has no colours.
            style.set("formatCode", _UNSIGNED_NEGATIVE.sub(r"\1-\2", style.get("formatCode", "")))
    parts = package.related("xl/workbook.xml", "worksheet")
    for sheet in package.read("xl/workbook.xml").iter("{*}sheet"):
        if sheet.get("state", "visible") != "visible":
            left_out["hidden sheet(s)"] += 1
        elif part := parts.get(attribute(sheet, "id")):
            _rewrite_sheet(package, part)
            for name in package.related(part, "comments").values():
                package.appended += [
                    f"{sheet.get('name')}!{each.get('ref')} {comment_mark(None, _text(each))}"
                    for each in package.read(name).iter("{*}comment")
                ]
    for drawing in map(package.read, package.names(r"xl/drawings/[^/]+\.xml")):
        left_out[PICTURES] += count(drawing, "pic")
        left_out["chart(s)"] += count(drawing, "chart")
        package.appended += filter(None, map(_text, drawing.iter("{*}txBody")))


def _rewrite_runs_of_cells(root: Element) -> None:
    for run in root.iter("{*}r"):
        _redraw(run, attribute(run.find("{*}rPr/{*}rFont"), "val"))
        _mark_script(run, _SCRIPTS.get(_alignment(run)))


def _rewrite_sheet(package: Package, part: str) -> None:
    left_out = package.left_out
    with package.editing(part) as root:
        _rewrite_runs_of_cells(root)
        for row in root.iter("{*}row"):
            left_out["hidden row(s)"] += row.get("hidden") in _TRUE and len(row) > 0
        for columns in root.iter("{*}col"):
            if columns.get("hidden") in _TRUE:
                left_out["hidden column(s)"] += (
                    int(columns.get("max")) - int(columns.get("min")) + 1
                )
        for formula in list(root.iter("{*}f")):
            cell = formula.getparent()
            # A formula's saved result may be an empty string.
            if cell.tag.endswith("}c") and not cell.findtext("{*}v") and cell.get("t") != "str":
                left_out[MISSING_RESULTS] += 1
                namespace = cell.tag.removesuffix("c")
                cell[:] = []
                cell.set("t", "inlineStr")
                text = etree.SubElement(etree.SubElement(cell, f"{namespace}is"), f"{namespace}t")
                text.text = f"={formula.text or '…'}"


def rewrite_slides(package: Package) -> None:
    parts = package.related("ppt/presentation.xml", "slide")
    slides = package.read("ppt/presentation.xml").iterfind("{*}sldIdLst/{*}sldId")
    for number, slide in enumerate(slides, 1):
        # A slide has two attributes called id, and its part's is the one in a namespace.
        part = next(parts[value] for key, value in slide.items() if key.endswith("}id"))
        for name in [*package.related(part, "notesSlide").values(), part]:
            with package.editing(name) as root:
                for run in root.iter("{*}r"):
                    _redraw(run, attribute(run.find("{*}rPr/{*}latin"), "typeface"))
                    rise = float(attribute(run.find("{*}rPr"), "baseline").rstrip("%") or 0)
                    _mark_script(run, "sup" if rise > 0 else "sub" if rise < 0 else None)
                if name == part:
                    hidden = ", hidden" if root.get("show", "1") not in _TRUE else ""
                    _open_slide_with(root, f"[Slide {number}{hidden}]")
                    package.left_out[PICTURES] += count(root, "pic")
        for name in package.related(part, "comments").values():
            for comment in package.read(name).iter("{*}cm"):
                text = comment.findtext("{*}text") or _text(comment)
                package.appended.append(f"Slide {number} {comment_mark(None, text)}")


def _open_slide_with(slide: Element, text: str) -> None:
    """Anydoc does not show where a slide without a title begins."""
    namespaces = f'xmlns="{etree.QName(slide).namespace}" xmlns:a="{_DRAWING}"'
    shape = f"<sp {namespaces}><txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></txBody></sp>"
    slide.find(".//{*}spTree").insert(0, etree.fromstring(shape))


def _alignment(run: Element) -> str:
    return attribute(run.find("{*}rPr/{*}vertAlign"), "val")


def _mark_script(run: Element, tag: str | None) -> None:
    for text in run.iterfind("{*}t") if tag else ():
        if text.text and text.text.strip():
            text.text = f"<{tag}>{text.text}</{tag}>"


def _text(element: Element) -> str:
    """On one line. A run can end in the middle of a word, but a paragraph or a tab cannot."""
    texts = []
    for each in element.iter("{*}t", "{*}p", "{*}tab", "{*}br"):
        if not each.tag.endswith("}t"):
            texts.append(" ")
        elif each.text:
            tag = _SCRIPTS.get(_alignment(each.getparent()))
            texts.append(f"<{tag}>{each.text}</{tag}>" if tag else each.text)
    return " ".join("".join(texts).split())
