"""Each collection's latest tree, and the parameters for building the next one."""

import secrets
from dataclasses import asdict, replace

from sqlalchemy import delete, insert, select

from segsearch.core import serialisation
from segsearch.db.database import Database
from segsearch.db.repositories.collections import Collection, match_model, update_collection
from segsearch.db.tables import collections, trees
from segsearch.tree.types import Tree, TreeParameters


def assign_new_tree_id(collection: Collection) -> Collection:
    return replace(collection, tree=secrets.token_hex(8))


class TreeRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, collection: Collection) -> Tree | None:
        """Return the tree with id `collection.tree`, or None if a newer tree has replaced it."""
        with self._database.connect() as connection:
            data = connection.scalar(
                select(trees.c.tree).where(match_model(trees, collection), trees.c.id == collection.tree)
            )
        return None if data is None else serialisation.decode(data, Tree)

    def get_latest_id(self, collection: Collection) -> str | None:
        """Return the id of the tree for `collection.model`, even if that tree is not active yet."""
        with self._database.connect() as connection:
            tree_id: str | None = connection.scalar(select(trees.c.id).where(match_model(trees, collection)))
        return tree_id

    def list_ids(self) -> list[tuple[str, str]]:
        """Return the collection id and tree id of every stored tree."""
        with self._database.connect() as connection:
            return list(connection.execute(select(trees.c.collection, trees.c.id)))

    def put(self, collection: Collection, tree: Tree) -> None:
        """Store `tree` under the id that `assign_new_tree_id` set on `collection`."""
        row = {"collection": collection.id, "model": collection.model.id, "id": collection.tree}
        with self._database.begin_write(collection.id) as connection:
            connection.execute(
                select(collections.c.id).where(collections.c.id == collection.id).with_for_update()
            )
            connection.execute(delete(trees).where(match_model(trees, collection)))
            connection.execute(insert(trees).values(**row, tree=serialisation.encode(tree)))

    def get_parameters(self, collection: Collection) -> TreeParameters:
        with self._database.connect() as connection:
            overrides = connection.scalar(
                select(collections.c.shape).where(collections.c.id == collection.id)
            )
        return TreeParameters(**overrides or {})

    def set_parameters(self, collection: Collection, parameters: TreeParameters) -> None:
        defaults = asdict(TreeParameters())
        overrides = {name: value for name, value in asdict(parameters).items() if value != defaults[name]}
        with self._database.begin_write(collection.id) as connection:
            update_collection(connection, collection, shape=overrides)
