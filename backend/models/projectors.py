"""Finding the file that lets a model see: its image projector, which llama.cpp calls mmproj."""

from pathlib import Path

from kvchat.backend.errors import ModelError
from kvchat.backend.models import search_paths
from kvchat.backend.models.companions import PROJECTOR, beside
from kvchat.backend.models.gguf_reader import read_gguf


def projectors_beside(model: Path) -> list[Path]:
    """The projectors that lie with a model and are named for it, best first."""
    if ollama := search_paths.ollama_projector(model):
        return [ollama]
    return beside(model, PROJECTOR)


def check_projector(projector: Path, model: Path) -> None:
    """Raises ModelError unless it fits: an engine given one that does not fails to start."""
    next_step = "Name the model's own projector with --mmproj."
    if not search_paths.is_file(projector):
        raise ModelError(f"The projector {projector} does not exist.", next_step)
    facts = read_gguf(projector).metadata
    if not facts.get("clip.has_vision_encoder"):
        raise ModelError(f"{projector.name} is not an image projector.", next_step)
    own = read_gguf(model).metadata
    width = own.get(f"{own.get('general.architecture')}.embedding_length")
    # Older converters wrote the encoder's own width here, and named no type of model.
    made_for = facts.get("clip.vision.projection_dim") if "general.type" in facts else None
    if made_for and made_for != width:
        raise ModelError(
            f"{projector.name} is for a model of width {made_for}, and {model.name} has {width}.",
            next_step,
        )
