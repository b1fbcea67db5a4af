"""Real segsearch processes on loopback, for tests and benchmarks."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

SEGSEARCH = str(Path(sys.executable).with_name("segsearch"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def build_environment(variables):
    """Return `os.environ` without the user's SEGSEARCH_* variables, plus `variables`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SEGSEARCH_")}
    return inherited | {name: str(value) for name, value in variables.items()}


def run_segsearch(*arguments, variables=None, check=True):
    """Run a segsearch command to completion. Fail on a traceback, or on a non-zero exit if `check`."""
    command = [SEGSEARCH, *map(str, arguments)]
    result = subprocess.run(
        command, env=build_environment(variables or {}), capture_output=True, text=True, timeout=900
    )
    assert not check or result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def wait_until(condition, timeout=120, poll_interval=0.05):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {timeout} s"
        time.sleep(poll_interval)
    return result


def is_ready(url):
    try:
        # `verify=False` skips loading CA certificates, which would take CPU from the starting server.
        return httpx.get(f"{url}/readyz", verify=False).status_code == 200
    except httpx.TransportError:
        return False


class Process:
    """A subprocess that can be stopped, killed with its process group, and restarted."""

    def __init__(self, command, variables, log, **popen_options):
        self.command, self.variables, self.log, self._popen_options = (
            command,
            variables,
            Path(log),
            popen_options,
        )
        self.popen = None

    def start(self):
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                list(map(str, self.command)),
                env=build_environment(self.variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._popen_options,
            )
        return self

    def wait_until(self, condition):
        def check_condition():
            assert self.popen.poll() is None, self.log.read_text()
            return condition()

        return wait_until(check_condition, 600)

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(60)

    def kill(self):
        if self.popen:
            with suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()
