"""Having the model write a summary of a chat, within the room that its context leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from kvchat.backend.errors import ContextOverflow, EngineError
from kvchat.backend.events import Report, Status
from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.prompt.image_parts import with_notes_for_images
from kvchat.sessions.chat.records import Attachment, Message, Run
from kvchat.sessions.conversation.histories import (
    estimate_image,
    history_message,
    preamble,
    prompt_text,
)

_ASK = "Write a summary of our conversation so far, for your own later use. {rules}"
_ASK_AGAIN = (
    "This is a summary of a conversation up to some point:\n\n{summary}\n\n"
    "It went on like this:\n\n{piece}\n\nWrite one summary of all of it. {rules}"
)
_RULES = (
    "Keep the goals, decisions, facts, names, numbers and open questions. "
    "Use at most {words} words.{instructions} Answer with the summary alone."
)
_INSTRUCTIONS = "\n\nAbove all, follow these instructions for the summary:\n{}\n\n"
_ASSUMED_CONTEXT = 8192
_MAX_SUMMARY_TOKENS = 1024
_MAX_REASONING_TOKENS = 8192
# Allowances for the template's tokens around a message, and for the request for a summary.
_TEMPLATE_TOKENS = 16
_REQUEST_TOKENS = 192
_NEXT_STEP = "The chat is as it was. Try again, ask for a shorter one, or keep the latest turns."

# The tokens of a text, and whether that is only an estimate.
CountTokens = Callable[[str], tuple[int, bool]]


class SummaryRefused(EngineError):
    """The model wrote no summary that could take the older turns' place."""

    def __init__(self, why: str) -> None:
        super().__init__(f"The model's summary was {why}, so it was not used.", _NEXT_STEP)


@dataclass(frozen=True)
class Summariser:
    """What compaction needs of the model."""

    context_size: int | None
    count_tokens: CountTokens
    # A reply to a history, of at most this many tokens.
    answer: Callable[[History, int], Message]
    report: Report
    shows_past_reasoning: bool

    def sizes(self, history: History) -> "Sizes":
        preamble_tokens = _with_margin(*self.count_tokens(preamble(history)))
        return Sizes(
            self.context_size, self.count_tokens, preamble_tokens, self.shows_past_reasoning
        )


class Sizes:
    """How many tokens texts take, and how many the context has for them."""

    def __init__(
        self,
        context_size: int | None,
        count_tokens: CountTokens,
        preamble_tokens: int,
        shows_past_reasoning: bool,
    ) -> None:
        self._shows_past_reasoning = shows_past_reasoning
        self._count_tokens = cache(count_tokens)
        self.context = context_size or _ASSUMED_CONTEXT
        self.preamble = preamble_tokens
        self.summary = min(self.context // 8, _MAX_SUMMARY_TOKENS)
        # What is left beside the system prompt, the request for a summary, and the summary.
        self.room = self.context - preamble_tokens - _REQUEST_TOKENS - self.summary
        self.reasoning = 0

    def reserve_for_reasoning(self) -> None:
        self.reasoning = max(min(self.room // 2, _MAX_REASONING_TOKENS), 1)
        self.room -= self.reasoning

    def of_messages(self, messages: Sequence[Message]) -> int:
        return sum(map(self.of_message, messages))

    def of_message(self, message: Message) -> int:
        return self.of_content(message) + _TEMPLATE_TOKENS

    def of_content(self, message: Message) -> int:
        images = sum(map(estimate_image, message.images))
        # Even a template that drops past reasoning keeps that of a tool turn which is under way.
        reasoning = message.reasoning if self._shows_past_reasoning or message.tool_calls else ""
        return self.of_text(_transcript([message]) + reasoning) + images

    def of_attachment(self, file: Attachment) -> int:
        image = estimate_image(file.image) if file.image else 0
        return self.of_text(prompt_text("", [replace(file, image=None)]) + "\n\n") + image

    def of_text(self, text: str) -> int:
        return _with_margin(*self._count_tokens(text))


def _with_margin(count: int, is_estimate: bool) -> int:
    return count * 4 // 3 if is_estimate else count


def longest_cached(seen: Sequence[Message], sizes: Sizes) -> int:
    """How many messages fit with the summary, ending where a checkpoint would be."""
    room, covered = sizes.room, 0
    for index, message in enumerate(seen):
        covered = index if message.role == "user" else covered
        if (room := room - sizes.of_message(message)) < 0:
            return covered
    return len(seen)


class _ThinksAnyway(Exception):
    """With thinking off, reasoning still used up the summary's tokens."""


class SummaryWriter:
    """Asks for a summary by extending the cached chat, then in pieces for what did not fit."""

    def __init__(
        self, model: Summariser, sizes: Sizes, history: History, instructions: str
    ) -> None:
        self._model = model
        self._sizes = sizes
        self._history = history
        self._instructions = _INSTRUCTIONS.format(instructions) if instructions else ""
        self._may_think = True
        if instructions:
            sizes.room -= sizes.of_text(self._instructions)

    def write(self, seen: Sequence[Message], kept: int, replaced: int) -> tuple[str, Run | None]:
        """A summary of at least `seen[:kept]`, and the run of the last request for it.

        Raises SummaryRefused if it is cut off, or longer than the `replaced` tokens.
        """
        # A word takes more than one token, and models overshoot the length that they are given.
        words = min(self._sizes.summary, replaced) // 2
        rules = _RULES.format(words=words, instructions=self._instructions)
        try:
            text, run = self._write(seen, kept, rules)
        except _ThinksAnyway:
            self._model.report(Status("summarising again, with room to think"))
            self._sizes.reserve_for_reasoning()
            self._history = self._history.with_options(thinking=False, effort="low")
            text, run = self._write(seen, kept, rules)
        if self._sizes.of_text(text) > replaced:
            raise SummaryRefused("longer than the turns that it would replace")
        return text, run

    def _write(self, seen: Sequence[Message], kept: int, rules: str) -> tuple[str, Run | None]:
        covered = longest_cached(seen, self._sizes)
        summary, run = "", None
        self._model.report(Status("summarising"))
        if covered:
            # An earlier summary is one message in `seen`, but two in the history.
            count = covered + (seen[0].role == "summary")
            summary, run = self._ask(self._history.first(count), _ASK.format(rules=rules))
        rest = _transcript(seen[covered:kept])
        total = len(rest)
        while rest:
            self._model.report(Status(f"summarising, {1 - len(rest) / total:.0%} done"))
            piece = self._start_that_fits(rest, self._sizes.room - self._sizes.of_text(summary))
            request = _ASK_AGAIN.format(
                summary=summary or "(nothing yet)", piece=piece, rules=rules
            )
            summary, run = self._ask(self._history.first(0), request)
            rest = rest[len(piece) :]
        return summary, run

    def _start_that_fits(self, text: str, tokens: int) -> str:
        if tokens < _TEMPLATE_TOKENS:
            raise ContextOverflow(None, self._sizes.context)
        piece = text[: tokens * 5]
        while (count := self._sizes.of_text(piece)) > tokens:
            piece = piece[: int(len(piece) * tokens / count * 0.97)]
        return piece

    def _ask(self, history: History, question: str) -> tuple[str, Run | None]:
        """Asks with the chat's own thinking setting, which keeps the cached prompt valid.

        If that gives no usable summary, it asks again with thinking off.
        """
        tag = f"{history.messages[-1].tag if history.messages else ''}/summarise"
        message = HistoryMessage.of("user", question, tag=tag)
        for thinking in dict.fromkeys(
            (history.options.thinking if self._may_think else False, False)
        ):
            asking = history.with_options(thinking=thinking).then(message)
            reply = self._model.answer(asking, self._sizes.summary + self._sizes.reasoning)
            if reply.tool_calls and history.tools:
                return self._ask(replace(history, tools=()), question)
            was_cut_off = reply.run is not None and reply.run.finish_reason == "length"
            flaw = replace(reply, role="assistant").warning
            if thinking is not False and reply.reasoning and was_cut_off:
                # Reasoning used up the summary's tokens, and would do so again.
                self._may_think = False
            elif reply.reasoning and was_cut_off and not self._sizes.reasoning:
                raise _ThinksAnyway
            elif was_cut_off:
                break
            elif reply.text.strip() and flaw is None:
                return reply.text.strip(), reply.run
        raise SummaryRefused(flaw or "empty")


def _transcript(messages: Sequence[Message]) -> str:
    lines = []
    for each in map(with_notes_for_images, map(history_message, messages)):
        calls = "".join(f"\n[Called {call.name} with {call.arguments}]" for call in each.calls)
        lines.append(f"{each.role}: {each.text}{calls}")
    return "\n\n".join(lines)
