"""A real Postgres on loopback."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.processes import Process, find_free_port, wait_until
from tests.support.programs import find_program


class Postgres(Process):
    """Context manager that runs initdb and starts the server. `create_database` returns a new URL."""

    def __init__(self, directory, user="segsearch", password=None, options=(), port=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.port = port or find_free_port()
        self._user, self._password = user, password or secrets.token_hex(8)
        self._bin_directory = find_program("initdb").resolve().parent
        # Postgres refuses to run as root, and another user may lack access to root's directories.
        self._owner = "nobody" if os.geteuid() == 0 else None
        self._working_directory = Path(
            tempfile.mkdtemp(prefix="segsearch-postgres-", dir=self._owner and "/tmp")
        )
        self.socket_directory = self._working_directory
        address_options = ["-h", "127.0.0.1", "-p", self.port, "-k", self.socket_directory]
        super().__init__(
            [self._bin_directory / "postgres", "-D", "data", *address_options, *options],
            {},
            directory / "postgres.log",
            user=self._owner,
            cwd=self._working_directory,
        )

    def __enter__(self):
        try:
            (self._working_directory / "password").write_text(self._password)
            if self._owner:
                for path in self._working_directory, self._working_directory / "password":
                    shutil.chown(path, self._owner)
            auth_options = ["--username", self._user, "--pwfile", "password", "--auth", "scram-sha-256"]
            data_options = ["data", "--no-sync", "--no-locale", "--encoding", "UTF8"]
            subprocess.run(
                [self._bin_directory / "initdb", *data_options, *auth_options],
                user=self._owner,
                cwd=self._working_directory,
                stdout=subprocess.DEVNULL,
                check=True,
            )
            self.start().wait_until(self.is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.popen:
            # Unlike SIGKILL, SIGQUIT releases the shared memory.
            self.popen.send_signal(signal.SIGQUIT)
            self.popen.wait()
        shutil.rmtree(self._working_directory)

    def get_url(self, database):
        return f"postgresql://{self._user}:{self._password}@127.0.0.1:{self.port}/{database}"

    def create_database(self, name=None, template="template1", encoding="UTF8"):
        name = name or f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.get_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template} ENCODING '{encoding}'")
        return self.get_url(name)

    def is_ready(self):
        try:
            psycopg.connect(self.get_url("postgres"), connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True

    @contextmanager
    def pause(self):
        """SIGSTOP the server and all its children until the block exits."""
        self.popen.send_signal(signal.SIGSTOP)
        processes = [server := psutil.Process(self.popen.pid), *server.children()]
        try:
            _send_signal(processes, signal.SIGSTOP)
            yield
        finally:
            _send_signal(processes, signal.SIGCONT)

    def kill(self):
        """SIGKILL the server and each child individually, since each leads its own process group."""
        children = []
        if self.popen and self.popen.poll() is None:
            self.popen.send_signal(signal.SIGSTOP)
            children = psutil.Process(self.popen.pid).children()
        _send_signal(children, signal.SIGKILL)
        # Postgres cannot restart while a child still holds the shared memory.
        wait_until(lambda: all(map(_has_exited, children)))
        super().kill()


def _send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def _has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
