"""`kvchat serve`."""

import re
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kvchat.backend.home import Home
from kvchat.sessions.settings.chat_settings import SAMPLERS, ChatSettings
from kvchat.sessions.settings.config import load_config
from kvchat.sessions.settings.targets import target_for
from kvchat.tui.cli.options import chat_options
from kvchat.tui.cli.output import Progress, note, say

if TYPE_CHECKING:
    from kvchat.backend.serve.parsing import Parser

_OPEN_TO_NETWORK = (
    "Other machines can reach this server, and its key and all text travel unencrypted."
)


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8642,
    metavar="N",
    help="Default: 8642. 0 takes any free port.",
)
@click.option("--host", default="127.0.0.1", metavar="H", help="Default: this machine alone.")
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="ORIGIN",
    help="Let a web app with this origin call the server. It still needs the key. Repeatable.",
)
@chat_options
def serve(port: int, host: str, allow_origin: tuple[str, ...], settings: ChatSettings) -> None:
    """Lend the engine and its checkpoints to other programs, by OpenAI's or Anthropic's API.

    Here the default context is the largest that fits. A request beats the other settings.
    """
    from kvchat.backend.serve.access import parse_origin, serve_key
    from kvchat.backend.serve.server import Server
    from kvchat.backend.service import Backend
    from kvchat.tui.cli.serve_clients import client_configuration
    from kvchat.tui.cli.serve_log import RequestLog

    if not host.strip():
        raise click.UsageError("--host is empty. For every address, say 0.0.0.0.")
    origins = tuple(map(parse_origin, allow_origin))
    config = load_config(home := Home.locate())
    settings, key = settings.over(config.chat), serve_key(home)
    with closing(Backend(home, config.cache)) as backend, Progress() as progress:
        server = Server(home, backend, target_for(settings, config), host, port)
        log = RequestLog()
        try:
            about = server.start(request_parser(settings), key, log, progress, origins)
            progress.clear()
            say(client_configuration(server.url, key, about))
            if not server.is_local:
                note(_OPEN_TO_NETWORK)
            with log.showing(about):
                server.run()
        except KeyboardInterrupt:
            note("Saving, then stopping. Ctrl+C again stops at once.", dim=True)
        finally:
            server.close(progress)


def request_parser(settings: ChatSettings) -> "Parser":
    from kvchat.backend.images import Image
    from kvchat.backend.serve.parsing import Defaults, Parser
    from kvchat.sessions.attachments.images import image_attachment

    def convert_image(data: bytes) -> Image:
        image = image_attachment("The image", data).image
        assert image is not None
        return image

    chosen = settings.chosen()
    defaults = Defaults(
        system=settings.system or "",
        day=date.fromisoformat(settings.date) if settings.date else None,
        thinking=settings.thinking,
        reasoning_effort=settings.reasoning_effort,
        thinking_budget=settings.thinking_budget,
        exact=bool(settings.exact),
        seed=settings.seed,
        max_tokens=settings.max_tokens,
        samplers={name: chosen[name] for name in (*SAMPLERS, "stop") if name in chosen},
    )
    return Parser(defaults, convert_image, _read_file)


def _read_file(name: str, data: bytes) -> str:
    import tempfile

    from kvchat.sessions.attachments.files import read_parts

    # A client's name for a file chooses its reader, but must not choose where it is written.
    extension = re.search(r"\.[A-Za-z]{1,8}$", name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"file{extension[0] if extension else ''}")
        path.write_bytes(data)
        return read_parts(path, name, images=False)[0].text
