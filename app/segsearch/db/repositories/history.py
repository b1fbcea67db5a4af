"""Detection of a database that has gone back in time, by point-in-time recovery or a replica's promotion.

Such a database assigns the same versions, and so the same image keys, a second time. Each transaction that
raises a collection's version therefore logs a random token. State that is kept outside the database records
the token of its version, and is valid only while the log contains that token.
"""

from sqlalchemy import bindparam, select

from segsearch.db.database import Database
from segsearch.db.repositories.collections import Collection
from segsearch.db.tables import version_tokens

_SELECT_TOKEN = select(version_tokens.c.token).where(
    version_tokens.c.collection == bindparam("collection"), version_tokens.c.version == bindparam("version")
)


class HistoryRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def is_ancestor(self, collection: Collection, version: int, token: str) -> bool:
        """Return whether `version` with `token` is a past or current state of the collection."""
        if version == collection.version:
            return token == collection.version_token
        return token == self.get_token(collection, version)

    def get_token(self, collection: Collection, version: int) -> str:
        """Return the token of the transaction that ended at `version`, or "" if there is none."""
        with self._database.connect() as connection:
            return connection.scalar(_SELECT_TOKEN, {"collection": collection.id, "version": version}) or ""
