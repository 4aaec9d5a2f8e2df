"""The tables as queries see them today. `migrations` is what creates them."""

from typing import Any

from sqlalchemy import (
    ColumnElement,
    Dialect,
    Select,
    String,
    TableClause,
    TypeDecorator,
    column,
    exists,
    select,
    table,
)

from kvchat.sessions.chat.tree import PREPARED_SUMMARY
from kvchat.sessions.store.rows import MESSAGE_COLUMNS, RUN_COLUMNS


class ExactText(TypeDecorator[str]):
    """Any Python string. One with a lone surrogate is not UTF-8, so it is stored as a blob."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> Any:
        if value is not None and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                return value.encode(errors="surrogatepass")
        return value

    def process_result_value(self, value: Any, dialect: Dialect) -> str | None:
        text: str | None = value.decode(errors="surrogatepass") if type(value) is bytes else value
        return text


def _table(name: str, plain: str, exact: str = "") -> TableClause:
    columns: list[Any] = [column(each) for each in plain.split()]
    return table(name, *columns, *(column(each, ExactText) for each in exact.split()))


chats = _table(
    "chats",
    "id created_at updated_at active_message_id pinned",
    exact="title settings cache_scope source tools",
)
messages = _table(
    "messages",
    "key chat_id id parent_id role status owner created_at first_kept_id",
    exact="label tool_call_id text reasoning attachments tool_calls day",
)
runs = _table(
    "runs",
    "message_key seed prompt_tokens reused_tokens reprocessed_tokens new_tokens cache_source "
    "completion_tokens ttft_ms tokens_per_second reasoning_ms drafted_tokens accepted_tokens "
    "logprobs",
    exact="model settings conditions miss_reason finish_reason error",
)
images = _table("images", "sha256 data")
message_images = _table("message_images", "message_key sha256")
drafts = _table("drafts", "key id chat_id folds editing_id detached", exact="text")
draft_files = _table("draft_files", "key draft_key position image_data", exact="name attachment")
imports = _table("imports", "key id imported_at")
import_additions = _table(
    "import_additions",
    "import_id chat_id first_key end_key leaf_before updated_at_before edits_digest",
)
chores = _table("chores", "name")
# FTS5 takes its commands, and MATCH, through a column named after the table.
search_index = _table("search_index", "rowid words search_index")
sequences = _table("sqlite_sequence", "name seq")


def select_messages() -> Select[Any]:
    return select(*(messages.c[name] for name in MESSAGE_COLUMNS))


def select_runs() -> Select[Any]:
    return select(*(runs.c[name] for name in RUN_COLUMNS))


def is_unused_summary() -> ColumnElement[bool]:
    """Whether a row of `messages` is a prepared summary that the chat has not gone on from."""
    below = messages.alias()
    has_child = exists().where(
        below.c.chat_id == messages.c.chat_id, below.c.parent_id == messages.c.id
    )
    is_labelled = messages.c.label.is_not_distinct_from(PREPARED_SUMMARY)
    return (messages.c.role == "summary") & is_labelled & ~has_child
