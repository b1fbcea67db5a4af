import pytest
from redis.connection import parse_url
from sqlalchemy import make_url

from segsearch.cli.options import load_settings


@pytest.mark.parametrize("password", ["plain", "p@ss:w/rd?#% é"])
def test_passwords_from_secret_files_are_inserted_into_urls(tmp_path, monkeypatch, password):
    for name in "database_password", "redis_password", "service_token":
        (tmp_path / f"segsearch_{name}").write_text(f"{password}\n")
    monkeypatch.setenv("SEGSEARCH_SECRETS", str(tmp_path))
    monkeypatch.setenv("SEGSEARCH_DATABASE_URL", "postgresql://me@db:5432/images?sslmode=require")
    monkeypatch.setenv("SEGSEARCH_REDIS_URL", "redis://[::1]:6379/2")

    loaded_settings = load_settings()
    expected = make_url("postgresql://me@db:5432/images?sslmode=require").set(password=password)
    assert make_url(loaded_settings.database_url) == expected
    assert parse_url(loaded_settings.redis_url) == {
        "host": "::1",
        "port": 6379,
        "db": 2,
        "password": password,
    }
    assert loaded_settings.service_token == password
