import re

import pytest

from kvchat.backend.errors import ConfigError
from kvchat.sessions.settings.config import NAMED_SECTIONS, SECTIONS, load_config
from kvchat.tui.commands.registry import COMMANDS
from kvchat.tui.keys import Keymap, key_sections
from scripts import reference


def page(name):
    return (reference.DOCS / name).read_text(encoding="utf-8")


def test_the_manual_matches_the_code():
    for path, text in reference.pages().items():
        assert page(path.name) == text, "Run scripts/reference.py."


def test_every_section_of_the_config_is_documented():
    for section in [*SECTIONS, *NAMED_SECTIONS]:
        assert f"`[{section}" in page("configuration.md")


def test_the_examples_of_config_are_accepted(home):
    examples = re.findall(r"```toml\n(.*?)```", page("configuration.md"), re.DOTALL)
    home.config.mkdir(parents=True)
    for example in examples:
        home.config_file.write_text(example)
        assert Keymap(load_config(home).keys).remapped


@pytest.mark.parametrize("name", ["guide.md", "using.md", "attachments.md", "tools.md"])
def test_the_manual_names_only_real_commands(name):
    named = set(re.findall(r"`/([a-z]+)[ `]", page(name)))
    assert named and named <= COMMANDS.keys()


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    broken = []
    for path in [*reference.DOCS.glob("*.md"), *reference.DOCS.parent.glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text("utf-8")):
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {name}#{anchor}")
    assert broken == []


def test_key_ids_are_unique_and_their_default_keys_are_valid():
    bindings = [binding for section in key_sections().values() for binding in section]
    assert len(Keymap({each.id: each.key for each in bindings}).remapped) == len(bindings)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chat.tre": "f2"}, "no key id named 'chat.tre'. Did you mean chat.tree?"),
        ({"chat.tree": "control+t"}, "chat.tree cannot be 'control"),
        ({"chat.tree": "ctrl+banana"}, "chat.tree cannot be"),
        ({"chat.tree": ""}, "chat.tree cannot be"),
    ],
)
def test_a_wrong_key_is_reported_by_name(keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        Keymap(keys)
