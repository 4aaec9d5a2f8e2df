"""Which side questions (/btw) the transcript shows below the active branch."""

from kvchat.sessions.chat.records import Message
from kvchat.sessions.chat.tree import Tree, last_finished_turn


def shown_side_questions(tree: Tree, path: list[Message]) -> list[Message]:
    """The side questions asked since the branch's last message, each followed by its answer."""
    if (end := last_finished_turn(path)) is None:
        return []
    since = path[-1].created_at or 0
    asides = (each for each in tree.children(end.id) if each.role == "user" and tree.is_aside(each))
    asked = [each for each in asides if end is path[-1] or (each.created_at or 0) > since]
    return [each for question in asked for each in (question, *tree.children(question.id)[-1:])]


def is_shown_aside(tree: Tree, message: Message, leaf: Message | None) -> bool:
    """Whether it is a side question or its answer, and the user has not gone into that branch."""
    is_answer = message.role == "assistant" and message.parent_id is not None
    question = tree[message.parent_id or ""] if is_answer else message
    is_entered = leaf is not None and question.id in (leaf.id, leaf.parent_id)
    return question.role == "user" and tree.is_aside(question) and not is_entered
