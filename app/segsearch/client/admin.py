"""Operations that need direct access to the database: API keys, backups, tuning and reindexing."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from segsearch.bootstrap.database import open_repositories
from segsearch.db.backup import create_backup, restore_backup
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.api_keys import ApiKey, Scope
from segsearch.errors import Conflict, InvalidRequest
from segsearch.schemas.collections import DEFAULT_RATE_LIMIT
from segsearch.settings import Settings

if TYPE_CHECKING:
    from segsearch.tree.tuning import TuningResult


class DatabaseAdmin:
    """Every operation is safe while a service is running."""

    def __init__(self, settings: Settings) -> None:
        if settings.url and not settings.database_url:
            raise InvalidRequest(
                "This operation needs the database, not a service URL. Use --data or SEGSEARCH_DATABASE_URL."
            )
        self._settings = settings

    def create_key(
        self, scope: Scope, collection: str | None = None, rate_limit: int = DEFAULT_RATE_LIMIT
    ) -> str:
        """Create an API key, optionally restricted to `collection`. Only its hash is stored."""
        if scope not in ("read", "write", "admin"):
            raise InvalidRequest(f"scope must be read, write or admin, not {scope!r}.")
        with self._open_repositories() as repositories:
            name = None if collection is None else repositories.collections.get(collection).name
            return repositories.api_keys.create(scope, name, rate_limit)

    def list_keys(self) -> list[ApiKey]:
        with self._open_repositories() as repositories:
            return repositories.api_keys.list_all()

    def revoke_key(self, key_or_id: str) -> None:
        with self._open_repositories() as repositories:
            repositories.api_keys.revoke(key_or_id)

    def create_backup(self, file: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a consistent snapshot of all collections and API keys to `file`."""
        if Path(file).exists() and not overwrite:
            raise Conflict(f"{file} exists. Use another name, or pass --force (overwrite=True).")
        with self._open_repositories(create=False) as repositories:
            create_backup(repositories.database, Path(file))

    def restore_backup(self, file: str | PathLike[str]) -> int:
        """Restore `file` into a database that has no images, and return the number of images."""
        if not Path(file).is_file():
            raise InvalidRequest(f"{file} is not a file.")
        with self._open_repositories() as repositories:
            restore_backup(repositories.database, Path(file))
            return sum(map(repositories.images.count_images, repositories.collections.list_all()))

    def tune_tree(self) -> TuningResult:
        """Select the parameters of the collection's future trees by cross-validation."""
        from segsearch.index.builder import tune_tree_parameters

        with self._open_repositories() as repositories:
            return tune_tree_parameters(repositories, repositories.collections.get(self._settings.collection))

    def reindex(self, model: str, report_progress: Callable[[int, int], object] = lambda *_: None) -> None:
        """Move every collection to `model`. `report_progress` gets the completed and total image counts."""
        from segsearch.bootstrap.embedded import create_local_inference, open_index_store
        from segsearch.services.reindex import Reindexer
        from segsearch.vision.registry import get_model_info

        settings, model_info = self._settings.model_copy(update={"model": None}), get_model_info(model)
        inference = create_local_inference(settings)
        inference.get_model(model_info)
        with (
            open_repositories(settings, create=False) as repositories,
            open_index_store(settings, repositories) as index_store,
        ):
            reindexer = Reindexer(repositories, inference, index_store.build_index, model_info, settings)
            total = reindexer.count_pending_images()
            for completed in accumulate(reindexer.run(), initial=0):
                report_progress(completed, total)

    def _open_repositories(self, *, create: bool = True) -> AbstractContextManager[Repositories]:
        return open_repositories(self._settings, create=create, check_model=False)
