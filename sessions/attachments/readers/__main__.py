"""The process that takes the text out of one document.

Its arguments are FORMAT FILE CHARSET BYTES SECONDS. It writes one JSON object a line: a `Piece`
for each page or chapter, or `{"error": …}`. Only the reader that is needed is imported.
"""

import json
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kvchat.sessions.attachments.readers.piece import Piece


def main(format: str, path: Path, charset: str, most_bytes: int, most_seconds: int) -> None:
    _limit_self(most_bytes, most_seconds)
    warnings.simplefilter("ignore")
    # Each tag that an old page leaves unclosed nests the rest one level deeper.
    sys.setrecursionlimit(10_000)
    try:
        for piece in _read(format, path, charset):
            print(json.dumps(piece._asdict()), flush=True)
    except MemoryError:
        raise
    except Exception as error:
        # Each library has errors of its own for a file that it cannot read.
        print(json.dumps({"error": f"{type(error).__name__}: {error}"}))


def _read(format: str, path: Path, charset: str) -> Iterable[Piece]:
    if format == "pdf":
        from kvchat.sessions.attachments.readers.pdf import read_pdf

        return read_pdf(path)
    if format in ("html", "epub"):
        from kvchat.sessions.attachments.readers.web_pages import read_epub, read_page

        return read_epub(path) if format == "epub" else [read_page(path.read_bytes(), charset)]
    if format == "ipynb":
        from kvchat.sessions.attachments.readers.notebooks import read_notebook

        return [read_notebook(path)]
    from kvchat.sessions.attachments.readers.office import read_office

    return [read_office(path, format)]


def _limit_self(most_bytes: int, most_seconds: int) -> None:
    """The parent watches on every platform. These limits hold even if it is killed."""
    if sys.platform != "win32":
        import resource

        limits = {
            resource.RLIMIT_DATA: most_bytes,
            resource.RLIMIT_CPU: most_seconds,
            resource.RLIMIT_CORE: 0,
        }
        for kind, most in limits.items():
            # macOS refuses some limits, and a lower one may be in force already.
            with suppress(ValueError, OSError):
                resource.setrlimit(kind, (most, most))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
