"""Chats of 0.1.0 and 0.2.0 keep their prompts, whatever the catalogue says later."""

import io
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kvchat.backend.home import private_folder
from kvchat.backend.replies.model_defaults import ThinkingFacts, with_thinking
from kvchat.sessions import ChatSettings, Workspace

FIXTURES = Path(__file__).parent / "fixtures"
OF_0_1_0 = {"model": "m", "engine": "own"}
OF_0_2_0 = OF_0_1_0 | {"model_defaults": "on"}
SENT_OFF = {"template_arguments": {"enable_thinking": False}}


def from_database(home, conditions, settings):
    private_folder(home.data)
    shutil.copyfile(FIXTURES / "chats-version-4.db", home.database)
    with closing(sqlite3.connect(home.database)) as connection, connection:
        values = [json.dumps(conditions), json.dumps(settings)]
        connection.execute("UPDATE runs SET conditions = ?, settings = ?", values)
    return Workspace(home)


def from_export(home, conditions, settings):
    document = json.loads((FIXTURES / "export-version-1.json").read_text(encoding="utf-8"))
    for run in filter(None, (message["run"] for message in document["messages"])):
        run.update(conditions=conditions, settings=settings)
    workspace = Workspace(home)
    workspace.import_files([io.BytesIO(json.dumps(document).encode())])
    return workspace


@pytest.mark.parametrize("opened", [from_database, from_export])
@pytest.mark.parametrize(
    ("conditions", "settings", "thinks", "off_effort", "has_samplers"),
    [
        (OF_0_1_0, {}, None, None, False),
        (OF_0_2_0, SENT_OFF, False, "low", True),
        (OF_0_2_0, {}, None, "low", True),
        # The chat chose for itself, or another model answered, so no default has been taken yet.
        (OF_0_2_0, SENT_OFF | {"thinking": False}, True, "low", True),
        (OF_0_1_0 | {"model": "another"}, {}, True, "low", True),
    ],
)
def test_an_old_chat_goes_on_with_the_defaults_that_it_had(
    home, opened, conditions, settings, thinks, off_effort, has_samplers
):
    catalogue = ThinkingFacts("m", default=True, efforts={"off": "low"})
    with opened(home, conditions, settings) as workspace:
        chat = workspace.open_chat("last")

        def options(**chosen):
            return with_thinking(chat.history("a2", ChatSettings(**chosen)), catalogue).options

        assert options().thinks is thinks
        assert options(thinking=False).template_effort == off_effort
        assert options().defaults.catalogue_sampling is has_samplers
