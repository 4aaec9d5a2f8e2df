"""What is asked of the backend for one reply, and what comes of it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.cancel import Cancel
from kvchat.backend.events import Counts, Report, ToolCall, ignore
from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.prompt.parts import Part, Reasoning, Text, ThinkTags
from kvchat.backend.replies.counting import BackgroundDelay, Span


@dataclass(frozen=True)
class Sampling:
    seed: int
    max_tokens: int | None = None
    samplers: Mapping[str, object] = field(default_factory=dict)
    logprobs: bool = False
    # A JSON schema that the engine holds the reply to.
    schema: Mapping[str, object] | None = None
    # The most tokens of reasoning, after which the model is made to answer.
    thinking_budget: int | None = None

    @property
    def has_grammar(self) -> bool:
        return self.schema is not None or "grammar" in self.samplers


@dataclass
class Outcome:
    """Filled in as a reply streams, so that one cut short still has its facts."""

    model: str | None = None
    model_path: str | None = None
    conditions: dict[str, str] = field(default_factory=dict)
    template_arguments: dict[str, object] = field(default_factory=dict)
    default_samplers: dict[str, float] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    completion_tokens: int | None = None
    finish_reason: str | None = None
    # The stop text that ended the reply, if the server says.
    stopped_at: str | None = None
    ttft_ms: float | None = None
    tokens_per_second: float | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    logprobs: list[float] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    # How many tokens had been generated when the last piece of reasoning came.
    reasoning_tokens: int = 0
    think_tags: ThinkTags | None = None
    calls: tuple[ToolCall, ...] = ()
    # The size of a context that the reply has run into, and that must grow for it to go on.
    filled_context: int | None = None

    @property
    def has_output(self) -> bool:
        return bool(self.text or self.reasoning or self.calls)


@dataclass(frozen=True)
class Request:
    """Asks for a reply to `history`, or for more of the reply that it ends in."""

    history: History
    policy: CachePolicy
    sampling: Sampling
    report: Report
    cancel: Cancel
    # The tag that the reply will have in later histories. None if it is not to be gone on from.
    reply_tag: str | None = None
    outcome: Outcome = field(default_factory=Outcome)
    # For other programs, which may change a reply before they send it back: turns the history
    # with its reply into what they will send, or into None if they will not go on from it.
    as_resent: Callable[[History], History | None] = lambda history: history
    # How many of the messages are older history: all of them for a retry. None stands for all
    # but the last user message, or the last tool results.
    old_messages: int | None = None
    # Hears of the save after the reply, on that save's own thread.
    report_save: Report = ignore
    # Whether nobody waits for it. It then ends, with Cancelled, as soon as it is in the way.
    is_background: bool = False

    # The backend fills in the rest.

    # When the user began to wait for an engine that was ready.
    started: float = field(default_factory=time.monotonic)
    delay: BackgroundDelay | None = None
    # Whether it came straight after another request, as from a script or a queued message.
    back_to_back: bool = False
    # The parts of the prompt that the engine has evaluated for it, in all attempts.
    evaluated: list[Span] = field(default_factory=list)

    @property
    def continues(self) -> bool:
        return self.history.messages[-1].role == "assistant"

    @property
    def is_first(self) -> bool:
        """Whether there is no older text: a new chat's system prompt is new too."""
        if self.old_messages is not None:
            return self.old_messages == 0
        return self.policy.conditions is None and len(self.history.messages) == 1

    @property
    def old_message_count(self) -> int:
        history = self.history
        if self.old_messages is not None:
            return self.old_messages
        return (
            len(history.messages) if self.continues else history.last_step or history.last_question
        )

    def next_history(self, interrupted: bool) -> History | None:
        """What the next request will begin with. None if none will go on from this reply."""
        return None if self.reply_tag is None else self.as_resent(self._with_reply(interrupted))

    def continuation(self) -> "Request":
        """The request for the rest of this reply."""
        # Half a call cannot go on, so the model writes its calls again.
        self.outcome.calls = ()
        limit = self.sampling.max_tokens
        left = limit and limit - (self.outcome.completion_tokens or 0)
        sampling = replace(self.sampling, max_tokens=left)
        history = self._with_reply() if self.outcome.has_output else self.history
        return replace(self, history=history, sampling=sampling)

    def _with_reply(self, interrupted: bool = False) -> History:
        """The history, ending in all that has been generated so far."""
        history = self.history
        start = history.messages[-1] if self.continues else HistoryMessage.of("assistant", "")
        outcome = self.outcome
        parts: tuple[Part, ...] = (
            Text(start.text + "".join(outcome.text)),
            Reasoning(start.reasoning + "".join(outcome.reasoning), outcome.think_tags),
            *outcome.calls,
        )
        reply = HistoryMessage("assistant", parts, self.reply_tag or "", interrupted)
        return history.first(len(history.messages) - self.continues).then(reply)
