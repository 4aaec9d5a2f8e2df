"""What becomes of a history's images on an engine that cannot see them."""

import re
from dataclasses import replace

from kvchat.backend.engine.handle import Engine
from kvchat.backend.errors import ModelError, RequestRefused
from kvchat.backend.events import Notice
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.image_parts import without_images
from kvchat.backend.replies.request import Request

NOT_SAVED = "this engine cannot save a chat that has images"
_ABOUT_IMAGES = re.compile("image|vision|multi-?modal", re.IGNORECASE)


def as_seen(engine: Engine, history: History) -> History:
    return history if engine.may_see or not history.images else without_images(history)


def can_keep_states(engine: Engine, images: bool) -> bool:
    sees_images = engine.vision is not None and images
    return engine.pool is not None and not (sees_images and not engine.projector_token)


def asks_about_image(history: History) -> bool:
    return any(each.images for each in history.messages[-1:] if each.role == "user")


def check_images(engine: Engine, request: Request) -> Request:
    """Refuses a question about an image that the model cannot see. Older ones become notes."""
    if engine.may_see or not request.history.images:
        return request
    if asks_about_image(request.history):
        next_step = (
            "Name one with --mmproj, choose a model that sees, or send the message without it."
        )
        if not engine.is_own:
            next_step = (
                "Choose a model that sees (llama-server needs --mmproj), or send the message "
                "without the image."
            )
        raise ModelError(f"{engine.about.model} cannot see images: it has no projector.", next_step)
    return _leave_images_out(engine, request)


def after_refusal(engine: Engine, request: Request, error: RequestRefused) -> Request:
    """What to ask instead of a server that refused a request, perhaps for its images."""
    if not (request.history.images and _ABOUT_IMAGES.search(error.problem)):
        raise error
    if asks_about_image(request.history):
        next_step = "Choose a model that sees, or send the message without the image."
        raise RequestRefused(error.status, error.problem, next_step) from error
    return _leave_images_out(engine, request)


def _leave_images_out(engine: Engine, request: Request) -> Request:
    request.report(Notice(f"{engine.about.model} cannot see the chat's images: they are left out."))
    return replace(request, history=without_images(request.history))
