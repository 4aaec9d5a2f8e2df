"""A local target with its names turned into files."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from kvchat.backend.engine.identity import Model, identify, known_model
from kvchat.backend.engine.projector import Projector, find_projector
from kvchat.backend.engine.target import BUILTIN, INSTALLED, LocalTarget
from kvchat.backend.errors import ConfigError, EngineError
from kvchat.backend.events import Report
from kvchat.backend.gpu.installed import InstalledEngine, installed_engine
from kvchat.backend.home import Home
from kvchat.backend.models.mtp import find_mtp_head
from kvchat.backend.models.resolve import default_model, local_model, resolve_model
from kvchat.backend.tokens import digest_of


@dataclass(frozen=True)
class EngineSpec:
    target: LocalTarget
    model: Model
    # A draft model, or an MTP head that is a file of its own.
    draft: Path | None
    program: Path | None
    installed: InstalledEngine | None
    # Set only for a chat that has images.
    projector: Projector | None = None

    @property
    def uses_mtp(self) -> bool:
        has_head = self.draft is not None or self.model.header.has_mtp_head
        return self.target.settings.speculation == "mtp" and has_head

    @property
    def max_drafted(self) -> int:
        settings = self.target.settings
        return 0 if settings.speculation == "mtp" and not self.uses_mtp else settings.max_drafted

    @property
    def signature(self) -> str:
        """The name under which the cache remembers what this spec's engine is like."""
        return self._digest(self.target.ctx_size)

    @property
    def engine_signature(self) -> str:
        """Equal for two specs that one engine can serve, but for their contexts and projectors."""
        return self._digest(None)

    def _digest(self, ctx_size: int | None) -> str:
        settings = asdict(self.target.settings)
        del settings["idle_seconds"], settings["image_max_tokens"]
        program = self.program and (self.program, self.program.stat().st_mtime_ns)
        engine = (self.target.llama_server, program, self.installed and self.installed.server)
        return digest_of([self.model.weights, ctx_size, settings, engine])


def resolve(home: Home, target: LocalTarget, report: Report, images: bool = False) -> EngineSpec:
    """Find the target's files, downloading what is missing."""
    program = _program(target)
    if target.model:
        path = resolve_model(home, target.model, report)
    else:
        path = model_on_disk(home, target) or default_model(home, report)
    draft = None
    if target.settings.speculation == "draft":
        if not target.settings.draft_model:
            raise ConfigError("Draft speculation needs a draft model.", "Set engine.draft_model.")
        draft = resolve_model(home, target.settings.draft_model, report)
    model = identify(home, path, report)
    if target.settings.speculation == "mtp" and not model.header.has_mtp_head:
        draft = find_mtp_head(home, path, report)
    projector = find_projector(home, target, model, report) if images else None
    return EngineSpec(target, model, draft, program, _installed(home, target), projector)


def known_signature(home: Home, target: LocalTarget) -> str | None:
    """The signature, if it can be had with no download and no hashing."""
    path = model_on_disk(home, target)
    if path is None or (model := known_model(home, path)) is None:
        return None
    return EngineSpec(target, model, None, _program(target), _installed(home, target)).signature


def model_on_disk(home: Home, target: LocalTarget) -> Path | None:
    if (path := local_model(home, target.model)) or target.model or not target.last_model:
        return path
    return Path(target.last_model) if Path(target.last_model).is_file() else None


def _program(target: LocalTarget) -> Path | None:
    if target.llama_server is None or target.llama_server in (BUILTIN, INSTALLED):
        return None
    if found := shutil.which(str(Path(target.llama_server).expanduser())):
        return Path(found).absolute()
    raise EngineError(
        f"There is no program at {target.llama_server}.",
        f"Give the path of a llama-server build, or `--llama-server {BUILTIN}`.",
    )


def _installed(home: Home, target: LocalTarget) -> InstalledEngine | None:
    if target.llama_server not in (None, INSTALLED):
        return None
    installed = installed_engine(home)
    if installed is None and target.llama_server == INSTALLED:
        raise EngineError(
            "No engine has been installed.",
            f"Run `kvchat engine install`, or use `--llama-server {BUILTIN}`.",
        )
    return installed
