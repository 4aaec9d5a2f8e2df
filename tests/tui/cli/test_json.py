"""Scripts rely on these fields, so what is printed and what is documented must agree."""

import re

from scripts.reference import DOCS
from tests.support.cli import tiny_flags
from tests.support.in_process import run, run_json


def documented(*commands):
    sections = (DOCS / "json.md").read_text(encoding="utf-8").split("\n## ")
    tables = "".join(text for text in sections if text.partition("\n")[0] in commands)
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", tables, re.MULTILINE))
    return set(re.findall(r"`(\w+)`", first_cells))


def printed(*arguments, **options):
    result = run_json(*arguments, **options)
    return set().union(*(result if isinstance(result, list) else [result]))


def test_each_command_prints_the_documented_fields():
    # The tiny model writes no code block, so --extract ends with a warning.
    answer = run_json("ask", "the dog", "--logprobs", "--extract", *tiny_flags(), status=3)
    chat = answer["chat_id"]
    assert answer.keys() == documented("ask")
    assert printed("replay", chat, "--logprobs") == documented("ask", "replay") - {"steps", "code"}
    assert printed("tools", "--chat", chat) == documented("tools")
    assert printed("warm", chat) == documented("warm")
    assert printed("search", "dog") == documented("search")
    assert printed("import", input=run("show", chat, "--json").stdout) == documented("import")
    for command in (
        "import --history",
        "import --undo",
        "list",
        "cache",
        "models",
        "engine status",
    ):
        assert printed(*command.split()) == documented(command)
