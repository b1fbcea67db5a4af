"""Stored image signatures, and each collection's selected signature features."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Select, bindparam, delete, func, insert, select, update

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, RegionVectors, group_regions_by_concept
from segsearch.core.search_methods import RERANK_SIGNATURE, SIGNATURES, Features
from segsearch.core.types import Vector
from segsearch.core.vectors import Keys
from segsearch.db.database import Database
from segsearch.db.repositories.analyses import build_signature_rows
from segsearch.db.repositories.collections import (
    Collection,
    iter_version_ranges,
    lock_collection,
    select_keys_missing_from,
)
from segsearch.db.tables import collections, feature_choices, images, signatures

_VERSION_BATCH_SIZE = 10_000


@dataclass(frozen=True)
class SignatureBackfillState:
    """A collection's non-default features, and the progress of their backfill."""

    features: Features
    token: str
    """Regenerated whenever the features change."""
    backfilled_version: int
    """All images up to this version have their signatures."""
    is_active: bool
    """Whether the backfill has caught up at least once. Until then, searches use the default signatures."""

    def get_signature_name(self, method: str) -> str:
        """Return the stored name of the `method` signature. `token` separates different feature settings."""
        return f"{method} {self.token}" if method in self.features.non_default_methods else method


_SELECT_STATE = select(*feature_choices.c["detector", "descriptor", "token", "filled", "serves"]).where(
    feature_choices.c.collection == bindparam("collection")
)
_SELECT_BY_NAME = select(*signatures.c["key", "vector"]).where(
    *(signatures.c[column] == bindparam(column) for column in ("collection", "model", "name"))
)
_SELECT_BY_RANGE = _SELECT_BY_NAME.where(
    signatures.c.key > bindparam("after"), signatures.c.key <= bindparam("until")
)
_SELECT_BY_KEYS = _SELECT_BY_NAME.where(signatures.c.key.in_(bindparam("keys", expanding=True)))


def _select_pending(collection: Collection, state: SignatureBackfillState) -> Select[*tuple[Any, ...]]:
    name = state.get_signature_name(state.features.non_default_methods[0])
    keys = select_keys_missing_from(signatures, collection, collection.model, signatures.c.name == name)
    return keys.where(images.c.key.between(state.backfilled_version + 1, collection.version))


class SignatureRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, collection: Collection, name: str, key: int) -> NDArray[np.int8] | None:
        parameters = _build_parameters(collection, name, after=key - 1, until=key)
        with self._database.connect() as connection:
            row = connection.execute(_SELECT_BY_RANGE, parameters).first()
        return np.frombuffer(row.vector, np.int8) if row else None

    def get_rerank_signatures(self, collection: Collection, keys: Keys) -> NDArray[np.int8]:
        """Return one row per key. A just-deleted image gets a zero vector."""
        parameters = _build_parameters(collection, RERANK_SIGNATURE, keys=keys.tolist())
        with self._database.connect() as connection:
            vectors: dict[int, bytes] = dict(connection.execute(_SELECT_BY_KEYS, parameters).all())
        zero_vector = bytes(1 + len(collection.model.concepts))
        data = b"".join(vectors.get(key, zero_vector) for key in keys.tolist())
        return np.frombuffer(data, np.int8).reshape(len(keys), -1)

    def get_added_signatures(
        self, collection: Collection, name: str, after_version: int
    ) -> dict[str, RegionVectors]:
        """Return the signatures added after `after_version`, as regions under `WHOLE_IMAGE_KEY`."""
        ranges = iter_version_ranges(after_version, collection.version, _VERSION_BATCH_SIZE)
        batches = (_build_parameters(collection, name, after=start, until=end) for start, end in ranges)
        with self._database.connect() as connection:
            return group_regions_by_concept(
                (WHOLE_IMAGE_KEY, key, 0, 1.0, False, vector)
                for parameters in batches
                for key, vector in connection.execute(_SELECT_BY_RANGE, parameters).all()
            )

    def get_backfill_state(self, collection: Collection) -> SignatureBackfillState | None:
        with self._database.connect() as connection:
            row = connection.execute(_SELECT_STATE, {"collection": collection.id}).first()
        return SignatureBackfillState(Features(*row[:2]), *row[2:]) if row else None

    def list_incomplete_backfills(self) -> list[str]:
        """Return the names of the collections whose backfill is not known to be complete."""
        is_incomplete = (feature_choices.c.filled < collections.c.version) | ~feature_choices.c.serves
        statement = select(collections.c.name).join(feature_choices).where(is_incomplete)
        with self._database.connect() as connection:
            return list(connection.scalars(statement))

    def set_features(self, collection: Collection, features: Features) -> None:
        """Set the collection's features, and delete the signatures of the previous non-default ones."""
        with self._database.begin_write(collection.id) as connection:
            version = lock_collection(connection, collection)
            connection.execute(delete(feature_choices).where(feature_choices.c.collection == collection.id))
            is_non_default = (signatures.c.collection == collection.id) & signatures.c.name.not_in(SIGNATURES)
            connection.execute(delete(signatures).where(is_non_default))
            if features.non_default_methods:
                row = {"detector": features.detector, "descriptor": features.descriptor}
                progress = {"token": secrets.token_hex(4), "filled": 0, "serves": version == 0}
                connection.execute(insert(feature_choices), {"collection": collection.id, **row, **progress})

    def list_pending_keys(
        self, collection: Collection, state: SignatureBackfillState, limit: int
    ) -> list[int]:
        """Return the lowest `limit` keys that lack the signatures of `state`."""
        statement = _select_pending(collection, state).order_by(images.c.key).limit(limit)
        with self._database.connect() as connection:
            return list(connection.scalars(statement))

    def count_pending_images(self, collection: Collection, state: SignatureBackfillState) -> int:
        with self._database.connect() as connection:
            statement = select(func.count()).select_from(_select_pending(collection, state).subquery())
            return connection.execute(statement).scalar_one()

    def store_backfill_batch(
        self,
        collection: Collection,
        state: SignatureBackfillState,
        by_key: Mapping[int, Mapping[str, Vector]],
        until_version: int,
    ) -> None:
        """Store the pending signatures up to `until_version`, unless the features have changed."""
        is_active = feature_choices.c.serves | (until_version == collection.version)
        with self._database.begin_write(collection.id) as connection:
            lock_collection(connection, collection)
            advance = update(feature_choices).where(
                feature_choices.c.collection == collection.id,
                feature_choices.c.token == state.token,
                feature_choices.c.filled <= until_version,
            )
            if connection.execute(advance.values(filled=until_version, serves=is_active)).rowcount:
                pending = _select_pending(collection, state).where(images.c.key.in_(by_key))
                for key in connection.scalars(pending).all():
                    key_columns = {"collection": collection.id, "key": key, "model": collection.model.id}
                    connection.execute(insert(signatures), build_signature_rows(key_columns, by_key[key]))


def _build_parameters(collection: Collection, name: str, **parameters: object) -> dict[str, object]:
    return {"collection": collection.id, "model": collection.model.id, "name": name, **parameters}
