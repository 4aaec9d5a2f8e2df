"""`kvchat launch`: a coding agent, with a server that lives as long as the agent does."""

import os
import secrets
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TextIO

import click

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Counts, EngineReady, Event
from kvchat.backend.home import Home, private_folder, private_opener
from kvchat.backend.units import format_seconds
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.config import load_config
from kvchat.sessions.settings.targets import target_for
from kvchat.tui.cli.agents import AGENTS, Agent, Invocation, ServerFacts
from kvchat.tui.cli.options import chat_options
from kvchat.tui.cli.output import QuietProgress, note
from kvchat.tui.cli.serve import request_parser

if TYPE_CHECKING:
    from kvchat.backend.engine.handle import Engine
    from kvchat.backend.serve.server import Server

_HOST = "127.0.0.1"
# Agents keep room for a whole reply, so in a small context the limit is a quarter of it.
_MAX_REPLY_TOKENS = 32_000
_KEPT_LOGS = 10


@click.command()
@click.argument("client", type=click.Choice(list(AGENTS)))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGUMENTS]")
@chat_options
def launch(client: str, arguments: tuple[str, ...], settings: ChatSettings) -> None:
    """Run a coding agent on a local model. What follows `--` goes to the agent.

    The agent gets a server of its own, as from `kvchat serve`. Its configuration is not changed.
    """
    from kvchat.backend.serve.app import Finished
    from kvchat.backend.serve.server import Server
    from kvchat.backend.service import Backend
    from kvchat.tui.cli.serve_log import RequestLog

    agent = AGENTS[client]
    if (program := shutil.which(client)) is None:
        raise KvchatError(
            f"{agent.title} is not installed: there is no `{client}` on the PATH.",
            f"Install it with `npm install -g {agent.npm_package}`.",
        )
    config = load_config(home := Home.locate())
    settings, key = settings.over(config.chat), secrets.token_urlsafe(24)
    counts: list[Counts] = []
    with ExitStack() as stack:
        backend = stack.enter_context(closing(Backend(home, config.cache)))
        progress = stack.enter_context(QuietProgress())
        log_file = stack.enter_context(_new_log(home))
        folder = stack.enter_context(
            TemporaryDirectory(prefix="launch-", dir=private_folder(home.run))
        )
        log = RequestLog(log_file)

        def monitor(number: int, event: Event | Finished) -> None:
            if isinstance(event, Finished) and event.outcome.counts.prompt_tokens is not None:
                counts.append(event.outcome.counts)
            log(number, event)

        server = Server(home, backend, target_for(settings, config), _HOST, 0)
        try:
            about = server.start(request_parser(settings), key, monitor, progress)
            progress.clear()
            _require_tools(backend.engine(server.target, progress, Cancel()), agent)
            size = _context_size(about, settings, agent)
            reply = min(settings.max_tokens or _MAX_REPLY_TOKENS, size // 4)
            may_see = backend.may_see(server.target)
            facts = ServerFacts(server.url, key, about.model, size, reply, may_see)
            invocation = agent.configure(facts, arguments, Path(folder))
            with _answering(server):
                status = _run(program, invocation)
        finally:
            server.close(progress)
        progress.clear()
        reused = sum(each.reused_tokens or 0 for each in counts)
        seconds = backend.read_seconds(server.target, reused)
        # The terminal may have been closed.
        with suppress(OSError):
            note(f"kvchat: {_savings(counts, seconds)} Log: {log_file.name}", dim=True)
    click.get_current_context().exit(status)


def _new_log(home: Home) -> TextIO:
    folder = private_folder(home.logs)
    path = folder / f"launch-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    for old in sorted(folder.glob("launch-*.log"))[: 1 - _KEPT_LOGS]:
        with suppress(OSError):
            old.unlink()
    try:
        return open(path, "a", encoding="utf-8", errors="replace", opener=private_opener)
    except OSError as error:
        raise KvchatError(
            f"Cannot write {path}: {error.strerror}.",
            "Fix the folder, or set KVCHAT_HOME to one that you can write to.",
        ) from error


def _require_tools(engine: "Engine", agent: Agent) -> None:
    """The agent would otherwise start, and show each request's failure in the API's own words."""
    if not engine.dialect.calls_tools:
        raise KvchatError(
            f"The model {engine.about.model} cannot call tools, which {agent.title} needs.",
            "Choose another with --model. `kvchat models` lists some.",
        )


def _context_size(about: EngineReady, settings: ChatSettings, agent: Agent) -> int:
    """An agent compacts by this number, so it must not be a guess."""
    size = about.largest_context or settings.ctx_size
    if not size:
        raise KvchatError(
            "The server does not say how large its context is.", "Give the size with --ctx-size."
        )
    if size < agent.least_context:
        note(
            f"The context has only {size:,} tokens, so {agent.title} may compact at every step. "
            f"Choose a model, or a --ctx-size, that gives at least {agent.least_context:,}."
        )
    return size


@contextmanager
def _answering(server: "Server") -> Iterator[None]:
    thread = threading.Thread(target=server.run, name="kvchat-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.stop()
        thread.join()


def _run(program: str, invocation: Invocation) -> int:
    """Run the agent in the foreground, and return its exit status as a shell would."""
    process: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, frame: object) -> None:
        if process is None:
            raise KeyboardInterrupt
        process.send_signal(number)

    # The terminal sends Ctrl+C to the agent too, which decides what it means. A handler that does
    # nothing is used because the agent would inherit SIG_IGN.
    with (
        _handling(("SIGINT", "SIGQUIT"), lambda *_: None),
        _handling(("SIGTERM", "SIGHUP"), pass_on),
    ):
        try:
            process = subprocess.Popen(
                [program, *invocation.arguments], env=_environment(invocation)
            )
        except OSError as error:
            raise KvchatError(
                f"Cannot run {program}: {error.strerror}.", "Install it again."
            ) from error
        status = process.wait()
    return status if status >= 0 else 128 - status


@contextmanager
def _handling(names: Sequence[str], handler: Callable[[int, object], None]) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _environment(invocation: Invocation) -> dict[str, str]:
    environment = {
        name: value
        for name, value in (os.environ | invocation.variables).items()
        if value or name not in invocation.variables
    }
    # A proxy would see the key and every prompt, and could not reach this machine's loopback.
    for name, other in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
        exempt = os.environ.get(name) or os.environ.get(other)
        environment[name] = exempt if exempt == "*" else ",".join(filter(None, (exempt, _HOST)))
    return environment


def _savings(counts: list[Counts], seconds: float | None) -> str:
    """`seconds` is what reading all the reused tokens would have taken."""
    if not counts:
        return "no prompt was read."
    requests = "1 request" if len(counts) == 1 else f"{len(counts):,} requests"
    if all(each.reused_tokens is None for each in counts):
        return f"the server did not say how much {requests} reused."
    reused = sum(each.reused_tokens or 0 for each in counts)
    total = sum(each.prompt_tokens or 0 for each in counts)
    saved = f", which saved about {format_seconds(seconds)}" if seconds else ""
    return f"{requests} reused {reused:,} of {total:,} prompt tokens{saved}."
