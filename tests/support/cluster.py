"""A real Redis Cluster on loopback, created with the commands of docker-compose.cluster.yml."""

import os
import secrets
import socket
import subprocess
from contextlib import ExitStack, suppress

import yaml

from tests.support.processes import build_environment, find_free_port, wait_until
from tests.support.programs import ROOT, find_program
from tests.support.redis import Redis

COMPOSE_SERVICES = yaml.safe_load((ROOT / "docker-compose.cluster.yml").read_text())["services"]
BUS_PORT_OFFSET = 10_000


class ClusterNode(Redis):
    def get_info(self, name):
        return self.client.info()[name]

    def run_cluster_command(self, *arguments):
        return self.client.execute_command("CLUSTER", *arguments)

    def is_primary(self):
        return self.get_info("role") == "master"

    def is_joined(self):
        return b"cluster_state:ok" in self.run_cluster_command("INFO") and (
            self.is_primary() or self.get_info("master_link_status") == "up"
        )


class Cluster:
    """Context manager that starts three primaries with one replica each, without persistence."""

    def __init__(self, directory):
        self._directory, self._password = directory, secrets.token_hex(8)
        self._stack = ExitStack()
        self.nodes = []

    def __enter__(self):
        self._directory.mkdir(parents=True, exist_ok=True)
        (self._directory / "segsearch_redis_password").write_text(self._password)
        try:
            for _ in COMPOSE_SERVICES["cluster-join"]["environment"]["NODES"].split():
                self._start_node()
            self.join_nodes()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def url(self):
        return self.running_nodes[0].url

    @property
    def running_nodes(self):
        return [node for node in self.nodes if node.popen.poll() is None]

    @property
    def primaries(self):
        return [node for node in self.running_nodes if node.is_primary()]

    def join_nodes(self):
        self._run_command(self._get_command("cluster-join"), NODES=" ".join(map(_get_address, self.nodes)))
        self.wait_until_joined()

    def wait_until_joined(self):
        wait_until(lambda: all(node.is_joined() for node in self.running_nodes))

    def get_replica(self, primary):
        return next(
            n for n in self.running_nodes if not n.is_primary() and n.get_info("master_port") == primary.port
        )

    def break_replication(self, replica):
        """Disconnect `replica`. Its primary still acknowledges writes, which a failover then loses."""
        replica.client.config_set("masterauth", "wrong")
        replica.client.client_kill_filter(_type="master")

    def fail_over(self, primary):
        """Kill `primary`, wait until its replica is promoted, and restart it empty."""
        replica = self.get_replica(primary)
        primary.kill()
        wait_until(replica.is_primary)
        replica.client.config_set("masterauth", self._password)
        primary.start().wait_until(primary.is_ready)
        wait_until(lambda: not primary.is_primary())
        self.wait_until_joined()

    def add_shard(self):
        """Add a primary and rebalance the keys onto it, as in docs/cluster.md."""
        existing_address, new_node = _get_address(self.running_nodes[0]), self._start_node()
        self._run_command(["redis-cli", "--cluster", "add-node", _get_address(new_node), existing_address])
        wait_until(
            lambda: all(
                _get_address(new_node).encode() in node.run_cluster_command("NODES")
                for node in self.running_nodes
            )
        )
        self.wait_until_joined()
        self._run_command(
            ["redis-cli", "--cluster", "rebalance", existing_address, "--cluster-use-empty-masters"]
        )
        return new_node

    def _start_node(self):
        port = _find_free_node_port()
        command = [
            argument.replace("--port 6379", f"--port {port}") for argument in self._get_command("cluster-0")
        ]
        command += ["--appendonly", "no", "--repl-diskless-sync-delay", "0"]
        node = ClusterNode(self._directory / str(port), command, self._password, port)
        node.variables = {"PATH": _build_search_path()}
        self.nodes.append(self._stack.enter_context(node))
        return node

    def _get_command(self, service):
        arguments = (
            argument.replace("$$", "$").replace("0.0.0.0", "127.0.0.1")
            for argument in COMPOSE_SERVICES[service]["command"]
        )
        return [
            argument.replace("/var/lib/segsearch/secrets", str(self._directory)) for argument in arguments
        ]

    def _run_command(self, command, **variables):
        variables = build_environment(
            variables | {"PATH": _build_search_path(), "REDISCLI_AUTH": self._password}
        )
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr


def _get_address(node):
    return f"127.0.0.1:{node.port}"


def _build_search_path():
    return f"{find_program('redis-server').parent}:{os.environ['PATH']}"


def _find_free_node_port():
    """Return a port whose cluster bus port, `BUS_PORT_OFFSET` higher, is free."""
    while True:
        with (
            suppress(OSError, OverflowError),
            socket.create_server(("127.0.0.1", find_free_port() + BUS_PORT_OFFSET)) as bus,
        ):
            return bus.getsockname()[1] - BUS_PORT_OFFSET
