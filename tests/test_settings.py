from segsearch.settings import Settings


def test_repr_contains_no_secret():
    urls = dict.fromkeys(
        ("database_url", "redis_url", "cluster_url", "search_url", "url"), "x://a:secret@host"
    )
    tokens = dict.fromkeys(("database_password", "redis_password", "api_key", "service_token"), "secret")
    settings = Settings(**urls, **tokens)
    assert "secret" not in repr(settings) + str(settings)
