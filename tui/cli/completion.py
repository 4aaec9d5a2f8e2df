"""`kvchat completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command("completion")
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, /, shell: str) -> None:
    """Print the script that completes kvchat's commands in a shell.

    \b
    bash, in ~/.bashrc:    eval "$(kvchat completion bash)"
    zsh, in ~/.zshrc:      eval "$(kvchat completion zsh)"
    fish, in config.fish:  kvchat completion fish | source
    """
    root = context.find_root().command
    click.echo(_SHELLS[shell](root, {}, "kvchat", "_KVCHAT_COMPLETE").source())
