"""Answers another program's request as one turn of the backend."""

import re
import sys
from dataclasses import replace
from functools import partial

from kvchat.backend.cache_policy import CachePolicy, Keep
from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.target import Target
from kvchat.backend.events import Event, Notice, Report, SaveState, ignore
from kvchat.backend.prompt.history import History, ToolDefinition
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.replies.request import Outcome, Request
from kvchat.backend.serve.client_behaviour import ClientBehaviour
from kvchat.backend.serve.conversations import SERVED_GROUP, Conversations, ServedConversation
from kvchat.backend.serve.parsing import ClientHints, ClientRequest, Errand
from kvchat.backend.serve.prompt_starts import PromptStarts
from kvchat.backend.serve.tags import tagged, with_tagged_reply
from kvchat.backend.service import Backend
from kvchat.backend.thread_queue import ThreadQueue
from kvchat.backend.waiting import cancellable

# A longer reply is no title or summary, and costs too much to read again.
_LONGEST_SIDE_REPLY = 512
_KEPT_CLIENTS = 32
# Lent tools must leave this many tokens for the summary, or an eighth of a small context.
_SUMMARY_TOKENS = 4096
_ASKS_FOR_SUMMARY = re.compile(r"\bsummar(y|i[sz]e)", re.IGNORECASE)


class Answerer:
    """Owns the order of requests, and what is known of each client. Any thread may call it."""

    def __init__(self, backend: Backend, target: Target) -> None:
        self._backend = backend
        self._target = target
        self._starts = PromptStarts(backend)
        self.conversations = Conversations(backend, self._starts)
        self._queue = ThreadQueue()
        # By the client's User-Agent.
        self._behaviours: dict[str, ClientBehaviour] = {}

    def answer(
        self, asked: ClientRequest, client: str, outcome: Outcome, report: Report, cancel: Cancel
    ) -> bool:
        """Stream the reply into `outcome`. True if it was a side request, and so is not saved."""
        sent, hints = tagged(asked.history), asked.hints
        with cancellable(report, cancel), self.conversations.turn(sent, hints) as conversation:
            runner = self._backend.runner(conversation.owner)
            history = sent
            if not conversation.is_side:
                history = self._starts.with_first_date(conversation.owner, sent, report)
            if hints.errand is Errand.SUMMARY or _may_ask_for_summary(sent):
                tools = self._starts.earlier_tools(conversation.owner, sent)
                history = self._with_lent_tools(history, tools, report, cancel)
            keep = _what_to_keep(conversation, hints)
            policy = CachePolicy(conversation.owner, SERVED_GROUP, exact=asked.exact, keep=keep)
            history = history.with_options(day=conversation.day)
            behaviour = self._learn_behaviour(client, conversation, history)
            if not _goes_on_from(conversation.answered, history):
                # The backend would give up that save for a chat's next request. Here it may be
                # another client's, who began with the same words and will be back.
                runner.wait_for_save(ignore, cancel)

            def as_resent(answered: History) -> History | None:
                if hints.errand or conversation.is_errand:
                    return None
                conversation.answered = answered = with_tagged_reply(answered, sent)
                conversation.is_side &= (outcome.completion_tokens or 0) <= _LONGEST_SIDE_REPLY
                return None if conversation.is_side else behaviour.applied_to(answered)

            # The reply's tag is empty because it depends on the text: `as_resent` sets it.
            request = Request(
                history,
                policy,
                asked.sampling,
                report,
                cancel,
                "",
                outcome,
                as_resent,
                old_messages=conversation.old_messages,
                report_save=partial(_report_problems, report),
            )
            with self._queue.front(self._width(), "other requests"):
                runner.reply(self._target, request)
            return conversation.is_side or hints.errand is not None

    def _with_lent_tools(
        self, history: History, tools: tuple[ToolDefinition, ...], report: Report, cancel: Cancel
    ) -> History:
        """Templates show the tools first, so a request that leaves them out would reuse nothing."""
        if history.tools or not tools:
            return history
        engine = self._backend.engine(self._target, report, cancel, bool(history.images))
        if engine.pool is None:
            return history
        lent = replace(history, tools=tools).with_options(tool_options=(("tool_choice", "none"),))
        if context := engine.about.largest_context:
            room = context - len(PromptRenderer(engine).tokens(lent))
            if room < min(_SUMMARY_TOKENS, context // 8):
                report(Notice("The conversation's tools would leave no room for the summary."))
                return history
        report(Notice("The request for a summary is shown its conversation's tools, to reuse it."))
        return lent

    def _width(self) -> int:
        """How many replies can be under way. A server that cannot save has no limit of kvchat's."""
        engine = self._backend.last_engine(self._target)
        return engine.slots if engine and engine.pool else sys.maxsize

    def _learn_behaviour(
        self, client: str, conversation: ServedConversation, history: History
    ) -> ClientBehaviour:
        behaviour = self._behaviours.pop(client, ClientBehaviour()).after_seeing(
            conversation.answered, history
        )
        self._behaviours[client] = behaviour
        for oldest in list(self._behaviours)[:-_KEPT_CLIENTS]:
            self._behaviours.pop(oldest, None)
        return behaviour


def _report_problems(report: Report, event: Event) -> None:
    """The request has ended by the time of its save, so only the log can hear of a failure."""
    if isinstance(event, Notice) or (isinstance(event, SaveState) and not event.is_deferred):
        report(event)


def _what_to_keep(conversation: ServedConversation, hints: ClientHints) -> Keep:
    if conversation.is_errand:
        # Its instructions may have thousands of tokens, and come again with every session.
        return Keep.ATTACHMENTS
    return Keep.SLOT if conversation.is_side or hints.errand else Keep.CHECKPOINTS


def _may_ask_for_summary(history: History) -> bool:
    """A guess, for clients that do not say what a request is for."""
    last = history.messages[-1]
    return not history.tools and last.role == "user" and bool(_ASKS_FOR_SUMMARY.search(last.text))


def _goes_on_from(answered: History | None, history: History) -> bool:
    if answered is None or answered.prompt_digest != history.prompt_digest:
        return False
    if history.is_text:
        return history.text.startswith(answered.text.rstrip())
    return any(message.tag == answered.messages[-1].tag for message in history.messages)
