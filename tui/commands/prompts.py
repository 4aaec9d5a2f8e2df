"""/NAME: the user's own prompts."""

from collections.abc import Iterable

from kvchat.backend.errors import KvchatError
from kvchat.sessions.settings.prompts import load_prompt, word_spans
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.widgets.menu import Suggestion
from kvchat.tui.widgets.pastes import Pastes


def send_prompt(controller: ChatController, name: str, arguments: str, pastes: Pastes) -> None:
    """Send the expansion as a message. It is never read as a command, whatever it begins with.

    A folded paste in `arguments` stays folded and counts as one word, so an @path in it is text.
    """
    masked = arguments
    for start, end in pastes.markers(arguments):
        masked = masked[:start] + "x" * (end - start) + masked[end:]
    words = [arguments[start:end] for start, end in word_spans(masked)]
    text = load_prompt(controller.workspace.home, name).expand(arguments, words)
    if not text.strip():
        raise KvchatError(f"/{name} is empty without arguments.", f"Type /{name} ARGUMENTS.")
    controller.composer.send(expansion=text)


def describe_prompts(
    controller: ChatController, names: Iterable[str], replaces: int = 0
) -> list[Suggestion]:
    """A completion for each prompt. One that cannot be read says why."""
    suggestions = []
    for name in names:
        try:
            prompt = load_prompt(controller.workspace.home, name)
        except KvchatError as error:
            suggestions.append(Suggestion(f"/{name} ", replaces, f"/{name}", error.problem))
            continue
        hint = prompt.argument_hint or ("ARGUMENTS" if prompt.takes_arguments else "")
        label, detail = f"/{name} {hint}".strip(), prompt.description[:200]
        # Enter sends a prompt only once its whole name has been typed.
        is_whole = replaces == len(name) + 1
        suggestions.append(Suggestion(f"/{name} ", replaces, label, detail, True, is_whole))
    return suggestions
