"""Construction of the repositories, for processes that load no model and no index."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from segsearch.core.concurrency import PeriodicTask
from segsearch.core.types import ModelInfo
from segsearch.db.database import make_sqlite_url
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.errors import Conflict, ModelMismatch, NotFound
from segsearch.settings import Settings
from segsearch.vision.registry import DEFAULT_MODEL, get_model_info

PURGE_INTERVAL_SECONDS = 2.0


@contextmanager
def open_repositories(
    settings: Settings, *, create: bool = True, check_model: bool = True
) -> Iterator[Repositories]:
    """Open and migrate the database. If `check_model`, ensure that it uses `settings.model`."""
    requested_model = get_model_info(settings.model) if settings.model and check_model else None
    database_path = settings.data / "segsearch.db"
    if settings.database_url is None and not database_path.exists():
        if not create:
            raise NotFound(f"Directory {settings.data} contains no collection. Check --data.")
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    with closing(Repositories(settings.database_url or make_sqlite_url(database_path))) as repositories:
        collections = repositories.collections
        if not collections.list_all():
            with suppress(Conflict):  # Another process created it concurrently.
                collections.create(DEFAULT_COLLECTION, get_model_info(settings.model or DEFAULT_MODEL))
        if requested_model:
            _activate_model(repositories, requested_model)
        # Every process resumes the purge of deleted collections, including those of a killed process.
        purge_task: PeriodicTask = PeriodicTask(
            "purge deleted collections",
            lambda: collections.purge_deleted(should_stop=lambda: purge_task.is_closed),
            PURGE_INTERVAL_SECONDS,
        )
        purge_task.start()
        try:
            yield repositories
        finally:
            purge_task.close(wait=True)
        if collections.has_unfinished_delete:
            collections.purge_deleted()


def _activate_model(repositories: Repositories, model: ModelInfo) -> None:
    stored_model = repositories.collections.get(DEFAULT_COLLECTION).model
    if (stored_model.id, stored_model.name) == (model.id, model.name):
        return
    # An equal name means an earlier release of the model. Its images must stay readable until `reindex`.
    if not repositories.models.set_model_if_empty(model) and stored_model.name != model.name:
        raise ModelMismatch(
            f"The stored images were analysed with {stored_model.name}, not {model.name}. "
            f"Unset SEGSEARCH_MODEL and --model, or run `segsearch reindex --model {model.name}`."
        )
