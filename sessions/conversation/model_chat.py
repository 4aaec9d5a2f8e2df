"""A chat as its model sees it: which history, with which settings and tools, on which target."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Literal, Protocol

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.target import LocalTarget, Target
from kvchat.backend.errors import ContextOverflow, ProtocolError, RequestRefused
from kvchat.backend.home import Home
from kvchat.backend.prompt.history import History
from kvchat.sessions.arguments import check_type
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.records import (
    ChatRecord,
    Message,
)
from kvchat.sessions.conversation.activities import Activities, ActivityKind
from kvchat.sessions.conversation.editing import ChatEditor
from kvchat.sessions.conversation.histories import (
    MessageConverter,
    build_cache_policy,
    build_history,
    context_path,
    estimate_message,
    estimate_tokens,
)
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.config import Config
from kvchat.sessions.settings.targets import in_force, require_listed, target_for
from kvchat.sessions.store.chats import Store

# The code that drives an engine is imported where it is used, so that a chat opens without it.
if TYPE_CHECKING:
    from kvchat.backend.service import Backend
    from kvchat.sessions.conversation.toolbox import Toolbox
    from kvchat.sessions.tools.catalogue import ToolCatalogue

# A JSON schema that a reply must follow.
Schema = Mapping[str, object] | None
# The ways to make room in the context: summarise the older turns, or leave them out.
Shortening = Literal["compact", "latest"]
# An overflow that offers a `larger` context can also be answered by growing to that.
Recovery = Shortening | Literal["grow"]


class SharedServices(Protocol):
    """What the chats of one process share. `Workspace` provides it."""

    home: Home
    config: Config
    store: Store
    activities: Activities

    @property
    def tool_catalogue(self) -> "ToolCatalogue": ...

    @property
    def backend(self) -> "Backend": ...


class ModelChat(ChatEditor):
    """All that a turn or a replay needs of a chat. `Conversation` adds what users can ask for."""

    def __init__(self, workspace: SharedServices, record: ChatRecord, stored: bool) -> None:
        super().__init__(workspace.store, record, stored)
        self.workspace = workspace
        # Asked how to make room when a turn fills the context. Without an answer, the turn fails.
        self.on_overflow: Callable[[ContextOverflow], Recovery | None] | None = None
        # Once set, the chat runs without speculation: drafted tokens have no log-probabilities.
        self.needs_logprobs = False
        self._converter = MessageConverter()

    @property
    def settings(self) -> ChatSettings:
        """The settings in force: the chat's own, then the environment's and `config.toml`'s."""
        return in_force(self.chat.settings, self.workspace.config)

    @cached_property
    def tools(self) -> "Toolbox":
        """Chooses this chat's tools, and says which may run."""
        from kvchat.sessions.conversation.toolbox import Toolbox

        return Toolbox(
            self,
            self.workspace,
            self.target,
            partial(self.history, None),
            partial(self.cache_policy, None),
        )

    @property
    def may_use_tools(self) -> bool:
        """Asked before touching `tools`, so that a chat without any does not import their code."""
        return bool(self.chat.tools.tools) or "tools" in vars(self)

    def context_path(self) -> list[Message]:
        """What the model sees of the active branch."""
        return context_path(self.path())

    def mark_piped(self, message_id: str, length: int) -> None:
        """Say that the last `length` characters of a message were piped in. It is not stored.

        The state is saved where they begin, so the same instruction is read once for many inputs.
        """
        self._converter.piped_lengths[message_id] = length

    def history(self, end: str | None, settings: ChatSettings | None = None) -> History:
        """What the model sees of the branch that ends at message `end`."""
        return build_history(self.chat, settings or self.settings, self.tree, end, self._converter)

    def cache_policy(self, end: str | None, settings: ChatSettings | None = None) -> CachePolicy:
        """How that branch uses the cache."""
        settings = settings or self.settings
        return build_cache_policy(self.chat, settings, self.tree, end, self.is_temporary)

    def target(self, settings: ChatSettings | None = None) -> Target:
        """What the chat runs on. With no model chosen, the file that it last used comes first."""
        settings, last_model = settings or self.settings, None
        if not (settings.model or settings.url or settings.server):
            files = (m.run.settings.get("model") for m in reversed(list(self.tree)) if m.run)
            last_model = next(filter(None, files), None)
        config = self.workspace.config
        if self.needs_logprobs:
            config = replace(config, engine=replace(config.engine, speculation="off"))
        target = target_for(settings, config, last_model)
        if isinstance(target, LocalTarget) and not target.ctx_size:
            return replace(target, chat_tokens=self._likely_tokens())
        return target

    def _likely_tokens(self) -> int:
        """The active branch's length: the engine's last count, and an estimate of what follows."""
        path, tokens = self.path(), 0
        # A reply from before a summary was counted with the turns that the summary replaced.
        for message in takewhile(lambda each: each.role != "summary", reversed(path)):
            if (run := message.run) and run.counts.prompt_tokens:
                return tokens + run.counts.prompt_tokens + (run.completion_tokens or 0)
            tokens += estimate_message(message)
        return sum(map(estimate_message, context_path(path)))

    def check_model(self, name: str) -> None:
        """Raises InputError if the chat's server lists models, and none has this name.

        Many servers would answer with another model instead.
        """
        target = self.target(ChatSettings(model=name).over(self.settings))
        if name != self.settings.model:
            with suppress(RequestRefused, ProtocolError):
                require_listed(name, self.workspace.backend.server_models(target))

    def count_tokens(self, text: str) -> tuple[int, bool]:
        """The count, and whether it is only an estimate because no engine is there to ask."""
        check_type("text", text, str)
        count = self.workspace.backend.count_tokens(self.target(), text)
        return (estimate_tokens(text), True) if count is None else (count, False)

    @contextmanager
    def replying(self, end: str | None, target: Target, listener: Listener) -> Iterator[Cancel]:
        """Work that the user waits for, on the branch that ends at message `end`."""
        with (
            self._activity(ActivityKind.REPLY, target, listener) as cancel,
            self.answering(end) if end else nullcontext(),
        ):
            yield cancel

    def end_reasoning(self) -> None:
        """Have the reply under way answer now, and keep what it has thought. Any thread may call.

        If the server cannot do that, the reply's listener gets a `Notice`.
        """
        self.workspace.activities.end_reasoning(self.chat.id)

    def apply_wanted_tools(self, listener: Listener) -> None:
        if self.may_use_tools:
            self.tools.apply_wanted(listener)

    def _activity(
        self, kind: ActivityKind, target: Target, listener: Listener
    ) -> AbstractContextManager[Cancel]:
        return self.workspace.activities.begin(self.chat.id, kind, target, listener)
