"""Choosing a chat's tools, what they cost, and which may run."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.target import Target
from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Notice, Report, Status, ignore
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.tool_support import refused_tools, require_tool_support, tool_tokens
from kvchat.backend.waiting import current_cancel
from kvchat.sessions.arguments import check_type
from kvchat.sessions.chat.events import Listener, TurnIncomplete
from kvchat.sessions.chat.records import BranchCost, Message
from kvchat.sessions.chat.tools import (
    ChatTools,
    Permission,
    PermissionRequest,
    Refusal,
    Tool,
    named_and_sorted,
)
from kvchat.sessions.conversation.activities import Activities, ActivityKind
from kvchat.sessions.conversation.costs import Costs, describe_cost
from kvchat.sessions.conversation.editing import ChatEditor
from kvchat.sessions.conversation.histories import estimate_tokens
from kvchat.sessions.conversation.tool_calls import CallRunner
from kvchat.sessions.settings.config import Config
from kvchat.sessions.tools.catalogue import ToolCatalogue
from kvchat.sessions.tools.toolset import ToolError, ToolSet, result_of

if TYPE_CHECKING:
    from kvchat.backend.service import Backend

# The name of the set that holds a program's own functions.
FUNCTIONS = "python"
Choice = str | Callable[..., object]
# A first start may have to download the server.
_LEAST_START_SECONDS = 60


class ToolServices(Protocol):
    config: Config
    activities: Activities

    @property
    def backend(self) -> "Backend": ...

    @property
    def tool_catalogue(self) -> ToolCatalogue: ...


@dataclass(frozen=True)
class ToolsChange:
    """A choice of tools that has been checked, and what making it would have the engine re-read."""

    tools: ChatTools
    cost: BranchCost


@dataclass(frozen=True)
class SetReport:
    name: str
    is_on: bool
    # What the chat has frozen if the set is on, or else what the set offers now.
    tools: tuple[Tool, ...]
    # What these alone add to a prompt.
    tokens: int
    is_estimate: bool
    # Why it cannot be used now.
    problem: str | None = None
    # Whether it now offers other tools than the chat has frozen.
    has_changed: bool = False

    @property
    def state(self) -> str:
        return "failed" if self.problem else "on" if self.is_on else "off"


class Toolbox:
    """Owns what this process knows of one chat's tools: its functions and its permissions."""

    def __init__(
        self,
        chat: ChatEditor,
        services: ToolServices,
        target: Callable[[], Target],
        empty_history: Callable[[], History],
        cache_policy: Callable[[], CachePolicy],
    ) -> None:
        # Asked about each call that is not allowed already. Without it, such a call is refused.
        self.ask: Callable[[PermissionRequest], Permission | Refusal] | None = None
        self._chat, self._services = chat, services
        self._target, self._empty_history = target, empty_history
        self._cache_policy = cache_policy
        self._allowed: set[str] = set()
        self._functions: ToolSet | None = None
        self._wanted: Sequence[Choice] | None = None
        self._accepted: object = None

    # Choosing

    def use(self, *choices: Choice, listener: Listener = ignore, refresh: bool = False) -> None:
        """Make these sets and functions the chat's tools. With none, turn all off.

        A set that is on already keeps the tools that the chat froze, unless `refresh` is given.
        """
        with self._activity(listener):
            self._wanted = None
            self._change_to(choices, listener, refresh)

    def want(self, *names: str) -> None:
        """As `use`, put off until the chat next needs its engine."""
        self._services.tool_catalogue.check_names(names)
        self._wanted = names

    def plan(
        self, *choices: Choice, listener: Listener = ignore, refresh: bool = False
    ) -> ToolsChange:
        """What `use` would do."""
        with self._activity(listener):
            return self._plan(choices, listener, refresh)

    def apply(self, change: ToolsChange) -> None:
        def changed(stored: ChatTools) -> ChatTools:
            kept = {(tool.set_name, tool.own_name) for tool in change.tools.tools}
            prefixes = tuple(_permission_key(*origin, "") for origin in kept)
            always = tuple(key for key in stored.always if key.startswith(prefixes))
            return replace(change.tools, always=always)

        self._wanted = None
        self._chat.change_tools(changed)

    def report(self, listener: Listener = ignore, count: bool = True) -> list[SetReport]:
        """Start and list every set. With `count` the engine starts too, to count their tokens."""
        frozen = self._chat.chat.tools
        with self._activity(listener):
            names = sorted({*self._services.tool_catalogue.names(), *frozen.sets})
            listed, engine = self._list(names), None
            if count:
                try:
                    require_tool_support(found := self._engine(listener))
                    engine = found
                except KvchatError as error:
                    listener(Notice(str(error)))
            return [self._report_on(name, listed[name], engine) for name in names]

    def apply_wanted(self, listener: Listener) -> None:
        """For use within one of the chat's activities."""
        if self._wanted is not None:
            self._change_to(self._wanted, listener, refresh=False)

    def drop_refused(self, listener: Listener) -> None:
        """The chat may have moved to an engine that refuses a schema which another took."""
        engine, frozen = self._engine(listener), self._chat.chat.tools
        if self._accepted != (engine.signature, engine.instance, frozen.tools):
            require_tool_support(engine)
            if (tools := self._accepted_by(engine, frozen.tools, listener)) != frozen.tools:
                self.apply(ToolsChange(replace(frozen, tools=tools), BranchCost(0, None)))
            self._accepted = engine.signature, engine.instance, tools

    def _change_to(self, choices: Sequence[Choice], listener: Listener, refresh: bool) -> None:
        change = self._plan(choices, listener, refresh)
        if change.cost.tokens:
            listener(
                Notice(f"The tools change, so the model must re-read {describe_cost(change.cost)}.")
            )
        self.apply(change)

    def _plan(self, choices: Sequence[Choice], listener: Listener, refresh: bool) -> ToolsChange:
        frozen, names = self._chat.chat.tools, self._set_names(choices)
        engine = self._engine(listener) if names else None
        if engine:
            require_tool_support(engine)
        fresh = [n for n in names if refresh or n == FUNCTIONS or n not in frozen.sets]
        listed, chosen = self._list(fresh), list[Tool]()
        for name in names:
            if isinstance(found := listed.get(name), KvchatError):
                listener(Notice(f"{found} The chat goes on without it."))
            chosen += found if isinstance(found, list) else frozen.of_set(name)
        tools = named_and_sorted(chosen)
        if engine and tools:
            tools = self._accepted_by(engine, tools, listener)
        if tools == frozen.tools:
            return ToolsChange(frozen, BranchCost(0, 0.0))
        # Without the limit, turning tools off would put their long results into the prompt whole.
        limit = frozen.result_limit
        # A bundle's checkpoints hold the results as they were cut on the sender's machine.
        if engine and tools and not (limit and self._chat.chat.cache_scope):
            limit = self._services.config.tools.result_limit
            limit = min(limit, engine.about.context_size or limit)
        new, path = ChatTools(tools, limit), self._chat.path()
        if not any(each.role == "assistant" for each in path):
            return ToolsChange(new, BranchCost(0, 0.0))
        history = self._history_with(tools)
        coverage = self._services.backend.coverage(self._target(), history, self._cache_policy())
        preamble_tokens = estimate_tokens(history.system) + self._tokens(engine, tools)[0]
        costs = Costs(self._chat.tree, new, preamble_tokens, coverage)
        return ToolsChange(new, costs.after(path[-1].id))

    def _set_names(self, choices: Sequence[Choice]) -> list[str]:
        names = [each for each in choices if isinstance(each, str)]
        on_already = self._chat.chat.tools.sets
        self._services.tool_catalogue.check_names(set(names).difference(on_already))
        if functions := [each for each in choices if not isinstance(each, str)]:
            from kvchat.sessions.tools.functions import FunctionTools

            self._functions = FunctionTools(FUNCTIONS, functions)
            names.append(FUNCTIONS)
        return list(dict.fromkeys(names))

    def _list(self, names: Iterable[str]) -> dict[str, list[Tool] | KvchatError]:
        """All the servers start at once."""
        found: dict[str, list[Tool] | KvchatError] = {}
        listings: dict[str, Future[list[Tool]]] = {}
        for name in names:
            try:
                listings[name] = self._set(name).list_tools()
            except KvchatError as error:
                found[name] = error
        seconds = max(self._services.config.tools.timeout, _LEAST_START_SECONDS)
        for name, listing in listings.items():
            try:
                found[name] = result_of(listing, f"the tools of {name}", seconds)
            except KvchatError as error:
                found[name] = error
        return found

    def _accepted_by(
        self, engine: Engine, tools: tuple[Tool, ...], report: Report
    ) -> tuple[Tool, ...]:
        refused = refused_tools(engine, self._history_with(tools))
        for name, problem in refused.items():
            report(Notice(f"The tool {name} is left out: the engine refuses its schema. {problem}"))
        return tuple(tool for tool in tools if tool.name not in refused)

    def _report_on(
        self, name: str, listed: list[Tool] | KvchatError, engine: Engine | None
    ) -> SetReport:
        frozen = tuple(self._chat.chat.tools.of_set(name))
        problem = str(listed) if isinstance(listed, KvchatError) else None
        offered = named_and_sorted(listed if isinstance(listed, list) else ())
        if engine and offered:
            offered = self._accepted_by(engine, offered, ignore)
        tools = frozen or offered
        has_changed = not problem and named_and_sorted(tools) != offered
        tokens, is_estimate = self._tokens(engine, tools)
        return SetReport(name, bool(frozen), tools, tokens, is_estimate, problem, has_changed)

    def _tokens(self, engine: Engine | None, tools: Sequence[Tool]) -> tuple[int, bool]:
        """The count, and whether it is only an estimate."""
        if not tools:
            return 0, False
        if engine and (count := tool_tokens(engine, self._history_with(tools))) is not None:
            return count, False
        return sum(estimate_tokens("".join(tool.definition)) for tool in tools), True

    def _history_with(self, tools: Sequence[Tool]) -> History:
        return replace(self._empty_history(), tools=tuple(tool.definition for tool in tools))

    def _engine(self, report: Report) -> Engine:
        return self._services.backend.engine(self._target(), report, current_cancel())

    def _set(self, name: str) -> ToolSet:
        catalogue = self._services.tool_catalogue
        if name == FUNCTIONS and self._functions:
            return self._functions
        if name == FUNCTIONS and name not in catalogue.names():
            raise ToolError("These tools are functions of a Python program that is not running.")
        return catalogue.get(name)

    def _activity(self, report: Report) -> AbstractContextManager[Cancel]:
        chat_id = self._chat.chat.id
        return self._services.activities.begin(chat_id, ActivityKind.REPLY, self._target(), report)

    # Running

    def allow(self, *names: str) -> None:
        """Let these sets or tools run without asking, for as long as this process lasts."""
        for name in names:
            check_type("The name of a set or tool", name, str)
        self._allowed.update(names)

    def run_calls(self, reply: Message, listener: Listener) -> Message:
        """Answer the calls of a reply that has just ended. Returns the last result."""

        def permit(request: PermissionRequest) -> ToolSet:
            tools = self._set(request.tool.set_name)
            self._require_permission(request, tools.scope, listener)
            return tools

        timeout = self._services.config.tools.timeout
        return CallRunner(self._chat, reply, listener).run(permit, timeout)

    def close_step(self, last: Message, listener: Listener) -> Message:
        """Give a step from the history the results that it lacks, without running anything."""
        return CallRunner(self._chat, last, listener).close()

    def _require_permission(self, request: PermissionRequest, scope: str, report: Listener) -> None:
        tool = request.tool
        key = _permission_key(tool.set_name, tool.own_name, scope)
        if key in self._chat.chat.tools.always or self._is_allowed(tool):
            return
        if self.ask is None:
            how = f"Allow it with --allow {tool.name}, or `allow` under [tools] in config.toml."
            refusal = f"Refused a call to {tool.name}, which is not allowed to run. {how}"
            warning = f"written without {tool.name}, since a call to it was not allowed"
            report(TurnIncomplete(refusal, warning))
            raise ToolError("The call was not run: the user has not allowed this tool.")
        report(Status(f"asking whether {tool.name} may run"))
        answer = self.ask(request)
        if answer is Permission.ALWAYS:
            self._allow_for_chat([tool], scope)
        elif answer is Permission.ALWAYS_SET:
            # Each tool is named, so that one which the set gains later is asked about.
            self._allow_for_chat(self._chat.chat.tools.of_set(tool.set_name), scope)
        elif isinstance(answer, Refusal) and (message := answer.message.strip()):
            raise ToolError(f"The call was not run: the user declined it, and said: {message}")
        elif answer is not Permission.ONCE:
            raise ToolError("The call was not run: the user declined it.")

    def _allow_for_chat(self, tools: Sequence[Tool], scope: str) -> None:
        keys = [_permission_key(tool.set_name, tool.own_name, scope) for tool in tools]
        self._chat.change_tools(
            lambda stored: replace(stored, always=tuple(dict.fromkeys([*stored.always, *keys])))
        )

    def _is_allowed(self, tool: Tool) -> bool:
        allowed = self._allowed.union(self._services.config.tools.allow)
        if tool.set_name in allowed:
            return True
        # A server must not gain another set's permission by naming a tool after that set.
        sets = (FUNCTIONS, *self._services.tool_catalogue.names())
        return tool.name in allowed and tool.name not in sets


def _permission_key(set_name: str, own_name: str, scope: str) -> str:
    return f"{set_name}\n{own_name}\n{scope}"
