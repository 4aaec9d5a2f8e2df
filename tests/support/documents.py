"""Small Word and EPUB files, and folders to attach."""

import io
import zipfile

OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006"
_WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def zipped(parts):
    with zipfile.ZipFile(raw := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return raw.getvalue()


def paragraph(text, style=None):
    styled = f'<w:pPr><w:pStyle w:val="{style}"/></w:pPr>' if style else ""
    return f"<w:p>{styled}<w:r><w:t>{text}</w:t></w:r></w:p>"


def word_file(body, **parts):
    """Each of `parts`, such as `header1`, is the content of that part."""
    heading = (
        '<w:style w:type="paragraph" w:styleId="Heading1"><w:name w:val="heading 1"/></w:style>'
    )
    parts = {"document": f"<w:body>{body}</w:body>", "styles": heading} | parts
    namespaces = f'xmlns:w="{_WORD}" xmlns:m="{OFFICE}/math"'
    return zipped(
        {
            f"word/{name}.xml": f"<w:{name} {namespaces}>{content}</w:{name}>"
            for name, content in parts.items()
        }
    )


def epub(chapters, order, **more):
    """`chapters` maps an id to its body, and `order` is the ids as they are read."""
    items = "".join(f'<item id="{name}" href="text/{name}%20.xhtml"/>' for name in chapters)
    spine = "".join(f'<itemref idref="{name}"/>' for name in order)
    package = f"<manifest>{items}</manifest><spine>{spine}</spine>"
    page = '<?xml version="1.0"?><html><head><title/></head><body>{}</body></html>'
    return zipped(
        {
            "META-INF/container.xml": '<container><rootfile full-path="b/p.opf"/></container>',
            "b/p.opf": f'<package xmlns="http://www.idpf.org/2007/opf">{package}</package>',
            **{f"b/text/{name} .xhtml": page.format(body) for name, body in chapters.items()},
            **{f"META-INF/{name}.xml": content for name, content in more.items()},
        }
    )


def write_files(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
