"""What the model gets of each kind of document. The readers are called without their process."""

import io
import json

import PIL.Image
import pytest

from kvchat.sessions.attachments.files import parts_of_bytes
from kvchat.sessions.attachments.material import attachments_of, read_material
from kvchat.sessions.attachments.readers.notebooks import read_notebook
from kvchat.sessions.attachments.readers.office import read_office
from kvchat.sessions.attachments.readers.pdf import read_pdf
from kvchat.sessions.attachments.readers.web_pages import read_epub, read_page
from kvchat.sessions.tools.files import FileTools
from tests.support.documents import OFFICE, epub, paragraph, word_file, write_files, zipped

SHEETS = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
OPEN = "urn:oasis:names:tc:opendocument:xmlns"


@pytest.fixture
def saved(tmp_path):
    return lambda data: write_files(tmp_path, {"file": data}) / "file"


def relationships(kind, *targets):
    items = "".join(
        f'<Relationship Id="r{n}" Type="{OFFICE}/relationships/{kind}" Target="{target}"/>'
        for n, target in enumerate(targets)
    )
    namespace = "http://schemas.openxmlformats.org/package/2006/relationships"
    return f'<Relationships xmlns="{namespace}">{items}</Relationships>'


def workbook(cost="<c><v>35</v></c>", styles=None):
    def text(word):
        return f'<c t="inlineStr"><is><t>{word}</t></is></c>'

    rows = f"<row>{text('Part')}{text('Cost')}</row><row>{text('Hinge')}{cost}</row>"
    rows += f'<row hidden="1">{text("Old")}</row><row>{text("All")}<c><f>B2*2</f></c></row>'
    sheets = '<sheet name="A" r:id="r0"/><sheet name="B" r:id="r1" state="hidden"/>'
    sheet = f'<worksheet xmlns="{SHEETS}"><sheetData>{rows}</sheetData></worksheet>'
    return zipped(
        {
            "xl/workbook.xml": f'<workbook xmlns="{SHEETS}" xmlns:r="{OFFICE}/relationships">'
            f"<sheets>{sheets}</sheets></workbook>",
            "xl/_rels/workbook.xml.rels": relationships("worksheet", "a.xml", "b.xml"),
            "xl/a.xml": sheet,
            "xl/b.xml": sheet,
            **({"xl/styles.xml": styles} if styles else {}),
        }
    )


def pdf(drawing, *annotations):
    fields = " ".join(f"{6 + n} 0 R" for n in range(len(annotations)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{fields}]>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 500 500]/Resources<</Font<</F 4 0 R>>>>"
        f"/Contents 5 0 R/Annots[{fields}]>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream",
        *(f"<</Type/Annot{each}>>" for each in annotations),
    ]
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF"


def placed(*words):
    return " ".join(f"BT /F 12 Tf {x} {y} Td ({text}) Tj ET" for x, y, text in words)


@pytest.mark.parametrize(
    ("markup", "tex"),
    [
        ("<mfrac><mn>3</mn><mn>4</mn></mfrac>", r"\frac{3}{4}"),
        ("<msup><mrow><mi>a</mi><mo>+</mo><mn>1</mn></mrow><mn>2</mn></msup>", "{a + 1}^{2}"),
        ("<msqrt><msub><mi>x</mi><mn>0</mn></msub></msqrt>", r"\sqrt{x_{0}}"),
        ("<mroot><mn>8</mn><mn>3</mn></mroot>", r"\sqrt[3]{8}"),
        ("<semantics><mn>5</mn><annotation encoding='application/x-tex'>5!</annotation>", "5!"),
    ],
)
def test_formulas_in_pages_and_books(saved, markup, tex):
    body = f"<p>Use <math>{markup}</math> here.</p>"
    assert read_page(body.encode(), "utf-8").text == f"Use ${tex}$ here."
    assert [each.text for each in read_epub(saved(epub({"a": body}, "a")))] == [
        f"Use ${tex}$ here."
    ]


def test_cells_stay_in_their_columns_below_a_span():
    rows = "<tr><th>a<th>b<th>c<th>d<tr><td>1<td rowspan=2 colspan=2>2<td>3<tr><td>4<td>5"
    assert read_page(f"<table>{rows}".encode(), "utf-8").text.endswith("| 4 |  |  | 5 |")


def test_a_word_file(saved):
    def run(text, properties=""):
        return f"<w:r><w:rPr>{properties}</w:rPr><w:t xml:space='preserve'>{text}</w:t></w:r>"

    def row(merge, *words):
        first = f"<w:tc><w:tcPr>{merge}</w:tcPr>{paragraph(words[0])}</w:tc>"
        return f"<w:tr>{first}<w:tc>{paragraph(words[1])}</w:tc></w:tr>"

    raised = run("6", '<w:vertAlign w:val="superscript"/>')
    half = "<m:f><m:num><m:r><m:t>n</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"
    body = f"<w:p>{run('10')}{raised}{run(' * [a](b) &amp;lt; ')}<m:oMath>{half}</m:oMath>"
    body += '<w:r><w:commentReference w:id="7"/></w:r></w:p><w:tbl>'
    body += row('<w:vMerge w:val="restart"/>', "Shed", "1") + row("<w:vMerge/>", "", "2")
    comment = f'<w:comment w:id="7" w:author="Editor">{paragraph("Too many.")}</w:comment>'
    file = word_file(f"{body}</w:tbl>", comments=comment, footer1=paragraph("Draft"))
    assert read_office(saved(file), "docx").text == (
        "10<sup>6</sup> * [a](b) &lt; $\\frac{n}{2}$ [Comment by Editor: Too many.]\n\n"
        "| Shed | 1 |\n| --- | --- |\n|  | 2 |\n\n[Footer: Draft]"
    )


def test_a_numbered_list_goes_on_after_a_paragraph(saved):
    item = '<w:p><w:pPr><w:numPr><w:ilvl w:val="0"/><w:numId w:val="1"/></w:numPr></w:pPr>'
    item += "<w:r><w:t>Rule</w:t></w:r></w:p>"
    numbering = '<w:abstractNum w:abstractNumId="0"><w:lvl w:ilvl="0"><w:start w:val="1"/>'
    numbering += '<w:numFmt w:val="decimal"/><w:lvlText w:val="%1."/></w:lvl></w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    file = word_file(item + paragraph("Aside") + item, numbering=numbering)
    assert read_office(saved(file), "docx").text == "1. Rule\n\nAside\n\n2. Rule"


def test_slides(saved):
    namespaces = 'xmlns="http://schemas.openxmlformats.org/presentationml/2006/main"'
    namespaces += ' xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main"'
    runs = '<a:r><a:t>CO</a:t></a:r><a:r><a:rPr baseline="-25000"/><a:t>2</a:t></a:r>'
    shapes = f"<cSld><spTree><sp><txBody><a:p>{runs}</a:p></txBody></sp></spTree></cSld>"
    parts = {
        "ppt/presentation.xml": f'<presentation {namespaces} xmlns:r="{OFFICE}/relationships">'
        '<sldIdLst><sldId id="9" r:id="r1"/><sldId id="8" r:id="r0"/></sldIdLst></presentation>',
        "ppt/_rels/presentation.xml.rels": relationships("slide", "a.xml", "b.xml"),
        "ppt/a.xml": f'<sld {namespaces} show="0">{shapes}</sld>',
        "ppt/b.xml": f"<sld {namespaces}>{shapes}</sld>",
    }
    assert read_office(saved(zipped(parts)), "pptx").text == (
        "[Slide 1]\n\nCO<sub>2</sub>\n\n[Slide 2, hidden]\n\nCO<sub>2</sub>"
    )


def test_open_document_text_and_rtf(saved):
    namespaces = " ".join(f'xmlns:{n}="{OPEN}:{n}:1.0"' for n in ("office", "text", "style"))
    content = f"""<office:document-content {namespaces}><office:automatic-styles>
        <style:style style:name="T"><style:text-properties style:text-position="33% 58%"/>
        </style:style></office:automatic-styles><office:body><office:text><text:p>4 m<text:span
        text:style-name="T">2</text:span><office:annotation><text:p>Sure?</text:p></office:annotation
        ></text:p></office:text></office:body></office:document-content>"""
    expected = "4 m<sup>2</sup> [Comment: Sure?]"
    assert read_office(saved(zipped({"content.xml": content})), "odt").text == expected
    rtf = rb"{\rtf1\ansi\ansicpg1251{\footer\par}\'cc\'e8\'f0 4 m{\super 2}{\*\annotation Sure?}}"
    assert read_office(saved(rtf), "rtf").text == f"Мир {expected}"


def test_a_notebook(saved):
    outputs = [
        {"output_type": "stream", "text": ["\x1b[1mok\x1b[0m\n"]},
        {"output_type": "display_data", "data": {"image/png": "QUJD" * 999, "text/plain": "<Fig>"}},
    ]
    cells = [
        {"cell_type": "markdown", "source": "See ![](data:image/png;base64,QUJD)"},
        {"cell_type": "code", "source": ["a = 1\n", "draw(a)"], "outputs": outputs},
    ]
    text, left_out, _ = read_notebook(saved(json.dumps({"cells": cells})))
    assert text == "See ![]([image])\n\n```\na = 1\ndraw(a)\n```\n\n```output\nok\n```\n\n[image]"
    assert left_out == {"picture(s)": 2}


def test_a_pdf_keeps_columns_hyphens_powers_and_form_values(saved):
    drawing = placed((20, 480, "Day"), (150, 480, "Won"), (300, 480, "Lost"))
    drawing += " " + placed((20, 466, "Mon"), (300, 466, "7"), (20, 452, "Tue"), (150, 452, "9"))
    drawing += " " + placed((20, 400, "a quite ordi-"), (20, 386, "nary line"))
    drawing += " BT /F 12 Tf 20 350 Td (10) Tj /F 8 Tf 5 Ts (6) Tj /F 12 Tf 0 Ts ( m) Tj ET "
    drawing += placed((20, 300, "Town:"), (20, 270, "Agreed:"), (20, 240, "Size:"))
    annotations = [
        "/Subtype/Widget/FT/Tx/T(town)/V(Ely)/Rect[70 295 170 315]",
        "/Subtype/Widget/FT/Btn/T(ok)/V/Yes/AS/Yes/AP<</N<</Yes 5 0 R>>>>/Rect[70 265 90 285]",
        "/Subtype/Widget/FT/Ch/Ff 131072/T(s)/V(l)/Opt[[(s)(S)][(l)(Large)]]/Rect[70 235 99 255]",
        "/Subtype/Text/Contents(Check this.)/Rect[0 0 9 9]",
    ]
    *_, page = read_pdf(saved(pdf(drawing, *annotations)))
    header, monday, tuesday, *rest = page.text.split("\n")
    assert (monday.index("7"), tuesday.index("9")) == (header.index("Lost"), header.index("Won"))
    assert [" ".join(line.split()) for line in rest] == [
        *("a quite ordi-", "nary line", "10<sup>6</sup> m"),
        *("Town: Ely", "Agreed: [x]", "Size: Large", "[Comment: Check this.]"),
    ]


def test_a_spreadsheet_names_what_it_leaves_out_and_the_tools_read_the_same(tmp_path):
    write_files(tmp_path, {"parts.xlsx": workbook(), "app.html": "<div id=root></div>"})
    material = read_material(tmp_path / "parts.xlsx")
    text = material.attachments[0].text
    assert "| Hinge | 35 |\n| All | =B2*2 |" in text and "Old" not in text
    lacks = "1 hidden row, 1 formula result that the file does not hold, 1 hidden sheet"
    assert material.left_out_summary == lacks and text.endswith(f"{lacks}.]")

    def call(name, **arguments):
        return FileTools(tmp_path).call(name, arguments).result().text

    assert call("read_file", path="parts.xlsx").endswith(f"]\n{text}")
    line = text.split("\n").index("| Hinge | 35 |") + 1
    assert call("search_files", text="hinge").endswith(f"parts.xlsx:{line}: | Hinge | 35 |")
    assert call("read_file", path="app.html:1-") == "<div id=root></div>"


def test_a_tall_screenshot_becomes_tiles_that_lose_no_row(tmp_path):
    picture = PIL.Image.new("RGB", (300, 4000))
    picture.putdata([(y // 256, y % 256, 0) for y in range(4000) for _ in range(300)])
    picture.save(tmp_path / "page.png")
    material, rows = read_material(tmp_path / "page.png"), set()
    for tile in attachments_of([material, material]):
        shown = PIL.Image.open(io.BytesIO(tile.image.data))
        assert shown.width == 300
        rows |= {shown.getpixel((0, y)) for y in range(shown.height)}
    assert len(rows) == 4000 and material.facts == ["3 tiles of 300 × 1376"]


def test_a_page_keeps_its_bars_list_labels_and_form_values():
    page = "<table><tr><th>a<th>b<tr><td>1|2<td>3</table><ol type=I start=4><li>x<li value=9>y</ol>"
    page += "<ol reversed><li>p<li>q</ol><ol type=a start=27><li>r</ol><svg><text>7</text></svg>"
    page += (
        "<p>1 <img> 2<input value=42><input type=password value=no><input type=checkbox checked>"
    )
    page += "<select><option>S<option selected>M</select>"
    text, left_out, _ = read_page(page.encode(), "utf-8")
    assert " ".join(text.split()).endswith(
        r"| 1\|2 | 3 | - IV. x - IX. y - 2. p - 1. q - aa. r 1 2 42 [x] M"
    )
    assert left_out == {"picture(s)": 2}


def test_signs_that_are_not_stored_as_text(saved):
    def field(data):
        start = f'<w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar>'
        return f'{start}</w:r><w:r><w:fldChar w:fldCharType="end"/>'

    entries = '<w:listEntry w:val="S"/><w:listEntry w:val="M"/>'
    runs = [
        '<w:t>3</w:t><w:noBreakHyphen/><w:t>4</w:t><w:sym w:font="Symbol" w:char="F0B1"/>',
        '<w:rPr><w:rFonts w:ascii="Symbol"/></w:rPr><w:t>m</w:t>',
        field('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>'),
        field('<w:checkBox><w:default w:val="0"/></w:checkBox>'),
        field(f'<w:ddList><w:result w:val="1"/>{entries}</w:ddList>'),
    ]
    file = word_file(f"<w:p>{''.join(f'<w:r>{run}</w:r>' for run in runs)}</w:p>")
    assert read_office(saved(file), "docx").text == "3-4±μ[x][ ]M"
    rtf = rb"{\rtf1\ansi{\fonttbl{\f0 Arial;}{\f1\fcharset2{\*\panose 05}Symbol;}}"
    rtf += rb"{\f1 m}g {\f1\u-3987\'6d\'b1\f0 m} "
    rtf += rb'{\field{\*\fldinst SYMBOL 179 \\f "Symbol" \\s 10}{\fldrslt\f1\fs20}}2'
    text, left_out, _ = read_office(saved(rtf), "rtf")
    assert text == "μg μ±m ≥2" and +left_out == {"ending that is cut off": 1}


@pytest.mark.parametrize(
    ("format", "shown"),
    [
        ("0.0;[Red]0.0", "-35.0"),
        ("0;[Red]-0", "-35"),
        ("0;[Red](0)", "(35)"),
        ("0;[Red]0;0", "-35"),
    ],
)
def test_a_negative_number_that_only_its_colour_marks_keeps_its_sign(saved, format, shown):
    styles = f'<numFmts><numFmt numFmtId="164" formatCode="{format}"/></numFmts>'
    styles += '<cellXfs><xf numFmtId="164"/></cellXfs>'
    file = workbook(
        '<c s="0"><v>-35</v></c>', f'<styleSheet xmlns="{SHEETS}">{styles}</styleSheet>'
    )
    assert f"| Hinge | {shown} |" in read_office(saved(file), "xlsx").text


def test_a_folder_leaves_out_the_companions_of_documents(tmp_path):
    files = dict.fromkeys(["d/a.txt", "d/~$a.docx", "d/._a.pdf", "d/.~lock.a.odt#"], "Ann")
    material = read_material(write_files(tmp_path, files) / "d")
    assert [each.reason for each in material.left_out] == ["ignored"] * 3


def test_a_piped_document_is_known_by_its_content():
    assert "| Hinge | 35 |" in parts_of_bytes(workbook(), "stdin")[0].text
