"""Writes out as plain text what anydoc would drop from an OpenDocument file, or run together."""

from kvchat.sessions.attachments.readers.package import Element, Package, attribute, count
from kvchat.sessions.attachments.readers.piece import MISSING_RESULTS, PICTURES, comment_mark


def rewrite(package: Package) -> None:
    if count(package.read("META-INF/manifest.xml"), "encryption-data"):
        raise PermissionError("password")
    styles = package.read("styles.xml")
    with package.editing("content.xml") as root:
        scripts = _script_styles(styles) | _script_styles(root)
        for span in root.iter("{*}span"):
            if tag := scripts.get(attribute(span, "style-name")):
                span.text = f"<{tag}>{span.text or ''}"
                span.tail = f"</{tag}>{span.tail or ''}"
        for comment in list(root.iter("{*}annotation")):
            mark = comment_mark(comment.findtext("{*}creator"), _text(comment))
            comment[:] = []
            if comment.getparent().tag.endswith(("}p", "}h", "}span", "}a")):
                comment.tail = f" {mark}{comment.tail or ''}"
            else:
                package.appended.append(mark)
        package.left_out[PICTURES] += count(root, "image")
        package.left_out["embedded object(s)"] += count(root, "object-ole")
        package.left_out[MISSING_RESULTS] += sum(
            bool(attribute(cell, "formula")) and not (len(cell) or attribute(cell, "value-type"))
            for cell in root.iter("{*}table-cell")
        )
        is_text = root.find("{*}body/{*}text") is not None
    # A spreadsheet's header holds only its name and a page number.
    for kind in ("Header", "Footer") if is_text else ():
        texts = map(_text, styles.iter(f"{{*}}{kind.lower()}", f"{{*}}{kind.lower()}-first"))
        package.appended += [f"[{kind}: {text}]" for text in texts if text]


def _script_styles(root: Element) -> dict[str, str]:
    """By name, the styles that raise or lower text. A position is "super", "sub" or like "-33%"."""
    tags = {}
    for style in root.iter("{*}style"):
        position = attribute(style.find("{*}text-properties"), "text-position").partition(" ")[0]
        if position.strip("-0.%"):
            tags[attribute(style, "name")] = "sub" if position.startswith(("sub", "-")) else "sup"
    return tags


def _text(element: Element) -> str:
    paragraphs = ("".join(each.itertext()) for each in element.iter("{*}p", "{*}h"))
    return " ".join(" ".join(paragraphs).split())
