"""What the benchmarks that count tokens share: the engine's counters and a chat's real prompt."""

import json
import re
from contextlib import contextmanager

import httpx

from kvchat.backend.engine.state import running_engine
from tests.bench.harness import fresh_home
from tests.support import in_process
from tests.support.chats import words
from tests.support.engines import KEY

# Making a client takes long enough to miss the moment of a first token, so there is only one.
_HTTP = httpx.Client(verify=False, trust_env=False, headers={"Connection": "close"}, timeout=None)


@contextmanager
def counting_home(**settings):
    """Its engine has one thread, since several are far slower on a tiny model if cores are busy."""
    with fresh_home(**settings) as home:
        home.config.mkdir(parents=True, exist_ok=True)
        (home.config / "config.toml").write_text("[engine]\nthreads = 1\n")
        yield home


def metric(engine, name):
    """One of the counters of kvchat's engine, or of a `UserServer`, since its start."""
    headers = {"Authorization": f"Bearer {getattr(engine, 'key', KEY)}"}
    text = _HTTP.get(f"{engine.url}/metrics", headers=headers).text
    return float(re.search(rf"^llamacpp:{name} (\S+)", text, re.MULTILINE)[1])


def tokens_read(engine):
    return int(metric(engine, "prompt_tokens_total"))


def tokens_read_in(home):
    return tokens_read(running_engine(home))


def post(server, path, **body):
    response = server.post(path, **body)
    assert response.status_code == 200, response.text
    return response.json()


def tokenize(server, text):
    return post(server, "/tokenize", content=text)["tokens"]


def render(server, messages):
    return post(server, "/apply-template", messages=messages)["prompt"]


def last_request(chat_id):
    """The messages that the chat's active reply answered, as `kvchat export` gives them."""
    result = in_process.run("export", chat_id, "--format", "openai")
    return json.loads(result.stdout)["messages"][:-1]


def lines(count, seed):
    """Lines of ten words, which differ from those of any other seed."""
    return [words(10, f"{seed} {number}") for number in range(count)]


def text_of(count, seed):
    return "\n".join(lines(count, seed))


def with_word_changed(text, line_number):
    """Changes the sixth word of one line."""
    all_lines = text.split("\n")
    line = all_lines[line_number].split(" ")
    line[5] = "winter" if line[5] != "winter" else "summer"
    all_lines[line_number] = " ".join(line)
    return "\n".join(all_lines)
