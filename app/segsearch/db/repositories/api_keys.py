"""API keys. Only SHA-256 hashes are stored: a key has enough entropy not to need a slow hash."""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import Literal, get_args

from sqlalchemy import bindparam, insert, select, update

from segsearch.db.database import Database
from segsearch.db.tables import api_keys
from segsearch.errors import NotFound

Scope = Literal["read", "write", "admin"]


@dataclass(frozen=True)
class ApiKey:
    id: str
    scope: Scope
    collection: str | None
    """None grants access to all collections."""
    rate_limit: int
    """Maximum requests per minute."""
    sha256: str = field(repr=False)
    revoked: bool = False

    def has_scope(self, scope: Scope) -> bool:
        return get_args(Scope).index(self.scope) >= get_args(Scope).index(scope)


_SELECT_ALL = select(*api_keys.c["id", "scope", "collection", "rate_limit", "sha256", "revoked"])
_SELECT_ANY = select(api_keys.c.id).limit(1)
_SELECT_VALID_BY_HASH = _SELECT_ALL.where(api_keys.c.sha256 == bindparam("sha256"), ~api_keys.c.revoked)
_SELECT_VALID_BY_ID = _SELECT_ALL.where(api_keys.c.id == bindparam("id"), ~api_keys.c.revoked)


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class ApiKeyRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, scope: Scope, collection: str | None, rate_limit: int) -> str:
        """Create a key and return its secret, `seg_ID_RANDOM`, which cannot be retrieved later."""
        key_id = secrets.token_hex(4)
        secret = f"seg_{key_id}_{secrets.token_hex(24)}"
        row = {"id": key_id, "scope": scope, "collection": collection, "rate_limit": rate_limit}
        with self._database.begin_write() as connection:
            connection.execute(insert(api_keys).values(**row, sha256=_hash_secret(secret), revoked=False))
        return secret

    def list_all(self) -> list[ApiKey]:
        with self._database.connect() as connection:
            return [ApiKey(*row) for row in connection.execute(_SELECT_ALL.order_by(api_keys.c.id))]

    def has_keys(self) -> bool:
        """Return whether any key exists, including revoked keys."""
        with self._database.connect() as connection:
            return connection.scalar(_SELECT_ANY) is not None

    def find_by_secret(self, secret: str) -> ApiKey | None:
        with self._database.connect() as connection:
            row = connection.execute(_SELECT_VALID_BY_HASH, {"sha256": _hash_secret(secret)}).first()
        return ApiKey(*row) if row else None

    def find_by_id(self, key_id: str) -> ApiKey | None:
        with self._database.connect() as connection:
            row = connection.execute(_SELECT_VALID_BY_ID, {"id": key_id}).first()
        return ApiKey(*row) if row else None

    def revoke(self, id_or_secret: str) -> None:
        condition = (api_keys.c.id == id_or_secret) | (api_keys.c.sha256 == _hash_secret(id_or_secret))
        with self._database.begin_write() as connection:
            if not connection.execute(update(api_keys).where(condition).values(revoked=True)).rowcount:
                raise NotFound("No API key has that id or secret. `segsearch keys list` shows the ids.")
