"""A real Redis on loopback."""

import redis

from tests.support.processes import Process, find_free_port
from tests.support.programs import find_program


class Redis(Process):
    """Context manager that starts Redis without persistence, so it is empty after every start."""

    def __init__(self, directory, command=None, password="", port=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.port = port or find_free_port()
        self.url = f"redis://:{password}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2, retry=None)
        options = ["--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        command = command or [find_program("redis-server"), *options]
        super().__init__(command, {}, directory / "redis.log", cwd=directory)

    def __enter__(self):
        try:
            self.start().wait_until(self.is_ready)
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()

    def is_ready(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
