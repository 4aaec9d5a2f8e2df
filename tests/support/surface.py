"""Describes what programs and config files can rely on, as lists of words by name.

`tests/sessions/fixtures/documented-surface.json` is the part of it that the manuals of 0.1.0 and
0.2.0 show. Everything else may change freely.
"""

import inspect
import io
from dataclasses import fields
from enum import Enum

import click
from PIL import Image

import kvchat.sessions as api
from kvchat.sessions.settings.config import NAMED_SECTIONS, SECTIONS
from kvchat.tui.cli.main import kvchat
from kvchat.tui.commands.registry import COMMANDS
from kvchat.tui.keys import key_sections
from tests.support.scripted import ScriptedServer


def describe(home):
    members = {"kvchat.sessions": sorted(api.__all__)}
    signatures = {"image_attachment": _parameters(api.image_attachment)}
    for name, value in _public_objects(home).items():
        members[name] = [member for member in dir(value) if _is_public(member)]
        for member in members[name]:
            if inspect.isfunction(function := getattr(type(value), member, None)):
                signatures[f"{name}.{member}"] = _parameters(function)[1:]
        if name in ("Workspace", "ChatSettings", "ChatFilter", "Attachment"):
            signatures[name] = _parameters(type(value))
    for name, section in {"chat": api.ChatSettings, **SECTIONS, **NAMED_SECTIONS}.items():
        members[f"settings [{name}]"] = [each.name for each in fields(section)]
    keys = [binding.id for section in key_sections().values() for binding in section]
    members |= {"slash commands": sorted(COMMANDS), "key ids": sorted(keys)}
    members |= dict(_commands(click.Context(kvchat, info_name="kvchat")))
    return {"members": members, "signatures": signatures}


def _public_objects(home):
    """An instance of each documented class, obtained as a program would obtain it."""
    export = b'{"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls":'
    export += b' [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]}]}'
    picture = io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    with ScriptedServer() as server, api.Workspace(home) as workspace:
        chat = workspace.new_chat(api.ChatSettings(url=server.url))
        reply = chat.send("hello")
        imported = workspace.open_chat(workspace.import_files([io.BytesIO(export)]).chat_ids[0])
        instances = [workspace, chat, chat.chat, chat.tree, reply, reply.run, reply.run.counts]
        instances += [api.ChatSettings(), api.ChatFilter(), api.Attachment("", ""), api.Delta()]
        instances += [api.KvchatError(""), api.ContextOverflow(2, 1)]
        instances += [workspace.store.list_chats()[0], workspace.store.search("hello")[0]]
        return {
            **{type(each).__name__: each for each in instances},
            "Workspace.store": workspace.store,
            "Conversation.tools": chat.tools,
            "Permission": api.Permission,
            "Message.tool_calls": imported.leaf.tool_calls[0],
            "Attachment.image": api.image_attachment("a.png", picture.getvalue()).image,
        }


def _is_public(member):
    protocols = ("__iter__", "__len__", "__contains__", "__getitem__", "__enter__", "__exit__")
    return not member.startswith("_") or member in protocols


def _parameters(function):
    """`name`, `name=default`, `*rest` or `**rest`. One that needs its keyword starts with `:`."""
    described = []
    for each in inspect.signature(function).parameters.values():
        mark = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**", each.KEYWORD_ONLY: ":"}
        default = "" if each.default is each.empty else f"={_default(each.default)}"
        described.append(f"{mark.get(each.kind, '')}{each.name}{default}")
    return described


def _default(value):
    return value.name if isinstance(value, Enum) else getattr(value, "__name__", repr(value))


def _commands(context):
    """Each command's flags. One that takes a value ends in `=`, followed by any choices."""
    command, words = context.command, []
    for each in command.params:
        if isinstance(each, click.Option):
            choices = getattr(each.type, "choices", [""])
            endings = [""] if each.is_flag else [f"={choice}" for choice in choices]
            words += [flag + end for flag in each.opts + each.secondary_opts for end in endings]
    yield context.command_path, sorted(words)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        child = command.get_command(context, name)
        yield from _commands(click.Context(child, parent=context, info_name=name))
