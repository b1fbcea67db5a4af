"""The default, single-process deployment.

`DistributedDeployment` has the same `url`, `variables`, `processes`, `run` and `restart`.
"""

from tests.support.processes import SEGSEARCH, Process, find_free_port, is_ready, run_segsearch


class EmbeddedDeployment:
    def __init__(self, directory, *arguments, variables=None):
        directory.mkdir(parents=True, exist_ok=True)
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.data = directory / "data"
        self.variables = {"SEGSEARCH_DATA": self.data, **(variables or {})}
        self.server = Process(
            [SEGSEARCH, "serve", *arguments, "--port", port], self.variables, directory / "serve.log"
        )

    @property
    def processes(self):
        return [self.server]

    def __enter__(self):
        try:
            self.server.start().wait_until(lambda: is_ready(self.url))
        except BaseException:
            self.server.kill()
            raise
        return self

    def __exit__(self, *_):
        self.server.kill()

    def run(self, *arguments, check=True):
        """Run a segsearch command against this deployment's database."""
        return run_segsearch(*arguments, variables=self.variables, check=check)

    def restart(self):
        """SIGKILL the server, restart it and wait until it is ready."""
        self.server.kill()
        self.__enter__()
