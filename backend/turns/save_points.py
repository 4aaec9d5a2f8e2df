"""Where a history's states are saved, besides the boundaries of its user messages."""

from collections.abc import Iterator

from kvchat.backend.checkpoints.records import BoundaryKind
from kvchat.backend.prompt.boundaries import Boundary
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.plan import LONG_MESSAGE, retry_points
from kvchat.backend.tokens import NEGLIGIBLE, Tokens, starts_with
from kvchat.backend.turns.jobs import Job, ReadAhead, SaveTurn


def destination(renderer: PromptRenderer, job: Job) -> Boundary:
    """The furthest state that the next request is sure to begin with."""
    history, count = job.history, len(job.history.messages)
    if isinstance(job, SaveTurn) and history.last_step and not history.messages[-1].interrupted:
        if not history.policy.exact:
            step = history.boundary_id(count, BoundaryKind.STEP, latest=True)
            return Boundary(step, renderer.step_boundary(history))
        count = history.last_question
    awaits_reply = count > 0 and history.messages[-1].role == "user"
    if awaits_reply and job.at_leaf and not isinstance(job, ReadAhead):
        if not history.policy.exact:
            retry = history.boundary_id(count, BoundaryKind.RETRY, latest=True)
            return Boundary(retry, renderer.tokens(history)[:-1])
        count -= 1
    boundary_id = history.boundary_id(count, latest=job.at_leaf)
    return Boundary(boundary_id, renderer.boundary(history.first(count)))


def last_reply_points(
    checkpoints: SlotCheckpoints, history: History, question_start: int, end: Tokens
) -> Iterator[Boundary]:
    """The states for retrying and continuing the last reply, on the way to its `end`."""
    renderer = PromptRenderer(checkpoints.engine, checkpoints.image_prompts)
    count = len(history.messages)
    if history.policy.exact or [each.role for each in history.messages[-2:]] != [
        "user",
        "assistant",
    ]:
        return
    can_cut_back = checkpoints.namespace.can_cut_back
    prompt = None if can_cut_back else renderer.tokens(history.first(count - 1))
    if prompt and len(prompt) - question_start > LONG_MESSAGE:
        slides = checkpoints.engine.about.family not in ("hybrid", "recurrent")
        if history.last_step:
            # The template may rewrite this whole turn at its end, but not the message.
            end = renderer.boundary(history)
        *earlier, last = retry_points(prompt, end, slides)
        if earlier and earlier[0] > question_start + NEGLIGIBLE:
            base = history.boundary_id(count - 1, BoundaryKind.RETRY_BASE)
            yield Boundary(base, prompt[: earlier[0]])
        yield Boundary(history.boundary_id(count - 1, BoundaryKind.RETRY), prompt[:last])
    if history.messages[-1].interrupted and not history.last_step:
        tokens = renderer.tokens(history)[:-1]
        if not (can_cut_back and starts_with(end, tokens)):
            yield Boundary(history.boundary_id(count, BoundaryKind.CONTINUE), tokens)
