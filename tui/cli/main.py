"""The `kvchat` command. Each subcommand's module loads only when it is used."""

import io
import os
import sys
from importlib import import_module

import click

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Status
from kvchat.backend.waiting import cancellable
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.cli.options import allow_option, chat_options, tools_option
from kvchat.tui.failures import explain, print_error, uncaught_errors_shown_by
from kvchat.tui.printable import printable

SUBCOMMANDS = {
    "ask": "ask:ask",
    "list": "chats:list_chats",
    "show": "chats:show",
    "search": "chats:search",
    "delete": "chats:delete",
    "recover": "chats:recover",
    "tools": "tools:tools",
    "warm": "cache:warm",
    "replay": "replay:replay",
    "import": "transfer:import_chats",
    "export": "transfer:export",
    "serve": "serve:serve",
    "launch": "launch_agent:launch",
    "cache": "cache:cache",
    "models": "models:models",
    "engine": "engine:engine",
    "doctor": "doctor:doctor",
    "completion": "completion:completion",
}
FAILURE, INTERRUPTED = 1, 130


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUBCOMMANDS:
            return None
        module, _, name = SUBCOMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"kvchat.tui.cli.{module}"), name)
        return command


@click.group(
    "kvchat",
    cls=LazyGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option("-c", "--continue", "latest", is_flag=True, help="Open the latest chat.")
@click.option(
    "-r",
    "--resume",
    is_flag=False,
    flag_value="",
    metavar="[CHAT]",
    help="Open this chat, or choose one from a list.",
)
@tools_option
@allow_option
@chat_options
@click.version_option(package_name="kvchat", message="kvchat %(version)s")
@click.pass_context
def kvchat(
    context: click.Context,
    /,
    latest: bool,
    resume: str | None,
    tool_sets: tuple[str, ...] | None,
    allow: tuple[str, ...],
    settings: ChatSettings,
) -> None:
    """Chat with a local model. A chat is read once: restarts and branches reuse its state."""
    if context.invoked_subcommand is not None:
        command = context.invoked_subcommand
        if (latest or resume is not None) and command != "ask":
            hint = "Where a command takes a chat, `last` is the latest."
            raise click.UsageError(f"-c and -r do not go with `{command}`. {hint}")
        if settings.chosen() or tool_sets is not None or allow:
            raise click.UsageError(f"Put the options for the model after `{command}`.")
        context.with_resource(cancellable(_note_wait, Cancel()))
        return
    if latest and resume is not None:
        raise click.UsageError("Use -c or -r, not both.")
    if resume == "" and tool_sets is not None:
        raise click.UsageError("With --tools, name the chat. Or choose it first, and use /tools.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise KvchatError("The chat needs a terminal.", "In a script or a pipe, use `kvchat ask`.")
    from kvchat.tui.cli.start_app import start_app

    if resume == "last":
        latest, resume = True, None
    start_app(settings, latest=latest, resume=resume, tool_sets=tool_sets, allow=allow)


def _note_wait(event: object) -> None:
    """Reports the waits that no command's own progress line covers, such as for the database."""
    if isinstance(event, Status):
        click.echo(event.text, err=True)


def run(arguments: list[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        with uncaught_errors_shown_by(print_error):
            # On Windows click would expand $NAME, %NAME%, ~ and globs in a message's text.
            status = kvchat.main(arguments, standalone_mode=False, windows_expand_args=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show(shown := io.StringIO())
        click.echo(printable(shown.getvalue()), err=True, nl=False)
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would fail on the same closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILURE
    except Exception as error:
        print_error(explain(error))
        return FAILURE
    return status if isinstance(status, int) else 0
