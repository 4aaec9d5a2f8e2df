"""A chat's checkpoints inside a zip file, each chunk once, for another machine to use."""

import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.chunks import (
    Cut,
    Piece,
    checksum,
    digest,
    from_runs,
    pieces_at,
    to_runs,
)
from kvchat.backend.checkpoints.records import (
    DAMAGED,
    EVICTED,
    BoundaryId,
    BoundaryKind,
    CacheError,
    CacheNamespace,
)
from kvchat.backend.checkpoints.schema import TAG_SUFFIXES, split_suffixed_tag
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.events import Report, Status
from kvchat.backend.tokens import Tokens, as_tokens

# Describes a bundle's states. It is JSON from a file, so nothing in it is trusted.
StatesManifest: TypeAlias = dict[str, Any]
CHUNKS_MEMBER = "chunks.bin"
# What a damaged zip, or damaged JSON inside it, can raise.
UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
)
_LARGEST_CHUNK = 2**24
_MOST_TOKENS = 2**24
_LOCAL_HEADER = struct.Struct("<26xHH")
_STATES = """
SELECT c.id, m.context, m.tag, m.kind, m.latest
FROM marks m JOIN checkpoints c USING (key, digest)
WHERE m.owner = ? AND m.key = ? AND c.ready AND c.remote_name IS NULL
AND m.kind NOT IN ('PROGRESS', 'DIVERGENCE')
AND m.context = (SELECT context FROM marks WHERE owner = m.owner AND latest)
ORDER BY c.length
"""
_BAD_CHECKSUM = "a checksum failed, so the bundle was damaged on its way"


def write_states(
    store: CheckpointStore, owner: str, tags: Collection[str], bundle: zipfile.ZipFile
) -> StatesManifest:
    """Add the owner's states with these tags to the zip, and return what describes them."""
    if (latest := store.boundary_index.latest_namespace(owner)) is None:
        raise CacheError("the chat has no checkpoints")
    key, namespace = latest
    with store.writing():
        with store.index.transaction(write=False) as db:
            places: dict[int, list[list[Any]]] = {}
            for checkpoint, context, tag, kind, is_latest in db.execute(_STATES, (owner, key)):
                if tag in tags:
                    suffixed_tag = tag + TAG_SUFFIXES[BoundaryKind[kind]]
                    places.setdefault(checkpoint, []).append([context, suffixed_tag, is_latest])
            ids = {checkpoint: ledger.chunk_ids(db, checkpoint) for checkpoint in places}
            tokens = {checkpoint: ledger.tokens_of(db, checkpoint) for checkpoint in places}
            chunks = ledger.chunks_by_id(db, (each for own in ids.values() for each in own))
        with bundle.open(CHUNKS_MEMBER, "w", force_zip64=True) as member:
            lost = set()
            for chunk, data in store.packs.read_checked(chunks.values()):
                if data is None:
                    lost.add(chunk.id)
                else:
                    member.write(data)
            if lost:
                with store.index.transaction() as db:
                    ledger.drop_users_of(db, lost)
                raise CacheError(DAMAGED)
    number = {chunk: position for position, chunk in enumerate(chunks)}
    states = []
    for position, checkpoint in enumerate(places):
        bundle.writestr(f"tokens/{position}", tokens[checkpoint].tobytes(), zipfile.ZIP_DEFLATED)
        digests = (chunks[each].digest for each in ids[checkpoint])
        states.append(
            {
                "places": places[checkpoint],
                "chunks": to_runs(number[each] for each in ids[checkpoint]),
                "checksum": checksum(namespace.key, tokens[checkpoint], digests).hex(),
            }
        )
    return {
        "fingerprint": namespace.fingerprint,
        "can_cut_back": namespace.can_cut_back,
        "chunk_lengths": [chunk.length for chunk in chunks.values()],
        "states": states,
    }


def read_states(
    store: CheckpointStore,
    path: Path,
    manifest: StatesManifest,
    owner: str,
    scope: str,
    report: Report,
) -> int:
    """Verify every state, then store them under `scope`. Raises CacheError, saying why."""
    try:
        namespace = CacheNamespace(
            dict(manifest["fingerprint"]), can_cut_back=bool(manifest["can_cut_back"])
        )
        with zipfile.ZipFile(path) as bundle, path.open("rb") as file:
            cuts = _cuts(path, bundle, manifest["chunk_lengths"], report)
            for _ in _states(bundle, manifest, namespace, cuts):
                pass
            states = _states(bundle, manifest, namespace, cuts)
            for done, (tokens, own, places) in enumerate(states):
                report(Status(f"storing checkpoint {done + 1} of {len(manifest['states'])}"))
                _store(
                    store,
                    replace(namespace, scope=scope),
                    owner,
                    places,
                    tokens,
                    pieces_at(file, own),
                )
        return len(manifest["states"])
    except (*UNREADABLE, OSError, struct.error) as error:
        raise CacheError(_BAD_CHECKSUM) from error


def _store(
    store: CheckpointStore,
    namespace: CacheNamespace,
    owner: str,
    places: list[Any],
    tokens: Tokens,
    pieces: list[Piece],
) -> None:
    first, *others = (
        BoundaryId(owner, str(context), *split_suffixed_tag(str(tag)), latest=bool(latest))
        for context, tag, latest in places
    )
    try:
        store.add(namespace, first, tokens, pieces)
    except CacheError as error:
        # A small budget may thin the bundle, as long as the chat can go on from its end.
        if error.problem != EVICTED or first.latest:
            raise
    for boundary_id in others:
        store.boundary_index.put(namespace, boundary_id, tokens)


def _cuts(path: Path, bundle: zipfile.ZipFile, lengths: list[int], report: Report) -> list[Cut]:
    """The chunks where they lie in the zip itself, so that nothing is ever extracted."""
    member = bundle.getinfo(CHUNKS_MEMBER)
    if member.compress_type != zipfile.ZIP_STORED or sum(lengths) != member.file_size:
        raise ValueError("the chunks are not as they were written")
    cuts = []
    with path.open("rb") as file:
        file.seek(member.header_offset)
        start = file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
        for length in lengths:
            if not 0 < length <= _LARGEST_CHUNK or len(data := file.read(length)) < length:
                raise ValueError("a chunk is cut short")
            cuts.append(Cut(digest(data), file.tell() - length, length))
            if len(cuts) % 1024 == 0:
                report(Status("checking the checkpoints", file.tell() - start, member.file_size))
    return cuts


def _states(
    bundle: zipfile.ZipFile,
    manifest: StatesManifest,
    namespace: CacheNamespace,
    cuts: list[Cut],
) -> Iterator[tuple[Tokens, list[Cut], list[Any]]]:
    for position, state in enumerate(manifest["states"]):
        if sum(abs(last - first) for first, last in state["chunks"]) > ledger.MOST_CHUNKS:
            raise ValueError("a state is too large")
        with bundle.open(f"tokens/{position}") as member:
            tokens = as_tokens(member.read(4 * _MOST_TOKENS))
        own = [cuts[number] for number in from_runs(state["chunks"])]
        if checksum(namespace.key, tokens, (cut.digest for cut in own)).hex() != state["checksum"]:
            raise CacheError(_BAD_CHECKSUM)
        yield tokens, own, state["places"]
