"""`segsearch serve`: the embedded, single-process deployment."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from segsearch.cli import options
from segsearch.cli.add import print_import
from segsearch.cli.output import print_status
from segsearch.errors import SegsearchError

if TYPE_CHECKING:
    from segsearch.services.container import Services


def serve_embedded(
    directory: Annotated[Path | None, Argument(exists=True, help="Images to add while serving.")] = None,
    data: options.Data = None,
    host: options.Host = None,
    port: options.Port = None,
    model: options.Model = None,
    device: options.Device = None,
) -> None:
    """Serve the web page and the HTTP API."""
    from limits.storage import MemoryStorage
    from prometheus_client import CollectorRegistry

    from segsearch import logging_config
    from segsearch.api import server
    from segsearch.api.app import create_app
    from segsearch.bootstrap.embedded import open_embedded_services

    settings = options.load_settings(data=data, host=host, port=port, model=model, device=device)
    logging_config.configure_logging(settings.log_format or "text")
    with (
        server.bind_socket(settings.host, settings.port) as listener,
        open_embedded_services(settings, serving=True) as services,
    ):
        app = create_app(services, MemoryStorage(), CollectorRegistry())
        stop = threading.Event()
        import_thread = threading.Thread(target=_import_directory, args=(services, directory, stop))
        import_thread.start()
        try:
            server.run_server(app, listener)
        finally:
            stop.set()
            import_thread.join()


def _import_directory(services: Services, directory: Path | None, stop: threading.Event) -> None:
    from segsearch.client.local import LocalClient

    if directory is None:
        return
    client = LocalClient(services.settings, services)
    try:
        files = client.find_files([directory])
        files.stop = stop
        plan = client.plan_import(files, skip_deleted=True)
        if not stop.is_set():
            print_import(client, files, plan)
    except SegsearchError as error:
        print_status(f"The import stopped: {error}")
