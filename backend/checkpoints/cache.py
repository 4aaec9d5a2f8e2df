"""One process's access to a home's checkpoints."""

from functools import partial

from kvchat.backend.checkpoints.packer import Packer
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.checkpoints.unpacker import Unpacker
from kvchat.backend.error_log import log_unforeseen
from kvchat.backend.home import Home
from kvchat.backend.settings import CacheSettings


class Cache:
    """Owns the store, and the threads that move states into and out of it."""

    def __init__(self, home: Home, settings: CacheSettings, client: str) -> None:
        self.store = CheckpointStore(home, settings)
        self.boundary_index = self.store.boundary_index
        self.packer = Packer(self.store, partial(log_unforeseen, home))
        self.unpacker = Unpacker(self.store)
        # This process's name, which its passing files carry so that others can clear them away.
        self.client = client

    def has_checkpoints(self) -> bool:
        """Whether any state is stored here, and not only on a server."""
        query = "SELECT 1 FROM checkpoints WHERE remote_name IS NULL LIMIT 1"
        return bool(self.store.index.rows(query))

    def finish(self) -> None:
        """Wait until no state is on its way in or out."""
        self.packer.finish()
        self.unpacker.finish()
