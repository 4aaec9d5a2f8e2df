"""Answers another program's request as one turn of the backend."""

import sys
from functools import partial

from kvchat.backend.cache_policy import CachePolicy, Keep
from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.target import Target
from kvchat.backend.events import Event, Notice, Report, SaveState, ignore
from kvchat.backend.prompt.history import History
from kvchat.backend.replies.request import Outcome, Request
from kvchat.backend.serve.client_behaviour import ClientBehaviour
from kvchat.backend.serve.conversations import SERVED_GROUP, Conversations, ServedConversation
from kvchat.backend.serve.parsing import ClientRequest
from kvchat.backend.serve.tags import tagged
from kvchat.backend.service import Backend
from kvchat.backend.thread_queue import ThreadQueue
from kvchat.backend.waiting import cancellable

# A longer reply is no title or summary, and costs too much to read again.
_LONGEST_SIDE_REPLY = 512
_KEPT_CLIENTS = 32


class Answerer:
    """Owns the order of requests, and what is known of each client. Any thread may call it."""

    def __init__(self, backend: Backend, target: Target) -> None:
        self._backend = backend
        self._target = target
        self.conversations = Conversations(backend)
        self._queue = ThreadQueue()
        # By the client's User-Agent.
        self._behaviours: dict[str, ClientBehaviour] = {}

    def answer(
        self, asked: ClientRequest, client: str, outcome: Outcome, report: Report, cancel: Cancel
    ) -> bool:
        """Stream the reply into `outcome`. True if it was a side request, and so is not saved."""
        history = tagged(asked.history)
        with cancellable(report, cancel), self.conversations.turn(history) as conversation:
            runner = self._backend.runner(conversation.owner)
            keep = Keep.SLOT if conversation.is_side else Keep.CHECKPOINTS
            policy = CachePolicy(conversation.owner, SERVED_GROUP, exact=asked.exact, keep=keep)
            history = history.with_options(day=conversation.day)
            behaviour = self._learn_behaviour(client, conversation, history)
            if not _goes_on_from(conversation.answered, history):
                # The backend would give up that save for a chat's next request. Here it may be
                # another client's, who began with the same words and will be back.
                runner.wait_for_save(ignore, cancel)

            def as_resent(answered: History) -> History | None:
                conversation.answered = answered = tagged(answered)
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
            return conversation.is_side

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


def _goes_on_from(answered: History | None, history: History) -> bool:
    if answered is None or answered.prompt_digest != history.prompt_digest:
        return False
    if history.is_text:
        return history.text.startswith(answered.text.rstrip())
    return any(message.tag == answered.messages[-1].tag for message in history.messages)
