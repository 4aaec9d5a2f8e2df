"""Making room in the context. The older turns stay in the tree, behind a summary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvchat.backend.errors import ContextOverflow, EngineError
from kvchat.backend.events import Report, Status
from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.prompt.image_parts import with_notes_for_images
from kvchat.sessions.chat.records import Message, Role, Run
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.conversation.histories import (
    context_path,
    estimate_image,
    history_message,
    preamble,
)
from kvchat.sessions.errors import InputError

_ASK = (
    "Write a summary of our conversation so far, for your own later use. Keep the goals, "
    "decisions, facts, names, numbers and open questions. Answer with the summary alone."
)
_ASK_AGAIN = (
    "This is a summary of a conversation up to some point:\n\n{summary}\n\n"
    "It went on like this:\n\n{piece}\n\nWrite one summary of all of it. Keep the goals, "
    "decisions, facts, names, numbers and open questions. Answer with the summary alone."
)
_LEFT_OUT = "{count:,} earlier messages were left out to fit the context."
# For a context that fills in the middle of a tool turn.
_UNDER_WAY = "\n\nThe request that is being worked on:\n"
_GO_ON = "Go on with the request."
_ASSUMED_CONTEXT = 8192
_LONGEST_SUMMARY = 1024
_LONGEST_REASONING = 8192
# Allowances for the template's tokens around a message, and for the request for a summary.
_FRAMING_TOKENS = 16
_REQUEST_TOKENS = 192

# The tokens of a text, and whether that is only an estimate.
CountTokens = Callable[[str], tuple[int, bool]]


@dataclass(frozen=True)
class Summariser:
    """What compaction needs of the model."""

    context_size: int | None
    count_tokens: CountTokens
    # A reply to a history, of at most this many tokens.
    answer: Callable[[History, int], Message]
    report: Report


class _ThinksAnyway(Exception):
    """With thinking off, reasoning still used up the summary's tokens."""


def summarise_older(path: Sequence[Message], history: History, model: Summariser) -> list[Message]:
    """The messages to add below `path`, whose history is `history`, for a summary to take over."""
    sizes = _sizes_for(model, history)
    seen, kept = _divide(path, sizes, most_kept=sizes.kept_by_summary)
    try:
        text, run = _SummaryWriter(model, sizes, history).write(seen, kept)
    except _ThinksAnyway:
        model.report(Status("summarising again, with room to think"))
        sizes.reserve_for_reasoning()
        least = history.with_options(thinking=False, effort="low")
        text, run = _SummaryWriter(model, sizes, least).write(seen, kept)
    return _with_summary(path, seen[kept:], text, run)


def leave_out_older(path: Sequence[Message], history: History, model: Summariser) -> list[Message]:
    """As `summarise_older`, but the summary only says how many messages were left out."""
    sizes = _sizes_for(model, history)
    seen, kept = _divide(path, sizes, most_kept=sizes.kept_as_latest)
    return _with_summary(path, seen[kept:], _left_out(seen, kept), None)


def forecast(
    path: Sequence[Message],
    preamble_tokens: int,
    context_size: int | None,
    count_tokens: CountTokens,
    reread: Callable[[Message], int],
) -> dict[str, tuple[int, int]]:
    """For "compact" and "latest": the tokens read, and those written, before a reply can begin.

    `reread` gives the tokens that going on from a message would read again.
    """
    sizes = _Sizes(context_size, count_tokens, preamble_tokens)

    def size(messages: Sequence[Message]) -> int:
        return sum(map(sizes.of_message, messages))

    seen, latest = _divide(path, sizes, sizes.kept_as_latest)
    _, kept = _divide(path, sizes, sizes.kept_by_summary)
    question = size(path[-1:]) if path[-1].role == "user" else 0
    covered = _longest_cached(seen, sizes)
    rest = size(seen[covered:kept])
    # A summary usually takes about half of its allowance.
    summary = sizes.summary // 2
    requests = bool(covered) + -(-rest // max(sizes.room - summary, 1))
    start = min(reread(seen[covered - 1]), size(seen[:covered])) if covered else 0
    read = start + rest + requests * summary + size(seen[kept:]) + question
    return {"compact": (read, requests * summary), "latest": (size(seen[latest:]) + question, 0)}


def _longest_cached(seen: Sequence[Message], sizes: "_Sizes") -> int:
    """How many messages fit with the summary, ending where a checkpoint would be."""
    room, covered = sizes.room, 0
    for index, message in enumerate(seen):
        covered = index if message.role == "user" else covered
        if (room := room - sizes.of_message(message)) < 0:
            return covered
    return len(seen)


def _divide(path: Sequence[Message], sizes: "_Sizes", most_kept: int) -> tuple[list[Message], int]:
    """What the model sees before any unanswered message, and the index of the first to keep."""
    seen, room = context_path(path), sizes.room
    if seen and seen[-1].role == "user" and (room := room - sizes.of_message(seen.pop())) < 0:
        raise InputError(
            "The last message alone is too long for the context.",
            "Raise --ctx-size, or send it in parts.",
        )
    if not any(message.role != "summary" for message in seen):
        raise InputError("There is nothing to compact yet.", "Try again when the chat is longer.")
    kept = first_kept(seen, sizes.of_message, min(room, most_kept))
    if kept == len(seen) and (request := _request_under_way(path)):
        room -= sizes.of_text(request.text)
        kept = first_kept(seen, sizes.of_message, min(room, most_kept), start="assistant")
    return seen, kept


def _request_under_way(path: Sequence[Message]) -> Message | None:
    """What the user asked for, if the path ends in the middle of a tool turn."""
    if context_path(path)[-1].role != "tool":
        return None
    asked = (each for each in reversed(path) if each.role == "user" and each.text != _GO_ON)
    return next(asked, None)


def _with_summary(
    path: Sequence[Message], kept: Sequence[Message], text: str, run: Run | None
) -> list[Message]:
    """The summary, then a copy of any unanswered message, to be answered after it."""
    last = path[-1]
    if (request := _request_under_way(path)) and request not in kept:
        text += _UNDER_WAY + request.text
    summary = new_message(last.parent_id if last.role == "user" else last.id, "summary", text)
    summary = replace(summary, first_kept_id=kept[0].id if kept else None, run=run)
    if request and not kept:
        return [summary, new_message(summary.id, "user", _GO_ON)]
    if last.role != "user":
        return [summary]
    return [summary, new_message(summary.id, "user", last.text, attachments=last.attachments)]


def first_kept(
    seen: Sequence[Message], size: Callable[[Message], int], budget: int, start: Role = "user"
) -> int:
    """The index of the earliest `start` message from which the rest fits. Some message must go."""
    kept, lowest = len(seen), 2 if seen[0].role == "summary" else 1
    for index in range(len(seen) - 1, lowest - 1, -1):
        if (budget := budget - size(seen[index])) < 0:
            break
        if seen[index].role == start:
            kept = index
    return kept


def _left_out(seen: Sequence[Message], kept: int) -> str:
    if seen[0].role != "summary":
        return _LEFT_OUT.format(count=kept)
    return f"{seen[0].text.partition(_UNDER_WAY)[0]}\n\n{_LEFT_OUT.format(count=kept - 1)}"


class _Sizes:
    """How many tokens texts take, and how many the context has for them."""

    def __init__(
        self, context_size: int | None, count_tokens: CountTokens, preamble_tokens: int
    ) -> None:
        self._count_tokens = count_tokens
        self.context = context_size or _ASSUMED_CONTEXT
        self.kept_by_summary, self.kept_as_latest = self.context // 4, self.context // 2
        self.summary = min(self.context // 8, _LONGEST_SUMMARY)
        # What is left beside the system prompt, the request for a summary, and the summary.
        self.room = self.context - preamble_tokens - _REQUEST_TOKENS - self.summary
        self.reasoning = 0

    def reserve_for_reasoning(self) -> None:
        self.reasoning = max(min(self.room // 2, _LONGEST_REASONING), 1)
        self.room -= self.reasoning

    def of_message(self, message: Message) -> int:
        images = sum(map(estimate_image, message.images))
        return self.of_text(_transcript([message]) + message.reasoning) + images + _FRAMING_TOKENS

    def of_text(self, text: str) -> int:
        return _with_margin(*self._count_tokens(text))


def _sizes_for(model: Summariser, history: History) -> _Sizes:
    preamble_tokens = _with_margin(*model.count_tokens(preamble(history)))
    return _Sizes(model.context_size, model.count_tokens, preamble_tokens)


def _with_margin(count: int, is_estimate: bool) -> int:
    return count * 4 // 3 if is_estimate else count


class _SummaryWriter:
    """Asks for a summary by extending the cached chat, then in pieces for what did not fit."""

    def __init__(self, model: Summariser, sizes: _Sizes, history: History) -> None:
        self._model = model
        self._sizes = sizes
        self._history = history
        self._may_think = True

    def write(self, seen: Sequence[Message], kept: int) -> tuple[str, Run | None]:
        """A summary of at least `seen[:kept]`, and the run of the last request for it."""
        covered = _longest_cached(seen, self._sizes)
        summary, run = "", None
        self._model.report(Status("summarising"))
        if covered:
            # An earlier summary is one message in `seen`, but two in the history.
            count = covered + (seen[0].role == "summary")
            summary, run = self._ask(self._history.first(count), _ASK)
        rest = _transcript(seen[covered:kept])
        total = len(rest)
        while rest:
            self._model.report(Status(f"summarising, {1 - len(rest) / total:.0%} done"))
            piece = self._start_that_fits(rest, self._sizes.room - self._sizes.of_text(summary))
            request = _ASK_AGAIN.format(summary=summary or "(nothing yet)", piece=piece)
            summary, run = self._ask(self._history.first(0), request)
            rest = rest[len(piece) :]
        return summary, run

    def _start_that_fits(self, text: str, tokens: int) -> str:
        if tokens < _FRAMING_TOKENS:
            raise ContextOverflow(None, self._sizes.context)
        piece = text[: tokens * 5]
        while (count := self._sizes.of_text(piece)) > tokens:
            piece = piece[: int(len(piece) * tokens / count * 0.97)]
        return piece

    def _ask(self, history: History, question: str) -> tuple[str, Run | None]:
        """First with the chat's own thinking setting, which its cache fits, and then without."""
        tag = f"{history.messages[-1].tag if history.messages else ''}/summarise"
        message = HistoryMessage.of("user", question, tag=tag)
        for thinking in dict.fromkeys(
            (history.options.thinking if self._may_think else False, False)
        ):
            asking = history.with_options(thinking=thinking).then(message)
            reply = self._model.answer(asking, self._sizes.summary + self._sizes.reasoning)
            if reply.tool_calls and history.tools:
                return self._ask(replace(history, tools=()), question)
            finish = reply.run.finish_reason if reply.run else None
            was_cut_off = finish == "length"
            if thinking is not False and reply.reasoning and was_cut_off:
                # Reasoning used up the summary's tokens, and would do so again.
                self._may_think = False
            elif reply.reasoning and was_cut_off and not self._sizes.reasoning:
                raise _ThinksAnyway
            elif (text := reply.text.strip()) and finish not in ("refusal", "content_filter"):
                return text, reply.run
        why = replace(reply, role="assistant").warning
        raise EngineError(f"The model's summary was {why}.", "Try again, or keep the latest turns.")


def _transcript(messages: Sequence[Message]) -> str:
    lines = []
    for each in map(with_notes_for_images, map(history_message, messages)):
        calls = "".join(f"\n[Called {call.name} with {call.arguments}]" for call in each.calls)
        lines.append(f"{each.role}: {each.text}{calls}")
    return "\n\n".join(lines)
