"""Saying in plain words why old text had to be read again."""

from collections.abc import Mapping

from kvchat.backend.cache_policy import CachePolicy, Keep
from kvchat.backend.checkpoints.records import BoundaryKind
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.template_dates import reads_the_clock
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.save_points import boundary_id
from kvchat.backend.slots.checkpoints import SlotCheckpoints, namespace_of
from kvchat.backend.tokens import digest_of

NOT_READ_BACK = "the last reply had not been read back yet"
# In order of blame. A condition that only one side has counts as changed.
_CHANGES = {
    "weights": "the model file changed",
    "engine": "the chat moved between kvchat's engine and another server",
    "state_format": "the engine is of another generation, which cannot read the saved state",
    "kv_type": "the KV type changed",
    "flash_attention": "the flash attention setting changed",
    "rope": "the rope settings changed",
    "adapters": "the adapters changed",
    "arguments": "the engine's extra arguments changed",
    "server": "the server changed",
    "probe": "the server's model or settings changed",
    "exact": "exact mode was switched, or runs on another engine, device or batch size",
    "template": "the chat template changed",
    "system": "the system prompt was edited",
    "tools": "the tools changed",
    "thinking": "thinking was switched, which changes this model's prompt",
    "effort": "the reasoning effort changed, which changes this model's prompt",
    "summary": "the chat was compacted",
    "scope": "checkpoints from a bundle serve only the chat that came with them",
}


def conditions_of(engine: Engine, history: History, policy: CachePolicy) -> dict[str, str]:
    """All that the state of this prompt depends on. It holds no paths and none of the text."""
    images = {"projector": str(engine.projector_token)} if history.images else {}
    return namespace_of(engine, policy.scope, policy.exact).fingerprint | {
        **({"tools": digest_of(history.tools)} if history.tools else {}),
        **images,
        "model": engine.about.model,
        "engine": "own" if engine.is_own else "server",
        "template": digest_of(engine.template),
        "system": digest_of(history.system),
        "thinking": str(history.options.thinks if history.options.thinking_matters else None),
        "summary": policy.summary,
        "scope": policy.scope or "",
        **({"effort": history.options.template_effort} if history.options.template_effort else {}),
        **history.options.defaults.as_conditions(),
    }


def changed(before: Mapping[str, str] | None, now: Mapping[str, str]) -> str | None:
    if not before:
        return None
    if before.get("weights") != now.get("weights") and before.get("model") != now.get("model"):
        return "the chat was read by another model"
    reason = next(
        (why for name, why in _CHANGES.items() if before.get(name) != now.get(name)), None
    )
    # Only a chat that has images names a projector.
    was, is_now = before.get("projector"), now.get("projector")
    return reason or ("the image projector changed" if was and is_now and was != is_now else None)


def why_missed(
    checkpoints: SlotCheckpoints, history: History, was_live: bool, has_earlier_turns: bool
) -> str:
    """The reason for a miss in which nothing failed. Ask before the turn notes its boundaries.

    `was_live` means that the slot still held this chat's last reply. `has_earlier_turns` means
    that only the last user message, and any reply that is continued, have to be read.
    """
    cache, engine, policy = checkpoints.cache, checkpoints.engine, checkpoints.policy
    boundary = checkpoints.find_boundary(boundary_id(policy, history, history.last_question))
    if step := history.last_step:
        boundary = checkpoints.find_boundary(boundary_id(policy, history, step, BoundaryKind.STEP))
    if boundary and boundary.unsaved_for and not boundary.saved and not was_live:
        return boundary.unsaved_for
    if reason := changed(policy.conditions, conditions_of(engine, history, policy)):
        return reason
    latest = cache.boundary_index.latest_namespace(policy.owner)
    if latest and (reason := changed(latest[1].fingerprint, checkpoints.namespace.fingerprint)):
        return reason
    if cache.store.index.was_damaged:
        return "the cache's index was damaged"
    if step and policy.exact:
        return "exact mode reads a turn from its start at each step"
    if has_earlier_turns and not step:
        is_continued = history.messages[-1].role == "assistant"
        what = "a reply that is continued" if is_continued else "the message that is retried"
        return f"{what} has no checkpoint of its own"
    if was_live:
        return NOT_READ_BACK
    if policy.keep is Keep.NOTHING:
        return "a chat that stores nothing makes no checkpoints"
    if boundary and boundary.saved and reads_the_clock(engine.template):
        return "the server's template prints today's date"
    if policy.conditions and not (step or boundary) and _follows_tool_turn(history):
        return "the template rewrites a tool turn once it is over, and that had not been read yet"
    if policy.conditions is None or cache.boundary_index.tags(policy.owner):
        return "this part of the chat has no checkpoint yet"
    return "the chat's checkpoints are gone: the cache was cleared, or lost its index"


def _follows_tool_turn(history: History) -> bool:
    earlier = history.first(history.last_question)
    last_turn = earlier.messages[earlier.last_question :]
    return bool(history.tools) and any(message.calls for message in last_turn)
