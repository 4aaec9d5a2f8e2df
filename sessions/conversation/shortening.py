"""Making room in one chat: when the user asks or the context is full, or ahead of need."""

from dataclasses import dataclass, replace
from functools import partial

from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.target import LocalTarget, Target
from kvchat.backend.errors import ContextOverflow
from kvchat.backend.events import Background, Delta, Notice, Reading, Status, ignore
from kvchat.backend.prompt.history import History
from kvchat.backend.turns.jobs import EnsureSaved, Resume
from kvchat.sessions.chat.events import Event, Listener, MessageAdded, MessageFinished
from kvchat.sessions.chat.records import Message
from kvchat.sessions.chat.tree import PREPARED_SUMMARY, last_finished_turn, last_summary_id
from kvchat.sessions.conversation import compaction
from kvchat.sessions.conversation.cheap_branches import save_before_leaving
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.conversation.generate import ReplyRequest, generate
from kvchat.sessions.conversation.histories import pinned_tags, with_results_as_seen
from kvchat.sessions.conversation.model_chat import ModelChat, Shortening
from kvchat.sessions.conversation.summaries import Summariser, SummaryRefused
from kvchat.sessions.errors import InputError
from kvchat.sessions.settings.chat_settings import ChatSettings

# A summary is prepared once a chat fills this share of the largest context that it can have.
PREPARE_FROM = 0.8
_PREPARING = Status("preparing a summary in the background · sending does not wait for it")
_SUMMARISED = "Summarised the older turns. The originals are still stored."
_SWITCHED = "Switched to the summary that was prepared earlier. The originals are still stored."
_KEPT_LATEST = "Kept the latest turns. The older ones are left out of the prompt, but still stored."


@dataclass
class Shortener:
    """Works on the branch that ends at message `end`, within an activity that has begun."""

    chat: ModelChat
    end: str | None
    settings: ChatSettings
    target: Target
    listener: Listener
    cancel: Cancel

    def shorten(
        self, way: Shortening, context_size: int | None = None, instructions: str = ""
    ) -> list[Message]:
        """Store a summary, and a copy of any unanswered message below it. Returns those.

        `context_size` is what an overflow revealed, which some servers tell in no other way.
        """
        chat = self.chat
        engine = chat.workspace.backend.engine(self.target, self.listener, self.cancel)
        context_size = context_size or engine.about.largest_context
        path, history = self._path(), chat.history(self.end, self.settings)
        model = self._summariser(context_size, history, is_background=False)
        prepared = None if instructions else chat.tree.prepared_summary(self.end)
        if way == "latest":
            added, notice = compaction.leave_out_older(path, model.sizes(history)), _KEPT_LATEST
        elif prepared and (switched := compaction.switch_to(prepared, path, model.sizes(history))):
            added, notice = switched, _SWITCHED
        else:
            added = compaction.summarise_older(path, history, model, instructions)
            notice = _SUMMARISED
        chat.add(added)
        for message in added:
            self.listener(MessageAdded(message))
        self.listener(MessageFinished(added[0]))
        if names := compaction.dropped_names(added[0]):
            notice += f" These attachments no longer fit, so the model does not see them: {names}."
        self.listener(Notice(notice))
        return added

    def prepare(self, filled: int, failed_after: set[str]) -> None:
        """Prepare a summary if the chat's `filled` tokens nearly fill the context.

        The summary is stored as an aside, and the state of the shortened chat is saved. Any other
        use of the engine ends this work, and the next call does what is left.
        If no summary can be written, the id of the branch's last summary goes into `failed_after`,
        and that branch is not tried again until it has a newer one.
        """
        chat, backend, end = self.chat, self.chat.workspace.backend, self.end
        # Another party's server may charge for the work, or have other users.
        engine = backend.last_engine(self.target) if isinstance(self.target, LocalTarget) else None
        context_size = engine.about.largest_context if engine else None
        if not (end and context_size and context_size * PREPARE_FROM <= filled < context_size):
            return
        path = self._path()
        if last_finished_turn(path) != path[-1]:
            return
        history = chat.history(end)
        model = self._summariser(context_size, history, is_background=True)
        summary = chat.tree.prepared_summary(end)
        if summary and compaction.is_outdated(summary, path, model.sizes(history)):
            summary = None
        if summary is None and last_summary_id(path) in failed_after:
            return
        self.cancel.check()
        save_before_leaving(chat, end, ignore, self.cancel)
        runner = backend.runner(chat.chat.id)
        if (summary := summary or self._write_prepared(path, history, model)) is None:
            # Trying after every turn would keep the engine busy for nothing. When the context is
            # full a summary is tried again, and the user is told if that fails too.
            failed_after.add(last_summary_id(path))
        else:
            backend.pin(chat.chat.id, pinned_tags(chat.tree))
            job = EnsureSaved(
                chat.history(summary.id), chat.cache_policy(summary.id), at_leaf=False
            )
            runner.prepare(self.target, job, self._report_on_preparing, self.cancel)
        # The next message most likely still fits, so the slot goes back to the active branch.
        resume = Resume(chat.history(end), chat.cache_policy(end))
        runner.prepare(self.target, resume, ignore, self.cancel)

    def _write_prepared(
        self, path: list[Message], history: History, model: Summariser
    ) -> Message | None:
        self.listener(_PREPARING)
        try:
            (summary,) = compaction.summarise_older(path, history, model)
        except (SummaryRefused, InputError, ContextOverflow):
            return None
        summary = replace(summary, label=PREPARED_SUMMARY)
        self.chat.add([summary], activate=False)
        return summary

    def _summariser(
        self, context_size: int | None, history: History, is_background: bool
    ) -> Summariser:
        answer = partial(self._answer, is_background)
        report = ignore if is_background else self.listener
        shows_reasoning = self.chat.workspace.backend.shows_past_reasoning(self.target, history)
        return Summariser(context_size, self._count_tokens, answer, report, shows_reasoning)

    def _path(self) -> list[Message]:
        return with_results_as_seen(self.chat.tree.path(self.end), self.chat.chat.tools)

    def _count_tokens(self, text: str) -> tuple[int, bool]:
        self.cancel.check()
        return self.chat.count_tokens(text)

    def _answer(self, is_background: bool, history: History, max_tokens: int) -> Message:
        listener = ignore if is_background else self._report_on_summary
        limited = replace(self.settings, max_tokens=max_tokens, stop=None)
        policy = self.chat.cache_policy(self.end, self.settings)
        start = new_message(self.end, "summary", "")
        request = ReplyRequest(
            self.target, history, policy, limited, start, is_background=is_background
        )
        return generate(self.chat.workspace.backend, request, listener, self.cancel)

    def _report_on_summary(self, event: Event) -> None:
        # A summary does not stream, so progress would rest at "reading 100%" while it is written.
        if isinstance(event, Reading) and event.position == event.counts.prompt_tokens:
            self.listener(Status("writing the summary"))
        elif not isinstance(event, Delta):
            self.listener(event)

    def _report_on_preparing(self, event: Event) -> None:
        # The counts are those of the shortened history, and the meter shows the active branch.
        if isinstance(event, Background):
            self.listener(_PREPARING)
