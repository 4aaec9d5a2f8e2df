"""Commands for attached files that have changed since the model saw them."""

from functools import partial

from kvchat.backend.errors import KvchatError
from kvchat.sessions.attachments.sources import File, Folder
from kvchat.sessions.settings.targets import set_by_user
from kvchat.tui.chat.controller import ChatController


def toggle_changes(controller: ChatController, argument: str) -> None:
    drafts = controller.chat.unsent_drafts
    are_left_out = drafts[0].leaves_changes_out
    if are_left_out or controller.composer.changed_files.has_changes:
        for draft in drafts:
            draft.leaves_changes_out = not are_left_out
    else:
        controller.flash("There are no changes to leave out.")


def start_afresh(controller: ChatController, argument: str) -> None:
    """Open a new chat with this one's settings and tools, and its sources above the editor."""
    old, workspace = controller.conversation, controller.workspace

    def start(sources: list[File | Folder]) -> None:
        if not sources:
            raise KvchatError("This branch has no files to start from.", "/new starts a chat.")
        settings = set_by_user(old.chat.settings, old.chat.created_at, workspace.config)
        fresh = workspace.new_chat(settings)
        fresh.tools.want(*old.chat.tools.sets)
        controller.show(fresh)
        # Showing may wait for the database, and the sources are meant for the new chat.
        controller.writes.in_turn(partial(controller.composer.add_sources, sources))
        controller.flash("A new chat, with the current files.")

    controller.look_up(partial(old.files.sources, old.chat.active_message_id), start)
