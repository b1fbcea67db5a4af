"""Postgres deployments: poolers, tunnels, restarts and misconfigured databases."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psycopg
import pytest

from segsearch.db.database import Database
from segsearch.db.repositories import Repositories
from segsearch.errors import SegsearchError
from tests.support.synthetic import insert_analyses, make_analysis


@pytest.mark.parametrize("repositories", ["pgbouncer"], indirect=True)
def test_clients_share_pooled_sessions_without_leaving_state(repositories):
    def add_images(prefix):
        with closing(Repositories(repositories.database.url)) as client:
            for index in range(10):  # psycopg would prepare a statement at its sixth use.
                insert_analyses(client, {f"{prefix}{index}": make_analysis(np.random.default_rng(index))})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add_images, "abc"))

    assert repositories.collections.get("default").version == 30
    with repositories.database.connect() as connection:
        assert not connection.exec_driver_sql("SELECT name FROM pg_prepared_statements").all()
        assert connection.exec_driver_sql("SHOW lock_timeout").scalar() == "0"


@pytest.mark.parametrize(
    ("repositories", "expected"),
    [("sqlite", True), ("postgres", True), ("pgbouncer", False)],
    indirect=["repositories"],
)
def test_is_local_is_false_through_loopback_proxy(repositories, expected):
    assert repositories.database.is_local() is expected


def test_is_local_is_true_through_unix_socket(postgres):
    with closing(Database(f"{postgres.create_database()}?host={postgres.socket_directory}")) as database:
        assert database.is_local()


@pytest.mark.parametrize("repositories", ["postgres"], indirect=True)
def test_connection_closed_by_server_is_replaced(repositories):
    with repositories.database.connect() as connection:
        process_id = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
    with psycopg.connect(repositories.database.url) as connection:
        connection.execute("SELECT pg_terminate_backend(%s, 30000)", [process_id])
    assert repositories.collections.get("default")


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_database_not_in_utf8_is_rejected(postgres, encoding):
    with pytest.raises(SegsearchError, match="ENCODING 'UTF8'"):
        Database(postgres.create_database(template="template0", encoding=encoding))


@pytest.mark.parametrize("privilege", ["create", "usage"])
def test_missing_schema_privilege_names_grant(postgres, privilege):
    name = f"without_{privilege}"
    with psycopg.connect(postgres.create_database(name), autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'secret'")
        connection.execute(f"REVOKE {privilege} ON SCHEMA public FROM PUBLIC")
        url = f"postgresql://{name}:secret@127.0.0.1:{postgres.port}/{name}"
        with pytest.raises(SegsearchError, match="GRANT USAGE, CREATE ON SCHEMA public"):
            Database(url)
        connection.execute(f"GRANT USAGE, CREATE ON SCHEMA public TO {name}")
    Database(url).close()
