"""What agents say about a request. They say it in headers, whichever protocol they speak."""

import json
from collections.abc import Mapping

from kvchat.backend.serve.parsing import ClientHints, ClientRequest, Errand

# opencode has no header for a title's request. This opens that request's system prompt.
_OPENCODE_TITLE = "You are a title generator"


def client_hints(headers: Mapping[str, str], request: ClientRequest) -> ClientHints:
    """The names in `headers` are in lower case."""
    if session := headers.get("x-claude-code-session-id"):
        errand = Errand.TITLE if _asks_only_for_a_title(request) else None
        return ClientHints(session, headers.get("x-claude-code-agent-id", ""), errand)
    if session := headers.get("x-session-id"):
        errand = Errand.TITLE if request.history.system.startswith(_OPENCODE_TITLE) else None
        # In opencode, a subagent has a session of its own.
        parent = headers.get("x-parent-session-id")
        return ClientHints(parent or session, session if parent else "", errand)
    return _codex_hints(headers)


def _asks_only_for_a_title(request: ClientRequest) -> bool:
    """Claude Code has no header for this, but its schema says it."""
    properties = (request.sampling.schema or {}).get("properties")
    return isinstance(properties, dict) and "title" in properties and not request.history.tools


def _codex_hints(headers: Mapping[str, str]) -> ClientHints:
    try:
        turn = dict(json.loads(headers.get("x-codex-turn-metadata", "{}")))
    except (ValueError, TypeError, RecursionError):
        turn = {}
    errand = None
    if turn.get("request_kind") == "compaction":
        errand = Errand.SUMMARY
    elif turn.get("thread_source") == "thread_title":
        errand = Errand.TITLE
    session, thread = headers.get("session-id", ""), headers.get("thread-id", "")
    if turn.get("thread_source") == "subagent":
        return ClientHints(session, thread, errand)
    return ClientHints(thread or session, errand=errand)
