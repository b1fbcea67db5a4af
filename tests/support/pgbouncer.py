"""A real PgBouncer in transaction mode, on loopback."""

import os
import socket
from urllib.parse import urlsplit

from tests.support.processes import Process, find_free_port
from tests.support.programs import find_program


class PgBouncer(Process):
    """Context manager that pools every database of `postgres`. `create_database` returns a pooled URL."""

    def __init__(self, directory, postgres):
        self.port, self._postgres = find_free_port(), postgres
        url = urlsplit(postgres.get_url("postgres"))
        (directory / "pgbouncer.ini").write_text(
            "[databases]\n"
            f"* = host=127.0.0.1 port={postgres.port} user={url.username} password={url.password}\n"
            "[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_idle_timeout = 2\n"
        )
        # PgBouncer refuses to run as root, and drops the privilege after it has read its configuration.
        user_options = ["--user", "nobody"] if os.geteuid() == 0 else []
        command = [find_program("pgbouncer"), *user_options, directory / "pgbouncer.ini"]
        super().__init__(command, {}, directory / "pgbouncer.log")

    def __enter__(self):
        self.start().wait_until(self._is_listening)
        return self

    def __exit__(self, *_):
        self.kill()

    def create_database(self):
        return self._postgres.create_database().replace(f":{self._postgres.port}/", f":{self.port}/")

    def _is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0
