from contextlib import closing

import pytest

from segsearch.db.database import make_sqlite_url
from segsearch.db.repositories import Repositories
from tests.support.pgbouncer import PgBouncer
from tests.support.synthetic import MODEL


@pytest.fixture(scope="session")
def pgbouncer(postgres, tmp_path_factory):
    with PgBouncer(tmp_path_factory.mktemp("pgbouncer"), postgres) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def repositories(request, tmp_path):
    """An empty default collection. Parametrise indirectly to choose among sqlite, postgres and pgbouncer."""
    url = (
        make_sqlite_url(tmp_path / "a b%20?.db")
        if request.param == "sqlite"
        else request.getfixturevalue(request.param).create_database()
    )
    with closing(Repositories(url)) as repositories:
        repositories.collections.create("default", MODEL)
        yield repositories
