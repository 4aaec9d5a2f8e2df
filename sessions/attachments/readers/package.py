"""An Office or OpenDocument file: a zip archive of XML parts, which can be changed in memory."""

import io
import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from lxml import etree

Element: TypeAlias = Any

_PARSER = etree.XMLParser(resolve_entities=False, no_network=True)
_MARKUP = (".xml", ".rels")


class Package:
    def __init__(self, path: Path) -> None:
        # Paragraphs that go after the converted text.
        self.appended: list[str] = []
        self.left_out: Counter[str] = Counter()
        with zipfile.ZipFile(path) as archive:
            # Pictures and fonts give no text, so they are never unpacked.
            self._parts = {
                each.filename: archive.read(each)
                if each.filename.lower().endswith(_MARKUP)
                else b""
                for each in archive.infolist()
            }

    def names(self, pattern: str) -> list[str]:
        return [name for name in self._parts if re.fullmatch(pattern, name)]

    def read(self, name: str) -> Element:
        """A part that is missing reads as an empty one."""
        return etree.fromstring(self._parts.get(name) or b"<none/>", _PARSER)

    @contextmanager
    def editing(self, name: str) -> Iterator[Element]:
        root = self.read(name)
        yield root
        if name in self._parts:
            self._parts[name] = etree.tostring(root, encoding="utf-8", xml_declaration=True)

    def related(self, name: str, kind: str) -> dict[str, str]:
        """By id, the parts of this kind that a part refers to."""
        folder, file = posixpath.split(name)
        return {
            each.get("Id"): posixpath.normpath(posixpath.join(folder, each.get("Target"))).strip(
                "/"
            )
            for each in self.read(f"{folder}/_rels/{file}.rels").iter("{*}Relationship")
            if each.get("Type", "").endswith(f"/{kind}")
        }

    def zipped(self) -> bytes:
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, content in self._parts.items():
                archive.writestr(name, content)
        return data.getvalue()


def attribute(element: Element | None, name: str) -> str:
    """An attribute in any namespace, since each format has several versions of its namespaces."""
    values = element.items() if element is not None else ()
    return next((str(value) for key, value in values if key.rpartition("}")[2] == name), "")


def count(root: Element, *names: str) -> int:
    return sum(1 for _ in root.iter(*(f"{{*}}{name}" for name in names)))
