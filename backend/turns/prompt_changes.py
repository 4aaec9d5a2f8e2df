"""What another program changed in a prompt, found from the tokens that its checkpoints hold."""

import re
from difflib import SequenceMatcher
from functools import partial
from itertools import islice
from os.path import commonprefix

from kvchat.backend.checkpoints.lookup import Keepers
from kvchat.backend.prompt.history import History
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.tokens import NEGLIGIBLE, Tokens, as_tokens, common_length

_STATES_COMPARED = 8
# Two texts are alike if one has this share of the other's short runs of tokens.
_ALIKE, _RUN, _FEWEST_RUNS, _MOST_RUNS = 0.7, 4, 8, 64
# Control tokens often follow a word with no space between.
_WORD = re.compile(r"<[^<>\s]*>|[^\s<]+|<")
_WORDS_COMPARED, _CHARACTERS_SHOWN = 400, 80
_ROLES = {"assistant": "a reply", "tool": "a tool result"}


def describe_change(
    checkpoints: SlotCheckpoints, history: History, prompt: Tokens, old: int
) -> str | None:
    """None unless the prompt parts from earlier states within its first `old` tokens."""
    newest = partial(checkpoints.cache.boundary_index.newest_states, checkpoints.namespace)
    # A new session has no states, but may be like an earlier one except for a date.
    states = newest(Keepers(owner=history.policy.owner), _STATES_COMPARED) or [
        state
        for state in newest(Keepers(history.policy.group), _STATES_COMPARED)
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
    return f"{name_part(history, now, offset)} changed: {changed_words(before, now, offset)}"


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


def changed_words(before: str, now: str, offset: int) -> str:
    """The first run of words that differ. The two texts are the same up to `offset`."""
    start = max(now.rfind(mark, 0, offset) for mark in " \n>") + 1
    old, new = (
        list(islice(_WORD.finditer(text, start), _WORDS_COMPARED)) for text in (before, now)
    )
    words = ([word[0] for word in old], [word[0] for word in new])
    blocks = SequenceMatcher(None, *words, autojunk=False).get_matching_blocks()
    if blocks[0][:2] == (0, 0):
        return "white space differs"
    # One word in common may be chance.
    same = next(block for block in blocks if block.size != 1)
    if same.a and same.b:
        return f"{_quoted(old[: same.a])} became {_quoted(new[: same.b])}"
    if same.a:
        return f"{_quoted(old[: same.a])} was removed"
    return f"{_quoted(new[: same.b])} was added"


def _quoted(words: list[re.Match[str]]) -> str:
    text = " ".join(words[0].string[words[0].start() : words[-1].end()].split())
    return f'"{text}"' if len(text) <= _CHARACTERS_SHOWN else f'"{text[:_CHARACTERS_SHOWN]}…"'


def _has_most(state: Tokens, tokens: Tokens) -> bool:
    starts, held = (
        range(0, len(tokens) - _RUN, max(len(tokens) // _MOST_RUNS, _RUN)),
        state.tobytes(),
    )
    found = sum(tokens[start : start + _RUN].tobytes() in held for start in starts)
    return len(starts) >= _FEWEST_RUNS and found >= _ALIKE * len(starts)
