"""What the transcript lists for a chat: its messages, with kvchat's own notes among them."""

from kvchat.sessions.chat.records import ChatRecord, Message
from kvchat.sessions.chat.tree import Tree
from kvchat.tui.chat.side_questions import is_shown_aside, shown_side_questions
from kvchat.tui.chat.view_model import ChatViewModel
from kvchat.tui.keys import Keymap
from kvchat.tui.render.entries import Entry, MessageEntry, Note, has_several_models
from kvchat.tui.widgets.transcript import Transcript


class TranscriptUpdater:
    """Owns the record of what the transcript shows, so that only a change lists a chat again."""

    def __init__(self, transcript: Transcript, keymap: Keymap) -> None:
        self._transcript = transcript
        self._keymap = keymap
        self._chat: ChatViewModel | None = None
        self._version: object = None
        self._names_models = False

    def show_preview(self, record: ChatRecord, counts: bool) -> None:
        tree, leaf = Tree(record.messages), record.chat.active_message_id
        path = tree.path(leaf if leaf in tree else None)
        entries = [MessageEntry.in_tree(tree, each, each is path[-1]) for each in path]
        self._transcript.show(entries if counts else [_without_counts(each) for each in entries])

    def update(self, chat: ChatViewModel) -> None:
        conversation = chat.conversation
        tree, system = conversation.tree, (conversation.settings.system or "").strip()
        version = (chat.revision, system, conversation.workspace.config.ui.counts)
        if (chat, version) != (self._chat, self._version):
            if self._chat not in (None, chat):
                self._transcript.follow()
            self._chat, self._version = chat, version
            opening = [] if len(tree) else [_welcome(self._keymap)]
            opening += [Note(system, kind="system", id="system")] if system else []
            self._transcript.show([*opening, *self._entries(chat)])
        elif chat.partial_reply and chat.partial_reply.id in tree:
            self._transcript.update(self._entry(chat, tree[chat.partial_reply.id], last=True))

    def _entries(self, chat: ChatViewModel) -> list[Entry]:
        """The active branch, or as much of it as comes before the message being edited."""
        tree, editing = chat.conversation.tree, chat.draft.editing
        # The message under edit may just have been deleted in /tree.
        edited = editing if editing and editing.id in tree else None
        path = tree.path(edited.parent_id) if edited else chat.conversation.path()
        self._names_models = has_several_models(tree, _writing_model(chat))
        notes: dict[str | None, list[Note]] = {}
        last = path[-1].id if path else None
        for after, note in chat.notes:
            notes.setdefault(last if note.kind == "error" else after, []).append(note)
        entries: list[Entry] = []
        waiting = notes.get(None, [])
        for message in path:
            # No note comes between a call and its results.
            if message.role != "tool":
                entries += waiting
                waiting = []
            entries.append(self._entry(chat, message, last=message is path[-1]))
            waiting += notes.get(message.id, ())
        asides = [] if edited else shown_side_questions(tree, path)
        # Notes that are newer than the side questions go below them, where the user is looking.
        asked_at = max((each.created_at or 0 for each in asides), default=0)
        return [
            *entries,
            *(note for note in waiting if note.created_at < asked_at),
            *(self._entry(chat, each, last=False) for each in asides),
            *(note for note in waiting if note.created_at >= asked_at),
        ]

    def _entry(self, chat: ChatViewModel, message: Message, last: bool) -> MessageEntry:
        conversation = chat.conversation
        is_aside = is_shown_aside(conversation.tree, message, conversation.leaf)
        streaming = chat.busy and (last or is_aside) and message.status == "streaming"
        if streaming and chat.partial_reply and chat.partial_reply.id == message.id:
            message = chat.partial_reply.message()
        waiting = last and not chat.busy and not chat.draft.editing
        entry = MessageEntry.in_tree(conversation.tree, message, waiting, streaming)
        if is_aside:
            entry = entry._replace(position=1, siblings=1, is_aside=True)
        if self._names_models and message.role == "assistant":
            model = _writing_model(chat) if streaming else message.run and message.run.model
            entry = entry._replace(model=model or "")
        return entry if conversation.workspace.config.ui.counts else _without_counts(entry)


def _without_counts(entry: MessageEntry) -> MessageEntry:
    return entry._replace(shows_counts=False)


def _writing_model(chat: ChatViewModel) -> str | None:
    return chat.engine.model if chat.engine and chat.partial_reply else None


def _welcome(keymap: Keymap) -> Note:
    keys = {
        "/": "commands",
        "@": "attach a file, a folder or an address",
        "!": "attach a command's output",
        keymap.name("chat.tree"): "branch from any message",
        keymap.name("chat.resume"): "find an earlier chat",
    }
    column = max(map(len, keys)) + 3
    lines = [f"{key:<{column}}{meaning}" for key, meaning in keys.items()]
    promise = "A chat is read once: quit, switch or branch, and only what is new is read."
    return Note("kvchat", "\n".join([promise, "", *lines]), "welcome", id="welcome")
