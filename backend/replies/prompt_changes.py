"""What another program changed in a prompt, found from the tokens that its checkpoints hold."""

import re
from difflib import SequenceMatcher
from functools import partial
from os.path import commonprefix
from typing import NamedTuple

from kvchat.backend.checkpoints.lookup import Keepers
from kvchat.backend.events import Notice
from kvchat.backend.prompt.history import History
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.tokens import NEGLIGIBLE, Tokens, as_tokens, common_length
from kvchat.backend.waiting import current_report

_STATES_COMPARED = 8
# Two texts are alike if one has this share of the other's short runs of tokens.
_ALIKE, _RUN, _FEWEST_RUNS, _MOST_RUNS = 0.7, 4, 8, 64
# Control tokens often follow a word with no space between.
_WORD = re.compile(r"<[^<>\s]*>|[^\s<]+|<")
_WORDS_COMPARED = 400
_CHARACTERS_SHOWN = 80
# After a change, two texts agree again where they have this many words in common.
_WORDS_THAT_AGREE = 8
_ROLES = {"assistant": "a reply", "tool": "a tool result"}


class WordChange(NamedTuple):
    """The words that went, and those that came in their place. Both may be empty."""

    old: str
    new: str

    def in_full(self) -> str:
        if self.old and self.new:
            return f"{_quoted(self.old)} became {_quoted(self.new)}"
        if self.old:
            return f"{_quoted(self.old)} was removed"
        return f"{_quoted(self.new)} was added" if self.new else "white space differs"

    def for_client(self, history: History) -> str:
        """Quotes only words that the request holds. The old ones may be another client's."""
        if not self.new:
            return "text was removed" if self.old else "white space differs"
        texts = [history.system, *(text for tool in history.tools for text in tool)]
        texts += [message.text for message in history.messages]
        if not any(self.new[:_CHARACTERS_SHOWN] in " ".join(text.split()) for text in texts):
            return "text was replaced or removed" if self.old else "text was added"
        return f"it now has {_quoted(self.new)}" if self.old else self.in_full()


def describe_change(
    checkpoints: SlotCheckpoints, history: History, prompt: Tokens, old: int
) -> str | None:
    """None unless the prompt parts from earlier states within its first `old` tokens.

    The result goes to the client. The earlier words are only in a notice, which the terminal shows.
    """
    newest = partial(checkpoints.cache.boundary_index.newest_states, checkpoints.namespace)
    # A new session has no states, but may be like an earlier one except for a date.
    states = newest(Keepers(owner=checkpoints.policy.owner), _STATES_COMPARED) or [
        state
        for state in newest(Keepers(checkpoints.policy.group), _STATES_COMPARED)
        if _has_most(state, prompt[:old])
    ]
    shared = [common_length(state, prompt) for state in states]
    parting = [(at, state) for at, state in zip(shared, states, strict=True) if at < len(state)]
    if not parting:
        return None
    at, state = max(parting, key=lambda each: each[0])
    if at < max(shared) or at >= old - NEGLIGIBLE:
        return None
    # An image's stand-ins are negative, and no engine may see them.
    before, now = (
        checkpoints.engine.api.detokenize(as_tokens(token for token in tokens if token >= 0))
        for tokens in (state, prompt)
    )
    if min(state[at], prompt[at]) < 0:
        return "an image changed"
    offset = len(commonprefix([before, now]))  # noqa: RUF071
    part = name_part(history, now, offset)
    change = changed_words(before, now, offset)
    if change.for_client(history) != change.in_full():
        current_report()(Notice(f"{part} changed: {change.in_full()}"))
    return f"{part} changed: {change.for_client(history)}"


def name_part(history: History, prompt: str, offset: int) -> str:
    """The message at this character of the rendered prompt, numbered as the client sent them."""
    if history.is_text:
        return f"line {prompt.count(chr(10), 0, offset) + 1} of the prompt"
    parts = [("the system prompt", history.system)] if history.system else []
    for number, message in enumerate(history.messages, len(parts) + 1):
        kind = _ROLES.get(message.role, f"a {message.role} message")
        parts.append((f"message {number}, {kind},", message.text))
    end, first_hidden = 0, None
    for name, text in parts:
        start = prompt.find(text := text.strip(), end) if text else -1
        if start < 0:
            # It has only calls, or the template does not show it as it is.
            first_hidden = first_hidden or name
        elif offset > start + len(text):
            end, first_hidden = start + len(text), None
        elif offset >= start:
            return name
        elif history.tools and not first_hidden and history.tools[0].name in prompt[end:start]:
            return "the tools"
        else:
            return first_hidden or name
    return first_hidden or parts[-1][0]


def changed_words(before: str, now: str, offset: int) -> WordChange:
    """The first run of words that differ. The two texts are the same up to `offset`."""
    start = max(now.rfind(mark, 0, offset) for mark in " \n>") + 1
    old = list(_WORD.finditer(before, start))
    new = list(_WORD.finditer(now, start))
    # A change that begins with white space leaves the word before it whole.
    shared = len(commonprefix([_texts(old), _texts(new)]))  # noqa: RUF071
    if shared >= min(_WORDS_THAT_AGREE, len(old), len(new)):
        return WordChange("", "")
    old, new = old[shared:], new[shared:]
    old_count, new_count = _differing_counts(_texts(old), _texts(new))
    went, came = _joined(old[:old_count]), _joined(new[:new_count])
    if old_count > 1 and new_count == 1 and went.startswith(came):
        return WordChange(went.removeprefix(came).lstrip(), "")
    return WordChange(went, came)


def _differing_counts(old: list[str], new: list[str]) -> tuple[int, int]:
    """How many words of each text come before the two agree again."""
    # A removal or an addition may be of any length. The first word may have been cut in two.
    for skipped in (0, 1):
        removed = _find(new[skipped : skipped + _WORDS_THAT_AGREE], old, skipped)
        added = _find(old[skipped : skipped + _WORDS_THAT_AGREE], new, skipped)
        found = [each for each in ((removed, skipped), (skipped, added)) if min(each) >= 0]
        if found:
            break
    compared = (old[:_WORDS_COMPARED], new[:_WORDS_COMPARED])
    blocks = SequenceMatcher(None, *compared, autojunk=False).get_matching_blocks()
    # One word in common may be chance. The last block is empty, and marks the ends.
    same = next(block for block in blocks if block.size != 1)
    if same.size or not found:
        found.append((same.a, same.b))
    return min(found, key=sum)


def _find(run: list[str], words: list[str], start: int) -> int:
    """Where `run` first occurs among `words`, or -1."""
    places = range(start, len(words)) if len(run) > 1 else ()
    return next((at for at in places if words[at : at + len(run)] == run), -1)


def _texts(words: list[re.Match[str]]) -> list[str]:
    return [word[0] for word in words]


def _joined(words: list[re.Match[str]]) -> str:
    return " ".join(words[0].string[words[0].start() : words[-1].end()].split()) if words else ""


def _quoted(text: str) -> str:
    return f'"{text}"' if len(text) <= _CHARACTERS_SHOWN else f'"{text[:_CHARACTERS_SHOWN]}…"'


def _has_most(state: Tokens, tokens: Tokens) -> bool:
    starts, held = (
        range(0, len(tokens) - _RUN, max(len(tokens) // _MOST_RUNS, _RUN)),
        state.tobytes(),
    )
    found = sum(tokens[start : start + _RUN].tobytes() in held for start in starts)
    return len(starts) >= _FEWEST_RUNS and found >= _ALIKE * len(starts)
