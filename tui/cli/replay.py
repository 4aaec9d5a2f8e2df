"""`kvchat replay`."""

from difflib import unified_diff

import click

from kvchat.sessions.chat.events import Replayed
from kvchat.sessions.chat.records import Message, Run, title_from
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.cli.options import chat_options, json_option
from kvchat.tui.cli.output import Progress, counts_line, print_json, say
from kvchat.tui.cli.reply_printer import result_fields


@click.command()
@click.argument("chat")
@click.option("--logprobs", is_flag=True, help="Add each token's log-probability to the JSON.")
@json_option
@chat_options
def replay(chat: str, logprobs: bool, as_json: bool, settings: ChatSettings) -> None:
    """Ask each message of a chat again, and tell whether the replies are the same."""
    from kvchat.sessions.workspace import Workspace

    with Workspace() as workspace, Progress() as progress:

        def listener(event: object) -> None:
            progress(event)
            if isinstance(event, Replayed) and not as_json:
                progress.clear()
                _show(event)

        conversation = workspace.open_chat(chat)
        turns = conversation.replay(listener, settings, logprobs)
        progress.clear()
        if as_json:
            print_json([_fields(conversation.chat.id, turn) for turn in turns])
        else:
            say(f"{sum(turn.identical for turn in turns)} of {len(turns)} replies are identical.")


def _fields(chat_id: str, turn: Replayed) -> dict[str, object]:
    verdict = {"identical": turn.identical, "original_message_id": turn.original.id}
    return result_fields(chat_id, turn.reply) | verdict


def _show(turn: Replayed) -> None:
    say(f"{'identical' if turn.identical else 'differs  '}  {title_from(turn.question.text)}")
    say(f"           {counts_line(turn.reply.run or Run())}")
    if not turn.identical:
        names = (f"recorded {turn.original.id}", f"replayed {turn.reply.id}")
        say("\n".join(unified_diff(_lines(turn.original), _lines(turn.reply), *names, lineterm="")))
    say()


def _lines(message: Message) -> list[str]:
    # `splitlines` would also split at a form feed or U+2028, and hide a difference in line ends.
    reasoning, text = (
        each.split("\n") if each else [] for each in (message.reasoning, message.text)
    )
    return [
        *(f"(thinking) {line}" for line in reasoning),
        *text,
        *(f"(calls) {call.name} {call.arguments}" for call in message.tool_calls),
    ]
