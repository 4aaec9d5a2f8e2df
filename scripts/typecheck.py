"""Run mypy on the source. It cannot follow `package-dir`, so it gets a link named kvchat."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["kvchat.backend", "kvchat.sessions", "kvchat.tui"]


def main() -> int:
    folder = Path(tempfile.mkdtemp())
    link = folder / "kvchat"
    link.symlink_to(ROOT, target_is_directory=True)
    command = [sys.executable, "-m", "mypy", f"--config-file={ROOT / 'pyproject.toml'}"]
    command.append(f"--cache-dir={ROOT / '.mypy_cache'}")
    command += [f"--package={name}" for name in sys.argv[1:] or PACKAGES]
    try:
        return subprocess.run(command, cwd=folder, check=False).returncode
    finally:
        link.unlink()
        folder.rmdir()


if __name__ == "__main__":
    sys.exit(main())
