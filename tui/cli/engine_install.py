"""`kvchat engine install`."""

import click

from kvchat.backend.home import Home
from kvchat.backend.units import format_bytes
from kvchat.tui.cli.output import Progress, say


@click.command("install")
@click.option(
    "--backend",
    type=click.Choice(["auto", "cuda", "vulkan"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="Which kind of build. With auto, nothing is installed unless there is a real GPU.",
)
@click.option("--version", metavar="N", help="A llama.cpp version. Default: the newest that suits.")
def install(backend: str, version: str | None) -> None:
    """Install or update llama.cpp for an NVIDIA, AMD or Intel GPU."""
    from kvchat.backend.gpu.devices import list_devices
    from kvchat.backend.gpu.install import NothingToInstall, install_engine

    try:
        with Progress() as progress:
            engine = install_engine(Home.locate(), backend, progress, version)
    except NothingToInstall as reason:
        say(f"{reason.problem}\n{reason.next_step}".strip())
        return
    say(f"llama.cpp {engine.version} ({engine.backend}) is installed: {engine.server}")
    for device in list_devices(engine.server, engine.environment):
        kind = ", software" if device.software else ""
        say(f"  {device.id}  {device.name}, {format_bytes(device.total_bytes)}{kind}")
