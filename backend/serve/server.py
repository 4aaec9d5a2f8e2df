"""The life of `kvchat serve`: listen, start the engine, answer, and save before ending."""

import socket
from dataclasses import replace
from datetime import date

import uvicorn

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.target import LocalTarget, Target
from kvchat.backend.errors import KvchatError
from kvchat.backend.events import EngineReady, Report, ignore
from kvchat.backend.home import Home
from kvchat.backend.http.address import is_loopback
from kvchat.backend.prompt.history import History, Layout, PromptOptions
from kvchat.backend.serve.access import Access
from kvchat.backend.serve.answerer import Answerer
from kvchat.backend.serve.app import Endpoint, Monitor
from kvchat.backend.serve.parsing import Parser, ServedModel
from kvchat.backend.serve.prompt_size import PromptSizes
from kvchat.backend.service import Backend
from kvchat.backend.turns.jobs import CheckSaved

# How long a client that does not read its stream may hold up the end.
_CLOSING_SECONDS = 3


class Server:
    """Call `start`, `run` and `close`, in that order. Connections wait until `run`."""

    def __init__(self, home: Home, backend: Backend, target: Target, host: str, port: int) -> None:
        self._home, self._backend = home, backend
        if isinstance(target, LocalTarget):
            target = replace(target, largest_context=True)
        # The backend knows the server's engine by this target, not by the one that was given.
        self.target = target
        self._socket = _listen(host, port)
        address, port = self._socket.getsockname()[:2]
        self.is_local = is_loopback(address)
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/v1"
        self._uvicorn: _Uvicorn | None = None

    def start(
        self,
        parser: Parser,
        key: str,
        monitor: Monitor,
        report: Report,
        origins: tuple[str, ...] = (),
    ) -> EngineReady:
        """Start or join the engine. Web pages from `origins` may call the server."""
        engine = self._backend.engine(self.target, report, Cancel())
        about = engine.about
        model = ServedModel(
            about.model,
            about.largest_context,
            engine.template,
            engine.dialect.takes_grammars,
            engine.dialect.calls_tools_under_schema,
            engine.dialect.takes_roles_in_any_order,
            engine.dialect.ends_reasoning,
        )
        # This examines the template, which the first request would otherwise wait for.
        empty = History((), PromptOptions(date.today(), layout=Layout.AS_SENT))
        job = CheckSaved(empty, CachePolicy(owner=""))
        self._backend.runner(job.policy.owner).prepare(self.target, job, ignore, Cancel())
        answerer = Answerer(self._backend, self.target)
        sizes = PromptSizes(self._backend, self.target)
        access = Access(key, self.is_local, origins)
        endpoint = Endpoint(self._home, answerer, sizes, parser, model, access, monitor)
        self._uvicorn = _Uvicorn(endpoint)
        return about

    def run(self) -> None:
        """Answer until `stop`, or a signal to the main thread, which is then raised again."""
        assert self._uvicorn is not None
        self._uvicorn.run([self._socket])

    def stop(self) -> None:
        if self._uvicorn:
            self._uvicorn.endpoint.stop()
            self._uvicorn.should_exit = True

    def close(self, report: Report) -> None:
        """Cancel what is under way, and save all that has been read."""
        self.stop()
        self._socket.close()
        if self._uvicorn:
            self._uvicorn.endpoint.join()
            self._backend.finish_saves(report)
            self._backend.save_stopped_reads(self.target)
            self._backend.finish_saves(report)


class _Uvicorn(uvicorn.Server):
    def __init__(self, endpoint: Endpoint) -> None:
        config = uvicorn.Config(
            endpoint.app,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            proxy_headers=False,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        super().__init__(config)
        self.endpoint = endpoint

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.endpoint.stop()
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise KvchatError(
            f"Cannot listen on {host}, port {port}: {reason.partition(' (')[0]}.",
            "Choose another with --port or --host.",
        ) from error
    # Connections inherit this. Without it a token waits for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
