import pytest

from kvchat.sessions.exchange.importers.importer import import_paths
from tests.support.documents import write_files
from tests.support.exports import zipped
from tests.support.records import active, outline
from tests.support.sample_chats import CODEX, SESSION, TIME, codex_line, codex_message
from tests.support.stores import lines

HEADER = CODEX[0]
EXCHANGE = [codex_message("user", "Q"), codex_message("assistant", "A")]
ITEMS = [line["payload"] for line in EXCHANGE]


@pytest.mark.parametrize(
    "values",
    [
        [
            {"id": SESSION, "timestamp": TIME, "instructions": None},
            {"record_type": "state"},
            *ITEMS,
        ],
        [{"session": {"id": SESSION, "timestamp": TIME}, "items": ITEMS}],
        [
            HEADER,
            codex_line("event_msg", type="user_message", message="Q"),
            codex_line("event_msg", type="agent_message", message="A"),
        ],
        [HEADER, codex_line("session_meta", id="the session that it forks"), *EXCHANGE],
    ],
)
def test_every_layout_gives_the_same_chat(bring, values):
    result, (chat,) = bring(*values)
    assert (outline(chat), result.warnings) == ([(0, "user", "Q"), (1, "assistant", "A")], [])
    assert bring(HEADER, *EXCHANGE)[0].imported == 0


def test_context_that_codex_adds_is_left_out(bring):
    result, (chat,) = bring(
        HEADER,
        codex_message("developer", "<permissions instructions>"),
        codex_message(
            "user",
            "# AGENTS.md instructions for /x\n<INSTRUCTIONS>y</INSTRUCTIONS>",
            "<environment_context>\n</environment_context>",
        ),
        codex_message("user", "<skill> is which tag?"),
    )
    assert outline(chat) == [(0, "user", "<skill> is which tag?")]
    assert result.warnings == ["Hidden messages left out: 2."]


def test_a_rollback_is_a_branch(bring):
    _, (chat,) = bring(
        HEADER,
        *EXCHANGE,
        codex_message("user", "Q2"),
        codex_message("assistant", "cut"),
        codex_line("event_msg", type="turn_aborted"),
        codex_line("event_msg", type="thread_rolled_back", num_turns=1),
        codex_message("user", "Other"),
    )
    assert outline(chat)[2:] == [(2, "user", "Q2"), (3, "assistant", "cut"), (2, "user", "Other")]
    assert (chat.messages[3].status, active(chat).text) == ("interrupted", "Other")


def test_other_calls_and_compactions(bring):
    result, (chat,) = bring(
        HEADER,
        codex_line("response_item", type="custom_tool_call", call_id="c", name="patch", input="+x"),
        codex_line("response_item", type="web_search_call", action={"query": "q"}),
        codex_line("response_item", type="custom_tool_call_output", call_id="c", output="ok"),
        codex_line("compacted", message=""),
        codex_line("compacted", message="So far"),
    )
    calls = [(call.name, call.arguments) for call in chat.messages[0].tool_calls]
    assert calls == [("patch", "+x"), ("web_search", '{"query": "q"}')]
    assert outline(chat)[1:] == [(1, "tool", "ok"), (2, "summary", "So far")]
    assert "encrypted" in result.warnings[0]


def test_joined_files_stay_apart(bring):
    assert len(bring(*CODEX, codex_line("session_meta", id="other"), *EXCHANGE)[1]) == 2


FIRST, REWOUND, FORK = (digit * 8 + SESSION[8:] for digit in "abc")


def rollout(day, session, base, end, *texts):
    header = {"history_base": {"thread_id": base, "end_ordinal_exclusive": end}} if base else {}
    messages = [codex_message(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
    own = [codex_line("session_meta", id=session, **header), *messages]
    time = {"timestamp": f"2026-03-0{day}T10:00:00Z"}
    return lines(*(line | time | {"ordinal": n} for n, line in enumerate(own, end)))


ROLLOUTS = {
    f"sessions/2026/03/01/rollout-1-{FIRST}.jsonl": rollout(
        1, FIRST, None, 0, "Q", "A", "Typo", "B"
    ),
    f"sessions/2026/03/02/rollout-2-{FIRST}_{REWOUND}.jsonl": rollout(
        2, FIRST, FIRST, 3, "Fixed", "C", "More", "D"
    ),
    f"sessions/2026/03/03/rollout-3-{FORK}.jsonl": rollout(3, FORK, REWOUND, 6, "Aside", "E"),
}


def active_texts(chat):
    by_id, message, texts = {each.id: each for each in chat.messages}, active(chat), []
    while message:
        texts.insert(0, message.text)
        message = by_id.get(message.parent_id)
    return " ".join(texts)


@pytest.mark.parametrize("given", ["sessions", "all.zip", list(ROLLOUTS)[2]], ids=range(3))
def test_a_rewind_and_a_fork_begin_with_their_history_base(store, tmp_path, given):
    write_files(tmp_path, ROLLOUTS | {"all.zip": zipped(ROLLOUTS)})
    result = import_paths(store, [tmp_path / given])
    *rewound, fork = map(store.load, result.chat_ids)
    assert (active_texts(fork), result.warnings) == ("Q A Fixed C Aside E", [])
    if given not in ROLLOUTS:
        assert active_texts(rewound[0]) == "Q A Fixed C More D" and len(rewound[0].messages) == 8


@pytest.mark.parametrize("base", [FIRST, FORK], ids=["missing", "itself"])
def test_a_history_base_that_cannot_be_followed_is_reported(bring, base):
    result, (chat,) = bring(rollout(3, FORK, base, 1, "Aside", "E"), name=f"rollout-{FORK}.jsonl")
    assert active_texts(chat) == "Aside E" and "start is missing" in result.warnings[0]
