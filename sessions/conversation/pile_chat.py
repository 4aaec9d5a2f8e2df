"""The chat about one file of a pile, for `kvchat ask --each`."""

from collections.abc import Sequence
from dataclasses import replace

from kvchat.backend.cache_policy import PILE_GROUP, CachePolicy, Keep
from kvchat.backend.prompt.history import History
from kvchat.backend.tokens import digest_of
from kvchat.sessions.chat.records import Attachment, Chat, ChatRecord
from kvchat.sessions.conversation.conversation import Conversation, ForkingServices
from kvchat.sessions.conversation.histories import prompt_text
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.targets import first_settings


class PileChat(Conversation):
    """A temporary chat of one message, which leaves a checkpoint after its attachments.

    The checkpoint's owner and tag depend only on those attachments, so that a later question about
    them adds nothing to the cache.
    """

    def __init__(
        self,
        workspace: ForkingServices,
        settings: ChatSettings,
        attachments: Sequence[Attachment],
        saves: bool,
    ) -> None:
        chat = Chat(settings=first_settings(settings, workspace.config))
        super().__init__(workspace, ChatRecord(chat, ()), stored=False)
        self.is_temporary = True
        self._owner = f"{PILE_GROUP}:{digest_of([prompt_text('', attachments)])}"
        self._keep = Keep.ATTACHMENTS if saves else Keep.NOTHING

    def history(self, end: str | None, settings: ChatSettings | None = None) -> History:
        history = super().history(end, settings)
        first = [replace(each, tag="file") for each in history.messages[:1]]
        return replace(history, messages=(*first, *history.messages[1:]))

    def cache_policy(self, end: str | None, settings: ChatSettings | None = None) -> CachePolicy:
        policy = super().cache_policy(end, settings)
        return replace(policy, owner=self._owner, group=PILE_GROUP, keep=self._keep)
