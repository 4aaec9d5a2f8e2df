import pytest

from tests.support.records import active, outline
from tests.support.sample_chats import CLAUDE_CODE, claude_line


def call(key, parent, call_id):
    return claude_line(
        key, parent, "assistant", [{"type": "tool_use", "id": call_id, "name": "f"}], "m"
    )


def result(key, parent, call_id, text):
    return claude_line(
        key, parent, "user", [{"type": "tool_result", "tool_use_id": call_id, "content": text}]
    )


def chain(*texts):
    """Questions and replies in turn, each keyed by its text."""
    return [
        claude_line(text, texts[n - 1] if n else None, ("user", "assistant")[n % 2], text)
        for n, text in enumerate(texts)
    ]


def test_parallel_calls_are_one_reply_and_no_fork(bring):
    _, (chat,) = bring(
        *chain("Q"),
        call("a1", "Q", "c1"),
        call("a2", "a1", "c2"),
        claude_line("p", "a2", "progress"),
        result("r2", "p", "c2", ""),
        result("r1", "a1", "c1", "one"),
        claude_line("b", "r2", "assistant", "A", "n"),
    )
    assert outline(chat)[1:] == [
        (1, "assistant", ""),
        (2, "tool", ""),
        (3, "tool", "one"),
        (4, "assistant", "A"),
    ]
    assert [each.id for each in chat.messages[1].tool_calls] == ["c1", "c2"]
    assert [each.tool_call_id for each in chat.messages[2:4]] == ["c2", "c1"]


def test_replies_that_a_server_gave_the_same_id_stay_apart(bring):
    same = [line | {"message": line["message"] | {"id": "m"}} for line in chain("Q", "A", "R", "B")]
    assert [message.text for message in bring(*same)[1][0].messages] == ["Q", "A", "R", "B"]


def test_a_rewind_is_a_branch_and_a_grown_file_extends_its_chat(bring):
    first = chain("Q", "A", "Q2", "A2")
    bring(*first)
    rewound = claude_line("x", "A", "user", "Other")
    outcome, (chat,) = bring(*first, *first[:2], rewound)
    assert outline(chat)[2:] == [(2, "user", "Q2"), (3, "assistant", "A2"), (2, "user", "Other")]
    assert (outcome.imported, active(chat).text) == (1, "Other")


def test_a_compaction_is_a_summary_below_what_it_replaced(bring):
    kept = {"preservedSegment": {"headUuid": "Q2"}}
    boundary = {"subtype": "compact_boundary", "logicalParentUuid": "A2", "compactMetadata": kept}
    _, (chat,) = bring(
        *chain("Q", "A", "Q2", "A2"),
        claude_line("cb", None, "system", **boundary),
        claude_line("s", "cb", "user", "So far", isCompactSummary=True),
        {"type": "custom-title", "customTitle": "Mine"},
        {"type": "ai-title", "aiTitle": "Its"},
    )
    assert outline(chat)[-1] == (4, "summary", "So far")
    assert (active(chat).first_kept_id, chat.chat.title) == (chat.messages[2].id, "Mine")


def test_what_the_program_wrote_as_the_user(bring):
    typed = {"type": "queued_command", "prompt": "And this"}
    outcome, (chat,) = bring(
        claude_line("0", None, "user", "Caveat: ...", isMeta=True),
        claude_line(
            "1", "0", "user", "<command-name>/model</command-name>\n<command-args>x</command-args>"
        ),
        claude_line(
            "2", "1", "user", "<local-command-stdout>\x1b[1mSet\x1b[22m</local-command-stdout>"
        ),
        claude_line(
            "3", "2", "user", ["<system-reminder>x</system-reminder>", "What is <bash-input>?"]
        ),
        claude_line("4", "3", "assistant", "It is"),
        claude_line("5", "4", "user", "[Request interrupted by user]"),
        claude_line("6", "5", "attachment", attachment=typed),
    )
    assert outline(chat) == [
        (0, "user", "/model x"),
        (1, "tool", "Set"),
        (2, "user", "What is <bash-input>?"),
        (3, "assistant", "It is"),
        (4, "user", "And this"),
    ]
    assert (chat.messages[3].status, chat.chat.title) == ("interrupted", "What is <bash-input>?")
    assert outcome.warnings == ["Hidden messages left out: 2."]


def test_sessions_and_subagents_stay_apart_when_their_files_are_joined(bring):
    other = [line | {"sessionId": "other"} for line in chain("X", "Y")]
    subagent = [line | {"isSidechain": True, "agentId": "g"} for line in chain("Task", "Done")]
    _, chats = bring(*CLAUDE_CODE, *subagent, *other)
    assert [chat.chat.title for chat in chats] == ["Tides", "Task", "X"]
    assert bring(*subagent)[0].imported == 0


ABSORBED = {"type": "queue-operation", "operation": "remove", "content": "Only red ones"}
REMOVAL = ABSORBED | {"reason": "absorbed_mid_turn"}
DELIVERY = claude_line(
    "d", "r", "attachment", attachment={"type": "queued_command", "prompt": "Only red ones"}
)


@pytest.mark.parametrize(
    "logged", [[REMOVAL], [ABSORBED], [REMOVAL, DELIVERY], [DELIVERY, REMOVAL], [REMOVAL, REMOVAL]]
)
def test_a_message_typed_during_a_turn_is_kept_once(bring, logged):
    _, (chat,) = bring(
        *chain("Q"),
        call("a", "Q", "c"),
        ABSORBED | {"operation": "enqueue"},
        ABSORBED | {"content": "Taken back", "reason": "cancelled"},
        result("r", "a", "c", "seven"),
        *logged,
        claude_line("b", "d" if DELIVERY in logged else "r", "assistant", "Two", "n"),
    )
    assert outline(chat)[2:] == [
        (2, "tool", "seven"),
        (3, "user", "Only red ones"),
        (4, "assistant", "Two"),
    ]


@pytest.mark.parametrize("agent", [{}, {"agentId": "g"}])
def test_a_subagent_in_the_same_file_neither_names_nor_splits_the_chat(bring, agent):
    command = "<command-name>/sweep</command-name><command-args>the yard</command-args>"
    _, (chat,) = bring(
        claude_line("Q", None, "user", command),
        call("a", "Q", "c"),
        *(line | {"isSidechain": True} | agent for line in chain("Find a broom", "Found")),
        result("r", "a", "c", "Found"),
        claude_line("b", "r", "assistant", "Swept", "n"),
    )
    assert (chat.chat.title, active(chat).text) == ("/sweep the yard", "Swept")
    assert (3, "assistant", "Swept") in outline(chat)


def test_copies_of_requests_are_bookkeeping(bring):
    copy = {"message": {"role": "user", "content": "Q"}}
    copies = [copy | {"type": f"api-request{kind}"} for kind in ("", "-blob", "-route", "-shape")]
    outcome, (chat,) = bring(*chain("Q", "A"), *copies)
    assert (len(chat.messages), outcome.warnings) == (2, [])
