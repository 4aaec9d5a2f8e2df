"""Finding the head with which a model drafts several tokens at once (multi-token prediction)."""

from pathlib import Path

from kvchat.backend.events import Notice, Report
from kvchat.backend.home import Home
from kvchat.backend.models.catalogue import entry_like
from kvchat.backend.models.companions import MTP_HEAD, beside
from kvchat.backend.models.resolve import fetch_missing


def find_mtp_head(home: Home, model: Path, report: Report) -> Path | None:
    """The head of a model that has none inside, downloaded if need be. Says so if there is none."""
    if not beside(model, MTP_HEAD):
        fetch_missing(home, model, MTP_HEAD, report)
    if heads := beside(model, MTP_HEAD):
        return heads[0]
    advice = 'Put its `mtp-….gguf` beside it, or set `speculation = "ngram"`.'
    if (entry := entry_like(model.stem)) and entry.with_mtp_head:
        advice = f"The same model with a head is `--model {entry.with_mtp_head}`."
    report(Notice(f"{model.name} has no MTP head, so it runs without speculation. {advice}"))
    return None
