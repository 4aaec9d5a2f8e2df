"""Make docs/recording.gif: a chat with the starter model, a restart, and a branch in /tree.

Run it with `make recording`. It needs tmux, bash and the font DejaVu Sans Mono. Each frame is what
the real program showed in a terminal, and only the time between frames is changed. The screens
show measured times, so run it on an idle machine.
"""

import bisect
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.text import Text

from kvchat.backend.home import Home
from tests.support.models import starter_model
from tests.support.terminal import KVCHAT, Terminal

OUTPUT = Path(__file__).resolve().parent.parent / "docs/recording.gif"
COLUMNS, ROWS = 92, 26
CELL_WIDTH, CELL_HEIGHT, MARGIN = 9, 18, 10
FONT_SIZE = 15
# The shell's colours, which are those of the dark theme.
FOREGROUND, BACKGROUND = (221, 225, 232), (20, 23, 28)
FRAME_MILLISECONDS = 70
MAX_FRAMES_OF_A_WAIT = 20
TIMEOUT_SECONDS = 240

Colour = tuple[int, int, int]


class Recorder:
    """Drives a terminal, and keeps its screens with the time for which each is to be shown."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self.screens: list[str] = []
        self.milliseconds: list[int] = []

    def enter(self, text: str) -> None:
        for start in range(0, len(text), 3):
            self._terminal.type(text[start : start + 3])
            time.sleep(0.15)
            self._keep(self._capture())
        self.hold(0.4)
        self._terminal.press("Enter")

    def press(self, key: str) -> None:
        self._terminal.press(key)
        self.hold(0.4)

    def ask(self, question: str, hold: float) -> None:
        self.enter(question)
        self.watch(f"{re.escape(question)}.*reprocessed.*F1 help.*● saved", hold)

    def watch(self, pattern: str, hold: float) -> None:
        """Record until `pattern` matches the screen. A long wait is played faster."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        seen: list[str] = []
        while not seen or not re.search(pattern, Text.from_ansi(seen[-1]).plain, re.DOTALL):
            if time.monotonic() > deadline:
                sys.exit(f"{pattern} did not appear on this screen:\n{self._terminal.screen()}")
            time.sleep(0.1)
            if (screen := self._capture()) not in seen[-1:]:
                seen.append(screen)
        for screen in seen[:: len(seen) // MAX_FRAMES_OF_A_WAIT + 1]:
            self._keep(screen)
        self.hold(hold)

    def hold(self, seconds: float) -> None:
        """Let the screen settle, and show it for this long."""
        time.sleep(1)
        self._keep(self._capture(), round(seconds * 1000))

    def _capture(self) -> str:
        return self._terminal.screen(colours=True)

    def _keep(self, screen: str, milliseconds: int = FRAME_MILLISECONDS) -> None:
        self.screens.append(screen)
        self.milliseconds.append(milliseconds)


def perform(recorder: Recorder) -> None:
    recorder.watch(r"\$", hold=0.3)
    recorder.enter("kvchat")
    recorder.watch("SmolLM2.*F1 help", hold=0.6)
    recorder.ask("What does @bisect.py do? Answer in one sentence.", hold=2.5)

    recorder.enter("/quit")
    recorder.watch(r"\$ kvchat.*\$", hold=0.5)
    recorder.enter("kvchat engine stop")
    recorder.watch(r"Stopped.*\$", hold=1)
    recorder.enter("kvchat -c")
    recorder.watch("F1 help.*● saved", hold=1)
    recorder.ask("What is a binary search? Be brief.", hold=3.5)

    recorder.enter("/tree")
    recorder.watch("● instant", hold=1)
    for _ in range(2):
        recorder.press("Up")
    recorder.hold(1.2)
    recorder.press("Enter")
    recorder.watch("F1 help.*● saved", hold=0.8)
    recorder.ask("Which programming language is it written in?", hold=3.5)
    recorder.enter("/tree")
    recorder.watch("● instant", hold=3.5)


def record(folder: Path) -> Recorder:
    home = Home.under(folder / "home")
    home.config.mkdir(parents=True)
    (home.config / "config.toml").write_text(
        f"model = '{starter_model()}'\nctx_size = 4096\ntemperature = 0\nmax_tokens = 120\n"
        # The terminal and this script need a core too.
        "[engine]\nthreads = 1\n"
    )
    shutil.copy(bisect.__file__, folder)
    environment = {
        "KVCHAT_HOME": str(folder / "home"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "COLORTERM": "truecolor",
    }
    shell = ["env", "PS1=$ ", "HISTFILE=", "bash", "--norc"]
    try:
        with Terminal(shell, (COLUMNS, ROWS), environment, folder) as terminal:
            perform(recorder := Recorder(terminal))
    finally:
        subprocess.run([*KVCHAT, "engine", "stop"], env=os.environ | environment, check=True)
    return recorder


class Painter:
    """Draws a screen, given as text with colour escapes."""

    def __init__(self) -> None:
        self._console = Console()
        self._regular = ImageFont.truetype("DejaVuSansMono.ttf", FONT_SIZE)
        self._bold = ImageFont.truetype("DejaVuSansMono-Bold.ttf", FONT_SIZE)

    def paint(self, screen: str) -> Image.Image:
        size = (COLUMNS * CELL_WIDTH + 2 * MARGIN, ROWS * CELL_HEIGHT + 2 * MARGIN)
        image = Image.new("RGB", size, BACKGROUND)
        draw = ImageDraw.Draw(image)
        for row, line in enumerate(Text.from_ansi(screen).split()):
            left, top = MARGIN, MARGIN + row * CELL_HEIGHT
            for text, style, _ in line.render(self._console):
                ink, paper = _colours(style or Style())
                font = self._bold if style and style.bold else self._regular
                right = left + cell_len(text) * CELL_WIDTH
                draw.rectangle((left, top, right, top + CELL_HEIGHT - 1), paper)
                for character in text:
                    if character != " ":
                        draw.text((left, top), character, ink, font)
                    left += cell_len(character) * CELL_WIDTH
        return image


def _colours(style: Style) -> tuple[Colour, Colour]:
    ink = style.color.get_truecolor() if style.color and not style.color.is_default else FOREGROUND
    has_paper = style.bgcolor and not style.bgcolor.is_default
    paper = style.bgcolor.get_truecolor() if style.bgcolor and has_paper else BACKGROUND
    return (paper, ink) if style.reverse else (ink, paper)


def write_gif(recorder: Recorder) -> None:
    painter = Painter()
    frames = [painter.paint(screen) for screen in recorder.screens]
    # With one palette for all frames, a frame stores only the pixels that changed.
    held = [
        frame for frame, shown in zip(frames, recorder.milliseconds, strict=True) if shown > 900
    ]
    width, height = frames[0].size
    sample = Image.new("RGB", (width, height * len(held)))
    for index, frame in enumerate(held):
        sample.paste(frame, (0, index * height))
    palette = sample.quantize(127, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(OUTPUT, save_all=True, append_images=rest, duration=recorder.milliseconds, loop=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        recorder = record(Path(folder))
    for path in (folder, str(OUTPUT.parent.parent)):
        if any(path in screen for screen in recorder.screens):
            sys.exit(f"A screen shows the path {path}, so the recording was not written.")
    write_gif(recorder)
    print(f"Wrote {OUTPUT}: {OUTPUT.stat().st_size // 1000} kB.")


if __name__ == "__main__":
    main()
