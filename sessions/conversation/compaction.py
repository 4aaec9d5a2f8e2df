"""What stays in a full context and what goes. The older turns stay in the tree, behind a summary.

The model then sees the attachments that were carried over, the summary, and the turns that were
kept. Each function here returns the messages to store, and stores nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvchat.backend.prompt.history import History
from kvchat.sessions.chat.file_versions import latest_versions
from kvchat.sessions.chat.records import (
    Attachment,
    Message,
    Role,
    Run,
    describe_attachments,
    new_id,
)
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.conversation.histories import context_path
from kvchat.sessions.conversation.summaries import (
    CountTokens,
    Sizes,
    Summariser,
    SummaryWriter,
    longest_cached,
)
from kvchat.sessions.errors import InputError

_LEFT_OUT = "{count:,} earlier messages were left out to fit the context."
_DROPPED = "\n\nThese attachments no longer fit, and were left out: "
# For a context that fills in the middle of a tool turn.
_UNDER_WAY = "\n\nThe request that is being worked on:\n"
_GO_ON = "Go on with the request."
# Beyond this many, dropped attachments are named by their number and folder.
_MAX_NAMES = 20

# Shares of the context. Whatever stays is read again at each compaction, so the less stays, the
# longer the room lasts and the less it costs.
_ATTACHMENTS_SHARE = 0.5
_KEPT_TURNS_SHARE = 0.25
# Turns are kept only while they and all that comes before them stay within this share.
_SHORTENED_SHARE = 0.6
# A prepared summary is passed over if the turns since would fill the context beyond this share.
_SWITCHED_SHARE = 0.9
# Only a fifth of the context is free when a summary is prepared. If the turns since fill far more,
# the context has been enlarged, and a newer summary would leave more room.
_OUTDATED_SHARE = 0.4


@dataclass(frozen=True)
class _Division:
    """Which messages and attachments stay in the context when a chat is shortened."""

    # What the model sees now, apart from an unanswered message at the end.
    seen: list[Message]
    # The index in `seen` of the first message that stays.
    kept_from: int
    # The attachments of the earlier messages: those that the summary takes along, and the rest.
    carried: tuple[Attachment, ...]
    dropped: tuple[Attachment, ...]

    @property
    def kept(self) -> list[Message]:
        return self.seen[self.kept_from :]

    def tokens_replaced(self, sizes: Sizes) -> int:
        """The tokens that the summary stands in for. Carried attachments do not count."""
        names = {file.name for file in self.carried}
        total = 0
        for message in self.seen[: self.kept_from]:
            gone = (f for f in message.attachments if f.name not in names or f.change)
            total += sizes.of_content(replace(message, attachments=tuple(gone)))
        return total

    def tokens_staying(self, sizes: Sizes) -> int:
        return sum(map(sizes.of_attachment, self.carried)) + sizes.of_messages(self.kept)


def summarise_older(
    path: Sequence[Message], history: History, model: Summariser, instructions: str = ""
) -> list[Message]:
    """The messages to add below `path`, whose history is `history`, for a summary to take over."""
    sizes = model.sizes(history)
    division = _divide(path, sizes, is_for_summary=True)
    writer = SummaryWriter(model, sizes, history, instructions)
    text, run = writer.write(division.seen, division.kept_from, division.tokens_replaced(sizes))
    return _with_summary(path, division, text, run)


def leave_out_older(path: Sequence[Message], sizes: Sizes) -> list[Message]:
    """As `summarise_older`, but the summary only says how many messages were left out."""
    division = _divide(path, sizes, is_for_summary=False)
    first, count = division.seen[0], division.kept_from
    text = _LEFT_OUT.format(count=count)
    if first.role == "summary":
        text = f"{_without_notes(first.text)}\n\n{_LEFT_OUT.format(count=count - 1)}"
    return _with_summary(path, division, text, None)


def switch_to(prepared: Message, path: Sequence[Message], sizes: Sizes) -> list[Message] | None:
    """As `summarise_older`, with a copy of a summary that was prepared further up the path.

    The copy also keeps every turn since, so its prompt begins with the tokens that were read and
    saved for the original. None if those turns leave too little room.
    """
    seen, question = _split_question(path)
    ids = [message.id for message in seen]
    if prepared.first_kept_id in ids:
        kept = seen[ids.index(prepared.first_kept_id) :]
    else:
        kept = _turns_since(prepared, path)[: -1 if question else None]
    size = sizes.preamble + sizes.of_messages([prepared, *kept, *filter(None, [question])])
    if size > sizes.context * _SWITCHED_SHARE:
        return None
    summary = new_message(None, "summary", prepared.text, attachments=prepared.attachments)
    return _placed(replace(summary, run=prepared.run), path, kept)


def is_outdated(prepared: Message, path: Sequence[Message], sizes: Sizes) -> bool:
    return sizes.of_messages(_turns_since(prepared, path)) > sizes.context * _OUTDATED_SHARE


def dropped_names(summary: Message) -> str:
    """The attachments that a summary says were left out. Empty if there are none."""
    return summary.text.partition(_UNDER_WAY)[0].partition(_DROPPED)[2]


def forecast(
    path: Sequence[Message],
    prepared: Message | None,
    preamble_tokens: int,
    context_size: int | None,
    count_tokens: CountTokens,
    reread: Callable[[Message], int],
) -> dict[str, tuple[int, int]]:
    """For "compact" and "latest": the tokens read, and those written, before a reply can begin.

    `reread` gives the tokens that going on from a message would read again.
    """
    # The caller scales its estimates to the engine's count, which covers any reasoning in view.
    sizes = Sizes(context_size, count_tokens, preamble_tokens, shows_past_reasoning=False)
    question = sizes.of_message(path[-1]) if path[-1].role == "user" else 0
    latest = (_divide(path, sizes, is_for_summary=False).tokens_staying(sizes) + question, 0)
    if prepared and switch_to(prepared, path, sizes):
        read = reread(prepared) + sizes.of_messages(_turns_since(prepared, path))
        return {"compact": (read, 0), "latest": latest}
    division = _divide(path, sizes, is_for_summary=True)
    seen = division.seen
    covered = longest_cached(seen, sizes)
    rest = sizes.of_messages(seen[covered : division.kept_from])
    # A summary usually takes about half of its allowance.
    summary = sizes.summary // 2
    requests = bool(covered) + -(-rest // max(sizes.room - summary, 1))
    start = min(reread(seen[covered - 1]), sizes.of_messages(seen[:covered])) if covered else 0
    read = start + rest + requests * summary + division.tokens_staying(sizes) + question
    return {"compact": (read, requests * summary), "latest": latest}


def _turns_since(prepared: Message, path: Sequence[Message]) -> list[Message]:
    return list(path[[message.id for message in path].index(prepared.parent_id or "") + 1 :])


def _split_question(path: Sequence[Message]) -> tuple[list[Message], Message | None]:
    """What the model sees before any unanswered message, and that message."""
    seen = context_path(path)
    return (seen[:-1], seen[-1]) if seen and path[-1].role == "user" else (seen, None)


def _divide(path: Sequence[Message], sizes: Sizes, is_for_summary: bool) -> _Division:
    seen, question = _split_question(path)
    question_tokens = sizes.of_message(question) if question else 0
    if (room := sizes.room - question_tokens) < 0 and question:
        raise InputError(
            "The last message alone is too long for the context.",
            "Send it in parts, or raise --ctx-size if the model allows more.",
        )
    if not any(message.role != "summary" for message in seen):
        raise InputError("There is nothing to compact yet.", "Try again when the chat is longer.")

    # A summary's attachments are copies of those of earlier messages.
    answered = path[:-1] if question else path
    files = latest_versions(message for message in answered if message.role != "summary")
    # The room of one more summary is left free for the reply.
    for_files = min(int(sizes.context * _ATTACHMENTS_SHARE), room - sizes.summary)
    fitting = _newest_that_fit(files, sizes.of_attachment, for_files)
    file_tokens = sum(map(sizes.of_attachment, fitting))

    taken = sizes.preamble + file_tokens + sizes.summary * is_for_summary
    for_turns = min(
        room - file_tokens,
        int(sizes.context * _KEPT_TURNS_SHARE),
        int(sizes.context * _SHORTENED_SHARE) - taken,
    )
    if is_for_summary:
        for_turns = min(for_turns, _later_half(seen, sizes))
    kept_from = first_kept(seen, sizes.of_message, for_turns)
    if kept_from == len(seen) and (request := _request_under_way(path)):
        for_turns = min(for_turns, room - file_tokens - sizes.of_text(request.text))
        kept_from = first_kept(seen, sizes.of_message, for_turns, start="assistant")

    staying = {file for message in seen[kept_from:] for file in message.attachments}
    going = [file for file in files if file not in staying]
    carried = tuple(file for file in going if file in fitting)
    return _Division(seen, kept_from, carried, tuple(f for f in going if f not in fitting))


def _later_half(seen: Sequence[Message], sizes: Sizes) -> int:
    """Half of the chat's tokens, or those of its last turn if that is more.

    A short chat keeps no more, so that a summary can be shorter than what it replaces.
    """
    texts = [replace(message, attachments=()) for message in seen]
    last_turn = max((at for at, message in enumerate(seen) if message.role == "user"), default=0)
    return max(sizes.of_messages(texts) // 2, sizes.of_messages(seen[last_turn:]))


def _newest_that_fit(
    files: Sequence[Attachment], size: Callable[[Attachment], int], budget: int
) -> set[Attachment]:
    fitting = set()
    for file in reversed(files):
        if (tokens := size(file)) <= budget:
            fitting.add(file)
            budget -= tokens
    return fitting


def first_kept(
    seen: Sequence[Message], size: Callable[[Message], int], budget: int, start: Role = "user"
) -> int:
    """The index of the earliest `start` message from which the rest fits.

    At least one message is left out. A message that updates a file is never kept, because the
    summary carries that file with the update already applied.
    """
    kept, lowest = len(seen), 2 if seen[0].role == "summary" else 1
    for index in range(len(seen) - 1, lowest - 1, -1):
        budget -= size(seen[index])
        if budget < 0 or any(file.change for file in seen[index].attachments):
            break
        if seen[index].role == start:
            kept = index
    return kept


def _request_under_way(path: Sequence[Message]) -> Message | None:
    """What the user asked for, if the path ends in the middle of a tool turn."""
    if context_path(path)[-1].role != "tool":
        return None
    asked = (each for each in reversed(path) if each.role == "user" and each.text != _GO_ON)
    return next(asked, None)


def _with_summary(
    path: Sequence[Message], division: _Division, text: str, run: Run | None
) -> list[Message]:
    # A model may repeat the notes that it saw below an earlier summary.
    text = _without_notes(text)
    if dropped := division.dropped:
        names = ", ".join(file.name for file in dropped[:_MAX_NAMES])
        rest = f", and {describe_attachments(dropped[_MAX_NAMES:])}" if dropped[_MAX_NAMES:] else ""
        text += _DROPPED + names + rest
    if (request := _request_under_way(path)) and request not in division.kept:
        text += _UNDER_WAY + request.text
    summary = new_message(None, "summary", text, attachments=division.carried)
    return _placed(replace(summary, run=run), path, division.kept)


def _placed(summary: Message, path: Sequence[Message], kept: Sequence[Message]) -> list[Message]:
    """The summary at the path's end, then a copy of any unanswered message, to be answered next."""
    last = path[-1]
    parent_id = last.parent_id if last.role == "user" else last.id
    summary = replace(summary, parent_id=parent_id, first_kept_id=kept[0].id if kept else None)
    if (request := _request_under_way(path)) and not kept:
        return [summary, replace(new_message(summary.id, "user", _GO_ON), day=request.day)]
    if last.role != "user":
        return [summary]
    # A diff means nothing without the file that it changes.
    in_view = {file.name for message in (summary, *kept) for file in message.attachments}
    files = tuple(f for f in last.attachments if f.change != "diff" or f.name in in_view)
    copy = replace(last, id=new_id(), parent_id=summary.id, label=None, attachments=files)
    return [summary, replace(copy, created_at=summary.created_at)]


def _without_notes(text: str) -> str:
    return text.partition(_UNDER_WAY)[0].partition(_DROPPED)[0]
