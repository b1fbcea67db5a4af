"""The distributed deployment on loopback, with the commands and variables of docker-compose.yml."""

import os
import re
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from tests.support.postgres import Postgres
from tests.support.processes import (
    SEGSEARCH,
    Process,
    build_environment,
    find_free_port,
    is_ready,
    run_segsearch,
)
from tests.support.programs import ROOT, find_program
from tests.support.redis import Redis

__all__ = ["DistributedDeployment", "Postgres", "Redis", "pause_process"]

MALLOC_VARIABLES = dict(re.findall(r"(MALLOC_\w+)=(\d+)", (ROOT / "Dockerfile").read_text()))


@contextmanager
def pause_process(process):
    """Send SIGSTOP to `process` and its descendants, and SIGCONT on exit."""
    (parent := psutil.Process(process.popen.pid)).suspend()
    children = parent.children(recursive=True)
    try:
        _signal_processes(children, signal.SIGSTOP)
        yield
    finally:
        _signal_processes([*children, parent], signal.SIGCONT)


def _signal_processes(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


class ServiceProcess(Process):
    """A gateway, worker or search service. Its `url` is unchanged by `kill` and `start`."""

    def __init__(self, command, variables, log, port):
        super().__init__(command, variables, log)
        self._port = port
        self.url = f"http://127.0.0.1:{port}"

    def is_ready(self):
        return is_ready(self.url)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


class DistributedDeployment:
    """Context manager that runs `gateways`, `search_services`, `workers`, `postgres` and `redis`.

    Each has `kill`, `start` and `is_ready`. There is no load balancer: each gateway is assigned one search
    service, round-robin.
    """

    def __init__(self, directory, variables=None, gateway_count=1, search_service_count=1, worker_count=1):
        self._directory = directory
        self._overrides = variables or {}
        self._compose = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
        self._ports = {"postgres": find_free_port(), "redis": find_free_port()}
        self._stack = ExitStack()
        search_ports = [find_free_port() for _ in range(search_service_count)]
        self._ports["search"] = search_ports[0]

        self.search_services = [
            self._create_service("search", n, port) for n, port in enumerate(search_ports)
        ]
        self.workers = [self._create_service("worker", n, find_free_port()) for n in range(worker_count)]
        self.gateways = [
            self._create_service(
                "gateway", n, find_free_port(), search=search_ports[n % search_service_count]
            )
            for n in range(gateway_count)
        ]
        self.urls = [gateway.url for gateway in self.gateways]
        self.url = self.urls[0]
        self.variables = self._get_variables("init")

    @property
    def processes(self):
        return [*self.search_services, *self.workers, *self.gateways]

    def __enter__(self):
        with ExitStack() as stack:
            Path(self.variables["SEGSEARCH_SECRETS"]).mkdir(parents=True)
            self._run_to_completion("secrets")
            self.postgres = stack.enter_context(self._create_postgres())
            self.postgres.create_database(self._compose["postgres"]["environment"]["POSTGRES_DB"])
            self.redis = stack.enter_context(self._create_redis())
            self.key = re.search(r"seg_\w+", self._run_to_completion("init"))[0]
            for process in self.processes:
                stack.callback(process.kill)
            self.restart()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, *arguments, check=True):
        """Run a segsearch command against this deployment's database."""
        return run_segsearch(*arguments, variables=self.variables, check=check)

    def restart(self):
        """SIGKILL every segsearch process, restart them and wait until they are ready."""
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.start()
        self.wait_until_ready()

    def wait_until_ready(self):
        # A gateway is ready only if a worker is running.
        for process in self.processes if self.workers else self.search_services:
            process.wait_until(process.is_ready)

    def read_secret(self, name):
        return Path(self.variables["SEGSEARCH_SECRETS"], f"segsearch_{name}").read_text()

    def _create_postgres(self):
        variables = self._get_variables("postgres")
        password = Path(variables["POSTGRES_PASSWORD_FILE"]).read_text()
        options = self._compose["postgres"]["command"][1:]
        return Postgres(
            self._directory, variables["POSTGRES_USER"], password, options, self._ports["postgres"]
        )

    def _create_redis(self):
        port = self._ports["redis"]
        command = [
            argument.replace("redis-server", str(find_program("redis-server"))).replace("6379", str(port), 1)
            for argument in self._compose["redis"]["command"]
        ]
        return Redis(
            self._directory,
            list(map(self._rewrite_for_host, command)),
            self.read_secret("redis_password"),
            port,
        )

    def _create_service(self, name, index, port, **ports):
        command = self._get_command(name)
        command[command.index("--port") + 1] = port
        return ServiceProcess(
            command, self._get_variables(name, **ports), self._directory / f"{name}-{index}.log", port
        )

    def _run_to_completion(self, name):
        result = subprocess.run(
            self._get_command(name),
            env=build_environment(self._get_variables(name)),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def _get_command(self, name):
        return [
            SEGSEARCH if argument == "segsearch" else self._rewrite_for_host(argument)
            for argument in self._compose[name]["command"]
        ]

    def _get_variables(self, name, **ports):
        variables = self._compose[name]["environment"]
        variables = {key: self._rewrite_for_host(value, **ports) for key, value in variables.items()}
        return MALLOC_VARIABLES | variables | self._overrides

    def _rewrite_for_host(self, text, **ports):
        """Interpolate variables as Compose does, and map container hosts and paths to local ones."""
        text = re.sub(r"\$\{(\w+):-(.*?)\}", lambda match: str(self._overrides.get(match[1], match[2])), text)
        for host, port in (self._ports | ports).items():
            text = re.sub(rf"(?<=[/@]){host}:\d+", f"127.0.0.1:{port}", text)
        text = text.replace("$$", "$").replace("0.0.0.0", "127.0.0.1")
        return text.replace("/var/lib/segsearch", os.fspath(self._directory.absolute()))
