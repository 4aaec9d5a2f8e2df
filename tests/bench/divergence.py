"""Prompts that share a long beginning and then differ: the tokens read before the first token.

kvchat and its engine restart before each request, so the engine's counter holds just that request.
"""

import os
from contextlib import chdir
from pathlib import Path
from subprocess import PIPE

import httpx
import psutil

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.events import Delta
from kvchat.sessions import ChatSettings, Workspace
from tests.bench.counting import (
    counting_home,
    last_request,
    render,
    text_of,
    tokenize,
    tokens_read_in,
    with_word_changed,
)
from tests.bench.harness import Plain, question
from tests.bench.report import Row
from tests.bench.serve import serving
from tests.support import cli
from tests.support.chats import FEW, words
from tests.support.documents import write_files
from tests.support.engines import KEY
from tests.support.models import tiny_model
from tests.support.serving import events_of, message

# A reply must outlast the look at the counter, since kvchat reads on in the background after it.
LONG_REPLY = 500
LONG_MESSAGE_TOKENS = 30_000


def run():
    # This server only turns text into tokens. The tiny models share one vocabulary.
    with Plain(tiny_model("hybrid")) as hybrid, Plain(tiny_model("dense")) as dense:
        yield piped_input(hybrid)
        yield changing_folder(hybrid)
        yield changing_folder_on_a_dense_model(dense)
        yield served_system_prompt(hybrid)
        yield long_message(hybrid)
        yield edited_reply(hybrid)


def row(what, read, needed, more, whole):
    """`more` is how many tokens may be read beyond those that are needed."""
    target = f"at most {more} more" if more else "at most 1"
    detail = f"{read:,} against {needed:,}, of {whole:,}"
    return Row(what, read / needed, target, read <= needed + more, detail)


def settings(family="hybrid", **changes):
    chosen = {"model": str(tiny_model(family)), "max_tokens": 12, "ctx_size": 8192, "seed": 1}
    return ChatSettings(**chosen | changes)


def restart_and_ask(home, chat_id, chosen, ask):
    """Calls `ask(chat, listener)`. Returns the tokens read, the chat's id and the reply."""
    stop_engine(home)
    counts = []

    def listener(event):
        if isinstance(event, Delta) and not counts:
            counts.append(tokens_read_in(home))

    with Workspace() as workspace:
        chat = workspace.open_chat(chat_id, chosen) if chat_id else workspace.new_chat(chosen)
        reply = ask(chat, listener)
    counted = reply.run.counts
    assert counts[0] >= counted.prompt_tokens - counted.reused_tokens, "The counter lags behind."
    return counts[0], chat.chat.id, reply


def restart_and_send(home, chat_id, chosen, text, **options):
    def send(chat, listener):
        return chat.send(text, listener=listener, **options)

    return restart_and_ask(home, chat_id, chosen, send)


def tokens_read_while_paused(home, process):
    """Pauses a kvchat process that has begun its reply, so that it starts no other reading."""
    paused = psutil.Process(process.pid)
    paused.suspend()
    try:
        return tokens_read_in(home)
    finally:
        paused.resume()


def tokens_from(server, prompt, start):
    """How many tokens the prompt has from the character `start` on."""
    tokens = tokenize(server, prompt)
    return len(tokens) - len(os.path.commonprefix([tokens, tokenize(server, prompt[:start])]))  # noqa: RUF071


def piped_input(server):
    instruction = text_of(55, "instruction")
    with counting_home() as home:
        for number in range(3):
            stop_engine(home)
            piped = text_of(15, f"input {number}")
            flags = cli.tiny_flags(max_tokens=LONG_REPLY)
            with cli.start("ask", instruction, *flags, stdin=PIPE) as process:
                process.stdin.write(piped)
                process.stdin.close()
                assert process.stdout.read(1), process.stderr.read()
                read = tokens_read_while_paused(home, process)
                process.stdout.read()
        whole = len(tokenize(server, render(server, last_request("last"))))
    what = "The third input piped after the same instruction, against the input"
    return row(what, read, len(tokenize(server, piped)), 16, whole)


def chats_on_a_folder(server, family, changed_lines):
    """A new chat, and one more after each change. Returns what the last read, and all prompts."""
    files = {f"part{number}.txt": text_of(30, number) for number in range(10)}
    prompts = []
    with counting_home() as home, chdir(os.environ["KVCHAT_HOME"]):
        for number, line in enumerate([None, *changed_lines]):
            if line is not None:
                files["part9.txt"] = with_word_changed(files["part9.txt"], line)
            write_files(Path("notes"), files)
            read, chat_id, _ = restart_and_send(
                home, None, settings(family), question(number), attachments=["notes"]
            )
            prompts.append(render(server, last_request(chat_id)))
    return read, prompts


def changing_folder(server):
    # The second change is above the first, so a checkpoint at the changed line would not serve.
    read, (*_, prompt) = chats_on_a_folder(server, "hybrid", [25, 3])
    label_start = prompt.rindex("\n", 0, prompt.index("part9.txt")) + 1
    # The blank line between two files counts as part of the second.
    needed = tokens_from(server, prompt, len(prompt[:label_start].rstrip()))
    what = "The third chat on a folder whose last file changes, against that file and the question"
    return row(what, read, needed, FEW, len(tokenize(server, prompt)))


def changing_folder_on_a_dense_model(server):
    read, prompts = chats_on_a_folder(server, "dense", [25])
    first, second = (tokenize(server, prompt) for prompt in prompts)
    needed = len(second) - len(os.path.commonprefix([first, second]))  # noqa: RUF071
    what = "The second such chat on a dense model, against all from the changed token on"
    return row(what, read, needed, FEW, len(second))


def served_system_prompt(server):
    start, end = text_of(300, "system"), text_of(5, "end")
    with counting_home(serve_key=KEY) as home:
        for day in ("Monday", "Tuesday", "Friday"):
            stop_engine(home)
            system = f"{start}\nToday is {day}.\n{end}"
            messages = [message("system", system), message("user", question(0))]
            body = {"messages": messages, "stream": True, "max_tokens": LONG_REPLY}
            with serving(tiny_model("hybrid")) as (url, process):
                read = tokens_read_by_first_event(home, process, url, body)
    prompt = render(server, messages)
    needed = tokens_from(server, prompt, prompt.index("Today is"))
    what = "The third served system prompt that differs near its end, against all from that line on"
    return row(what, read, needed, FEW, len(tokenize(server, prompt)))


def tokens_read_by_first_event(home, process, url, body):
    read = None
    options = {"headers": {"Authorization": f"Bearer {KEY}"}, "trust_env": False, "timeout": None}
    with httpx.stream("POST", f"{url}/chat/completions", json=body, **options) as response:
        response.raise_for_status()
        for event in events_of(response.iter_lines()):
            if read is None and event["choices"][0]["delta"].get("content"):
                read = tokens_read_while_paused(home, process)
    return read


def long_message(server):
    tokens_in_a_line = len(tokenize(server, text_of(100, "long"))) / 100
    text = text_of(round(LONG_MESSAGE_TOKENS / tokens_in_a_line), "long")
    chosen = settings(ctx_size=32_768)
    with counting_home() as home:
        _, chat_id, _ = restart_and_send(home, None, chosen, text)
        changed = with_word_changed(text, -20)
        read, _, reply = restart_and_send(home, chat_id, chosen, changed, after=None)
    whole = reply.run.counts.prompt_tokens
    what = "A word changed near the end of a long message, against a third of it"
    return row(what, read, whole // 3, 0, whole)


def edited_reply(server):
    chosen, chat_id = settings(max_tokens=200), None
    with counting_home() as home:
        for number in range(3):
            _, chat_id, reply = restart_and_send(home, chat_id, chosen, words(400, number))
        edited = f"{reply.text.rsplit(' ', 10)[0]} {words(5, 'edit')}"
        with Workspace() as workspace:
            workspace.open_chat(chat_id).edit_reply(reply.id, edited)
        read, _, continued = restart_and_ask(
            home, chat_id, chosen, lambda chat, listener: chat.extend(listener=listener)
        )
    what = "Continuing a reply whose end was edited, against the reply"
    return row(what, read, len(tokenize(server, edited)), 64, continued.run.counts.prompt_tokens)
