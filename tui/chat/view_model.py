"""An open chat: its conversation, the work running on it, and what that work has reported."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kvchat.backend.errors import Cancelled, ContextOverflow, EngineError, KvchatError, ModelError
from kvchat.backend.events import Delta, EngineReady, Notice, Reading, Restored, SaveState, Status
from kvchat.sessions.chat.events import Event, Listener, MessageAdded, MessageFinished
from kvchat.sessions.chat.records import Attachment, Message, Run
from kvchat.sessions.chat.tools import Permission, PermissionRequest, Refusal
from kvchat.sessions.errors import DatabaseBusy, NotFound
from kvchat.sessions.settings.chat_settings import LOCAL_SETTINGS
from kvchat.tui.chat.draft import Draft, Outgoing, ReadAttachments, joined
from kvchat.tui.chat.pending_writes import PendingWrites
from kvchat.tui.jobs import JobRunner, run_abandonable
from kvchat.tui.render.entries import Note
from kvchat.tui.render.meter import MeterState

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.tui.chat.permission import PendingPermission

Job = Callable[[Listener], object]
_DELETED = (
    "This chat was deleted in another window.",
    "/fork keeps this branch as a new chat. Unsent text is kept for /new.",
)
STARTING = "starting the reply"


class UntriedModel(NamedTuple):
    """What to do once a newly chosen model has started, or has failed to."""

    on_started: Callable[[], None]
    on_failed: Callable[[], None]


class PartialReply:
    """A reply as far as it has come."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self._text, self._reasoning = message.text, message.reasoning
        self._started = self._thought_until = time.monotonic()
        self.id = message.id

    def add(self, delta: Delta) -> None:
        self._text += delta.text
        if delta.calls:
            self._message = replace(self._message, tool_calls=delta.calls)
        if delta.reasoning:
            self._reasoning += delta.reasoning
            self._thought_until = time.monotonic()

    def message(self) -> Message:
        run = Run(reasoning_ms=(self._thought_until - self._started) * 1000)
        return replace(self._message, text=self._text, reasoning=self._reasoning, run=run)


class ChatViewModel:
    """Owns what is shown of one chat and not stored: its meter, notes, queue and partial reply.

    It runs one job at a time on the conversation. A foreground job is one that the user waits
    for, and makes the chat `busy`. A background job gives way to any newer job. Use it only on
    the interface's thread. It goes on working while another chat is on screen.
    """

    def __init__(
        self, conversation: "Conversation", jobs: JobRunner, writes: PendingWrites
    ) -> None:
        self.conversation = conversation
        self.meter = MeterState()
        self.engine: EngineReady | None = None
        self.draft = Draft()
        self.queue: list[Outgoing] = []
        self.busy = False
        # Another process deleted the chat. It stays on screen until the user leaves it.
        self.deleted_elsewhere = False
        # Another process changed what the next message follows, and the engine is not ready for it.
        self.needs_prepare = False
        self.untried_model: UntriedModel | None = None
        # Set until the screen has asked the user how to shorten the chat.
        self.overflow: ContextOverflow | None = None
        # Set until the screen has asked the user whether the call may run.
        self.permission: PendingPermission | None = None
        # Each with the id of the message that it follows.
        self.notes: list[tuple[str | None, Note]] = []
        self.partial_reply: PartialReply | None = None
        # Goes up whenever the transcript has to be listed again.
        self.revision = 0
        self._jobs = jobs
        self._writes = writes
        self._job_number = 0
        self._working = False
        # When the engine last reported, if the next thing to happen is its next report.
        self._heard_at: float | None = None
        self.stopping = False
        self._afterwards: Callable[[], None] | None = None

    @property
    def unsent_drafts(self) -> list[Draft]:
        """The queued messages and then the draft, in the order in which they will be sent."""
        return [*(queued.draft for queued in self.queue), self.draft]

    def show_note(self, text: str, detail: str = "") -> None:
        self._add_note(Note(text, detail))

    def show_error(self, error: KvchatError) -> None:
        """Show a failure until the next one, or until the next reply starts."""
        self.clear_errors()
        self._add_note(Note(error.problem, error.next_step, "error"))

    def clear_errors(self) -> None:
        self.notes = [(after, note) for after, note in self.notes if note.kind != "error"]
        self.revision += 1

    def context_changed(self) -> None:
        """The leaf or the settings changed, so the last turn's counts no longer describe it."""
        self._messages_changed()
        if not self.busy:
            self.meter = MeterState(self.meter.context_size)
            self.prepare()

    def take_in_changes(self) -> bool:
        """Follow what other processes did to the chat. Returns whether there is more to draw."""
        # The reply's thread is changing the conversation. The next call after it catches up.
        if self.busy:
            return False
        conversation = self.conversation
        leaf, settings = conversation.leaf, conversation.settings
        try:
            changed = conversation.refresh_if_changed()
        except DatabaseBusy:
            return False
        except NotFound:
            if self.deleted_elsewhere:
                return False
            self.deleted_elsewhere = True
            self.show_error(KvchatError(*_DELETED))
            return True
        if self.deleted_elsewhere:
            self.deleted_elsewhere, changed = False, True
            self.clear_errors()
        if not changed:
            return False
        self._messages_changed()
        now = conversation.settings
        if any(getattr(now, name) != getattr(settings, name) for name in LOCAL_SETTINGS):
            self.engine = None
        if (conversation.leaf, now) != (leaf, settings):
            # Preparing waits until the user types: a window that only watches must not take the
            # engine from the process that is using it.
            self.meter = MeterState(self.meter.context_size, estimate=self._estimate())
            self.needs_prepare = True
        return True

    def time_silence(self) -> bool:
        """Tell the meter how long a reply has waited for the engine. Returns whether to draw."""
        if not self.busy or self._heard_at is None:
            return False
        self.meter = replace(self.meter, silent_seconds=int(time.monotonic() - self._heard_at))
        return self.meter.is_engine_silent

    def send(self, outgoing: Outgoing) -> None:
        """Raises KvchatError, with nothing changed, if the message cannot be stored."""
        if self.busy or self.queue:
            self.queue.append(outgoing)
            return
        try:
            self._post(outgoing)
        except DatabaseBusy:
            self.queue.append(outgoing)
            self._writes.defer(self._send_queued)

    def _post(self, outgoing: Outgoing) -> None:
        if self.deleted_elsewhere:
            raise KvchatError(*_DELETED)
        if read := outgoing.read:
            # It waits in the queue, from which a stop or a failure returns it to the editor.
            self.queue.insert(0, outgoing)
            self.start(partial(self._read_attachments, read), "reading the attachments")
            return
        if editing := outgoing.draft.editing:
            self.conversation.post(outgoing.text, outgoing.attachments, after=editing.parent_id)
        else:
            self.conversation.post(outgoing.text, outgoing.attachments)
        self.start(self.conversation.reply)

    def start(self, job: Job, doing: str = STARTING) -> None:
        """Run something that the user waits for."""
        self.clear_errors()
        if self.conversation.may_use_tools:
            self.conversation.tools.ask = self._ask_permission
        self.busy, self.stopping, self.overflow = True, False, None
        self.meter = replace(self.meter, activity=Status(doing), restored=None)
        self._heard_at = None
        self._run(job)

    def check_stopping(self) -> None:
        """For a job's thread: raises Cancelled once the user has asked to stop."""
        if self.stopping:
            raise Cancelled

    def prepare(self) -> None:
        """Get the engine ready for wherever the next message will go."""
        self.needs_prepare = False
        self.meter = replace(self.meter, estimate=self._estimate())
        if editing := self.draft.editing:
            self.in_background(partial(self.conversation.prepare, after=editing.parent_id))
        else:
            self.in_background(self.conversation.prepare)

    def in_background(self, job: Job) -> None:
        if not self.busy:
            self._run(job)

    def stop(self, afterwards: Callable[[], None] | None = None) -> None:
        """Stop whatever is running. `afterwards` is called once the chat is free."""
        if afterwards and not self.busy:
            afterwards()
            return
        if not self.busy:
            self._return_queue()
        self.stopping, self._afterwards = self.busy, afterwards
        self.conversation.stop()

    def _ask_permission(self, request: PermissionRequest) -> Permission | Refusal:
        """Runs on the reply's thread."""
        from kvchat.tui.chat.permission import PendingPermission

        pending = PendingPermission(request)
        self._jobs.deliver(partial(setattr, self, "permission", pending), urgent=True)
        return pending.wait()

    def _messages_changed(self) -> None:
        if self.draft.editing and self.draft.editing.id not in self.conversation.tree:
            self.draft.editing = None
        self.revision += 1

    def _estimate(self) -> int:
        from kvchat.sessions.conversation.histories import estimate_message

        return sum(map(estimate_message, self.conversation.context_path()))

    def _run(self, job: Job) -> None:
        self._job_number = number = self._job_number + 1
        self._working = True

        def listener(event: object) -> None:
            # A stop that came before this job had begun its work missed it, so repeat the stop.
            if self.stopping and number == self._job_number:
                self.conversation.stop()
            urgent = isinstance(event, MessageFinished)
            self._jobs.deliver(partial(self._on_event, number, event), urgent=urgent)

        ended = partial(self._ended, job)
        self._jobs.run(
            partial(job, listener),
            lambda _: ended(None),
            ended,
            cancelled=partial(ended, None, cancelled=True),
            group=self,
        )

    def _on_event(self, number: int, event: object) -> None:
        current = number == self._job_number
        match event:
            case Delta() if self.partial_reply:
                self.partial_reply.add(event)
            case Notice(text) if all(text != last.text for _, last in self.notes[-1:]):
                self.show_note(text)
            case EngineReady() if current:
                if self.engine and self.engine.model != event.model:
                    # The counts are in the other model's tokens.
                    self.meter = MeterState(estimate=self.meter.estimate)
                self.engine = event
                self._keep_untried_model()
            case MessageAdded(message) | MessageFinished(message):
                self.partial_reply = (
                    PartialReply(message) if message.status == "streaming" else None
                )
                self.revision += 1
        # The current job may be waiting for a download or a model load that an older job began,
        # so the older job's progress is still shown.
        inherited = isinstance(event, Status) and self._working and self.partial_reply is None
        if current or inherited or (isinstance(event, SaveState) and not self.busy):
            self.meter = replace(self.meter.after(event), silent_seconds=0)
            is_from_engine = isinstance(event, EngineReady | Restored | Reading | Delta)
            self._heard_at = time.monotonic() if is_from_engine else None

    def _ended(self, job: Job, error: KvchatError | None, cancelled: bool = False) -> None:
        foreground, stopped = self.busy, self.stopping or cancelled
        self.busy = self.stopping = self._working = False
        self.partial_reply = self.permission = None
        self.meter = replace(self.meter, activity=None, silent_seconds=0)
        if self.untried_model and isinstance(error, ModelError | EngineError) and not stopped:
            self._revert_model(self.untried_model, error, job if foreground else None)
        elif foreground:
            self._foreground_ended(None if stopped else error, stopped)
        elif error and not stopped and not isinstance(error, ContextOverflow):
            self.show_error(error)

    def _foreground_ended(self, error: KvchatError | None, stopped: bool) -> None:
        self.revision += 1
        if error or stopped:
            self._return_queue()
        if isinstance(error, ContextOverflow):
            self.overflow = error
            grow = "/model" if error.is_model_limit else "raise the limit with /set ctx_size N"
            advice = f"Use /compact or /edit, or {grow}. Then /retry."
            self.show_error(KvchatError(error.problem, advice))
        elif error:
            self.show_error(error)
        afterwards, self._afterwards = self._afterwards, None
        if afterwards:
            afterwards()
        elif self.queue:
            self._send_queued()
        elif not error and not (stopped and self.engine is None):
            self.prepare()

    def _send_queued(self) -> None:
        if self.busy or not self.queue:
            return
        try:
            self._post(self.queue[0])
        except DatabaseBusy:
            self._writes.defer(self._send_queued)
        except KvchatError as error:
            self._return_queue()
            self.show_error(error)
        else:
            del self.queue[0]

    def _read_attachments(self, read: ReadAttachments, listener: Listener) -> None:
        """A job that completes the first queued message."""

        def take(attachments: tuple[Attachment, ...]) -> None:
            self.queue[0] = self.queue[0]._replace(attachments=attachments, read=None)

        # A stopped read runs on in its thread, and what it reports then must not be shown.
        events: list[Event] = []
        attachments = run_abandonable(partial(read, events.append), self.check_stopping)
        for event in events:
            listener(event)
        self._jobs.deliver(partial(take, attachments))

    def _return_queue(self) -> None:
        while self.queue:
            self.draft = joined([self.queue.pop().draft, self.draft])
            self.revision += 1

    def _keep_untried_model(self) -> None:
        untried_model, self.untried_model = self.untried_model, None
        try:
            if untried_model:
                untried_model.on_started()
        except KvchatError as error:
            self.show_error(error)

    def _revert_model(
        self, untried_model: UntriedModel, error: KvchatError, job: Job | None
    ) -> None:
        self.untried_model = None
        self.show_note(error.problem, error.next_step)
        try:
            untried_model.on_failed()
        except KvchatError as second:
            self.show_error(second)
            return
        if job:
            self.start(job)
        else:
            self.prepare()

    def _add_note(self, note: Note) -> None:
        after = self.conversation.leaf.id if self.conversation.leaf else None
        # An edit that is being sent is about to take the old branch, and its notes, off the screen.
        if self.queue and (editing := self.queue[0].draft.editing):
            after = editing.parent_id
        if not any((after, note.text) == (at, other.text) for at, other in self.notes[-1:]):
            self.notes.append((after, note))
            self.revision += 1
