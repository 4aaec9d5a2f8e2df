"""One chat, and the engine work that it asks for. The TUI, the CLI and scripts all use this."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Protocol

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.errors import Cancelled, ContextOverflow
from kvchat.backend.events import ignore
from kvchat.backend.images import Image
from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.sessions.arguments import check_callable, check_type
from kvchat.sessions.chat.events import Listener, Replayed
from kvchat.sessions.chat.records import (
    Attachment,
    BranchCost,
    ChatRecord,
    Message,
    images_of,
    new_id,
)
from kvchat.sessions.chat.steps import is_step, last_result
from kvchat.sessions.conversation.activities import ActivityKind
from kvchat.sessions.conversation.editing import ACTIVE, After, Attachable, new_message
from kvchat.sessions.conversation.histories import (
    content_parts,
    context_path,
    estimate_image,
    estimate_tokens,
    pinned_tags,
    preamble,
    prompt_text,
)
from kvchat.sessions.conversation.model_chat import ModelChat, Recovery, Schema, SharedServices
from kvchat.sessions.errors import InputError
from kvchat.sessions.settings.chat_settings import SAMPLERS, ChatSettings
from kvchat.sessions.settings.targets import in_force

# The code that drives an engine is imported where it is used, so that a chat opens without it.
if TYPE_CHECKING:
    from kvchat.backend.turns.background import PrepareResult
    from kvchat.backend.turns.jobs import Job
    from kvchat.sessions.conversation.costs import Costs, ShorteningCost
    from kvchat.sessions.conversation.turn import Turn

# Settings that decide which tokens a history makes, or what their state means.
_RE_READING = (
    *("model", "server", "url", "llama_server"),
    *("system", "date", "thinking", "reasoning_effort", "exact"),
)
_MAX_COUNTED_CHARACTERS = 2_000_000


class ForkingServices(SharedServices, Protocol):
    """`Workspace` provides it."""

    def add_fork(self, record: ChatRecord, source_id: str) -> "Conversation": ...


class Conversation(ModelChat):
    """What can be asked of one chat: replies, work ahead of the user, settings and costs.

    Calls block. A `listener` hears of their progress, and `stop` works from any thread.
    """

    workspace: ForkingServices

    @property
    def busy(self) -> bool:
        return self.workspace.activities.is_replying(self.chat.id)

    def is_mid_turn(self, end: After = ACTIVE) -> bool:
        """Whether the branch that ends here is an unfinished tool turn, which `extend` resumes."""
        seen = context_path(self.tree.path(self.resolve(end))) if self.chat.tools.tools else []
        return bool(seen) and is_step(seen[-1])

    # Replies

    def send(
        self,
        text: str,
        attachments: Sequence[Attachable] = (),
        after: After = ACTIVE,
        listener: Listener = ignore,
        schema: Schema = None,
    ) -> Message:
        """Store a user's message and return the reply. To branch, name an older `after`."""
        check_callable("listener", listener)
        turn = self._turn(listener, schema=schema)
        return turn.answer(self.post(text, attachments, after).id)

    def reply(
        self, listener: Listener = ignore, logprobs: bool = False, schema: Schema = None
    ) -> Message:
        """Answer the leaf."""
        leaf = self.leaf
        if leaf is None or leaf.role == "assistant":
            raise InputError("There is no message to answer.", "Send one first.")
        return self._turn(listener, logprobs, schema).answer(leaf.id)

    def retry(
        self,
        message_id: str | None = None,
        listener: Listener = ignore,
        logprobs: bool = False,
        model: str | None = None,
        schema: Schema = None,
    ) -> Message:
        """Another reply to the last user message at or before `message_id`.

        A `model` writes this reply only: the chat keeps its own.
        """
        path = self.tree.path(self.resolve(message_id or ACTIVE))
        question = next((each for each in reversed(path) if each.role == "user"), None)
        if question is None:
            raise InputError("There is no user message to answer again.", "Send one first.")
        return self._turn(listener, logprobs, schema, model).answer(question.id)

    def extend(
        self,
        message_id: str | None = None,
        listener: Listener = ignore,
        logprobs: bool = False,
        schema: Schema = None,
    ) -> Message:
        """Continue a reply that was cut off, as its sibling, or a tool turn that was stopped."""
        end = self.resolve(message_id or ACTIVE)
        if end is not None and self.is_mid_turn(end):
            self.select(end := last_result(self.tree, end).id)
            return self._turn(listener, logprobs, schema).answer(end)
        if schema is not None:
            raise InputError("A schema holds from a reply's start.", "Retry the message with it.")
        if end is None or (old := self.tree[end]).role != "assistant":
            raise InputError("Only a reply can be continued.", "Pick one, or retry the message.")
        if not (old.text or old.reasoning):
            return self.retry(end, listener, logprobs)
        start = new_message(old.parent_id, "assistant", old.text, reasoning=old.reasoning)
        return self._turn(listener, logprobs).answer(end, start)

    def ask_aside(self, text: str, listener: Listener = ignore) -> Message:
        """Answer a side question. It is stored as a branch, and the active one stays as it is."""
        from kvchat.sessions.conversation.cheap_branches import ask_aside

        return ask_aside(self, text, listener)

    def alternatives(
        self, count: int, message_id: str | None = None, listener: Listener = ignore
    ) -> list[Message]:
        """More replies beside the last one at or before `message_id`. `select` picks one."""
        from kvchat.sessions.conversation.cheap_branches import write_alternatives

        return write_alternatives(self, count, message_id, listener)

    def stop(self) -> None:
        """End whatever this chat is doing. A reply keeps its text so far."""
        self.workspace.activities.stop(self.chat.id)

    def compact(self, listener: Listener = ignore, instructions: str = "") -> Message:
        """Have the model summarise the older turns, as `instructions` say. They stay in the tree.

        Without instructions, a summary that was prepared in the background is taken.
        """
        check_type("instructions", instructions, str)
        return self._turn(listener).shorten("compact", self.resolve(ACTIVE), instructions.strip())

    def keep_latest(self, listener: Listener = ignore) -> Message:
        """Show the model only the latest turns from here on. The rest stay in the tree."""
        return self._turn(listener).shorten("latest", self.resolve(ACTIVE))

    def resume_after_overflow(
        self, overflow: ContextOverflow, way: Recovery, listener: Listener = ignore
    ) -> None:
        """Make room, and go on with the turn that raised `overflow`."""
        self._turn(listener).recover(overflow, way, self.resolve(ACTIVE))

    def replay(
        self,
        listener: Listener = ignore,
        settings: ChatSettings | None = None,
        logprobs: bool = False,
    ) -> list[Replayed]:
        """Ask each user message of the active branch again, as it was asked then."""
        from kvchat.sessions.conversation.replay import replay

        check_type("settings", settings, ChatSettings, optional=True)
        return replay(self, settings or ChatSettings(), listener, logprobs)

    # Work ahead of the user

    def start_engine(self, listener: Listener = ignore) -> None:
        with self._activity(ActivityKind.BACKGROUND, self.target(), listener) as cancel:
            images = any(message.images for message in self.context_path())
            self.workspace.backend.engine(self.target(), listener, cancel, images)

    def prepare(self, listener: Listener = ignore, after: After = ACTIVE) -> None:
        """Save the last reply, and have the engine ready for a message after `after`.

        If the context is nearly full and cannot grow, a summary is prepared too.
        """
        from kvchat.backend.turns.jobs import CheckSaved, Resume

        kind = Resume if self.workspace.config.cache.background else CheckSaved
        with suppress(Cancelled):
            self._prepare(kind, after, listener, may_summarise=kind is Resume and after is ACTIVE)

    def save(self, listener: Listener = ignore) -> None:
        """Wait until the state after the last reply is on disk. It gets there without this too."""
        with self._activity(ActivityKind.SAVING, self.target(), listener) as cancel:
            self.workspace.backend.runner(self.chat.id).wait_for_save(listener, cancel)

    def warm(self, listener: Listener = ignore, every_message: bool = True) -> "PrepareResult":
        """Make the missing checkpoints of the active branch, or just enough to reach its end."""
        from kvchat.backend.turns.jobs import Resume, Warm

        self.save()
        result = self._prepare(Warm if every_message else Resume, ACTIVE, listener)
        self.store_overrides()
        return result

    def read_ahead(
        self,
        text: str,
        attachments: Sequence[Attachment] = (),
        listener: Listener = ignore,
        after: After = ACTIVE,
    ) -> None:
        """Read the long start of a message that is still being typed."""
        from kvchat.backend.turns.jobs import ReadAhead

        draft = HistoryMessage("user", tuple(content_parts(text, attachments)))
        if self.workspace.config.cache.background and draft.parts:
            with suppress(Cancelled):
                self._prepare(partial(ReadAhead, draft=draft), after, listener)

    # Settings and costs

    def configure(self, **changes: object) -> None:
        """Change settings that the chat remembers. None clears one."""
        self.change_settings(set(changes), partial(_changed, changes=changes))

    def cost_of(self, **changes: object) -> BranchCost:
        """What `configure` would have the engine read again."""
        now = self.settings
        then = in_force(_changed(self.chat.settings, changes), self.workspace.config)
        if self.leaf is None or all(getattr(now, n) == getattr(then, n) for n in _RE_READING):
            return BranchCost(0, 0.0)
        return self._costs(then).after(self.leaf.id)

    def branch_costs(self) -> dict[str, BranchCost]:
        """For each message, what branching there would have the engine read again."""
        return self._costs(self.settings).of_branches()

    def shortening_costs(
        self, context_size: int | None, prompt_tokens: int | None = None, steered: bool = False
    ) -> dict[str, "ShorteningCost"]:
        """What `compact` and `keep_latest` would take, as "compact" and "latest". Needs no engine.

        The engine's count of the whole prompt, if it gave one, makes the estimates closer.
        A summary that is `steered` by instructions has to be written, even if one was prepared.
        """
        costs = self._costs(self.settings)
        return costs.of_shortening(self.resolve(ACTIVE), context_size, prompt_tokens, steered)

    def sampler_defaults(self) -> dict[str, float]:
        """What the engine uses for samplers that are not set. Empty if none at hand can tell."""
        defaults = self.workspace.backend.sampler_defaults(self.target())
        return {name: defaults[name] for name in SAMPLERS if name in defaults}

    def count_attached(self, attachments: Sequence[Attachment]) -> tuple[int, bool]:
        """As `count_tokens`, for attachments as the model gets them."""
        text = prompt_text("", (replace(each, image=None) for each in attachments))
        # The engine would take seconds over a text that no context holds.
        counts = [
            self.count_tokens(text)
            if len(text) < _MAX_COUNTED_CHARACTERS
            else (estimate_tokens(text), True),
            *map(self.count_image_tokens, images_of(attachments)),
        ]
        return sum(count for count, _ in counts), any(is_estimate for _, is_estimate in counts)

    def count_image_tokens(self, image: Image) -> tuple[int, bool]:
        """As `count_tokens`. Only an engine that has the model's projector loaded can tell."""
        check_type("image", image, Image)
        count = self.workspace.backend.count_image_tokens(self.target(), image)
        return (estimate_image(image), True) if count is None else (count, False)

    def fork(self, message_id: str | None = None) -> "Conversation":
        """A new chat that holds the path to a message, and shares its checkpoints."""
        if self.is_temporary:
            raise InputError("A fork is stored, and this chat is temporary.", "Branch within it.")
        path = self.tree.path(self.resolve(message_id or ACTIVE))
        if not path or path[-1].status == "streaming":
            raise InputError("There is no finished message to fork from.", "Wait for a reply.")
        chat = replace(self.chat, id=new_id(), title=f"{self.chat.title} (fork)", pinned=False)
        chat = replace(chat, active_message_id=path[-1].id, cache_scope=None)
        chat = replace(chat, tools=replace(chat.tools, always=()))
        return self.workspace.add_fork(ChatRecord(chat, tuple(path)), self.chat.id)

    @cached_property
    def _summary_failed_after(self) -> set[str]:
        return set()

    def _turn(
        self,
        listener: Listener,
        logprobs: bool = False,
        schema: Schema = None,
        model: str | None = None,
    ) -> "Turn":
        from kvchat.sessions.conversation.turn import Turn

        return Turn(self, listener, logprobs, schema, model)

    def _costs(self, settings: ChatSettings) -> "Costs":
        from kvchat.sessions.conversation.costs import Costs

        history = self.history(None, settings)
        policy = self.cache_policy(None, settings)
        coverage = self.workspace.backend.coverage(self.target(settings), history, policy)
        return Costs(self.tree, self.chat.tools, estimate_tokens(preamble(history)), coverage)

    def _prepare(
        self,
        make_job: Callable[[History, CachePolicy, bool], "Job"],
        after: After,
        listener: Listener,
        may_summarise: bool = False,
    ) -> "PrepareResult":
        from kvchat.backend.turns.background import PrepareResult
        from kvchat.backend.turns.jobs import CheckSaved

        if self.is_temporary:
            return PrepareResult(problem="the chat is temporary")
        target, workspace, end = self.target(), self.workspace, self.resolve(after)
        if end is not None and self.tree[end].status == "streaming":
            # Another process is writing that reply, so its text is not worth reading yet.
            end, make_job = self.tree[end].parent_id, CheckSaved
        with self._activity(ActivityKind.BACKGROUND, target, listener) as cancel:
            self.apply_wanted_tools(listener)
            workspace.backend.pin(self.chat.id, pinned_tags(self.tree))
            job = make_job(self.history(end), self.cache_policy(end), after is ACTIVE)
            result = workspace.backend.runner(self.chat.id).prepare(target, job, listener, cancel)
            if may_summarise and not isinstance(job, CheckSaved):
                from kvchat.sessions.conversation.shortening import Shortener

                shortener = Shortener(self, end, self.settings, target, listener, cancel)
                shortener.prepare(result.tokens, self._summary_failed_after)
            return result


def _changed(settings: ChatSettings, changes: dict[str, object]) -> ChatSettings:
    cleared = {name: None for name, value in changes.items() if value is None}
    if "date" in cleared:
        changes = {"follow_date": True} | changes
    return ChatSettings().with_values(changes).over(settings).with_values(cleared)
