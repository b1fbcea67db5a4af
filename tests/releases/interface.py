"""Collect the names that programs and stored data depend on, in the form of `interface.json`."""

import msgspec.inspect
from limits.storage import MemoryStorage
from typer.main import get_command

from segsearch.api.app import create_app
from segsearch.bootstrap.distributed import _create_queue_metrics
from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.cli.main import create_cli
from segsearch.core.linear_classifier import LinearClassifier
from segsearch.db.repositories.cluster_layouts import ClusterLayout
from segsearch.db.repositories.custom_concepts import Example
from segsearch.db.tables import schema
from segsearch.inference.job_queue import BULK_STREAM, DEAD_LETTER_STREAM, URGENT_STREAM, JobQueue
from segsearch.redis_client import connect_redis
from segsearch.services.pagination import Cursor
from segsearch.settings import Settings
from segsearch.vision.registry import get_model_info
from segsearch_workers.worker import Worker

STORED_TYPES = {"example": Example, "classifier": LinearClassifier, "layout": ClusterLayout, "cursor": Cursor}


def collect_interface(data_directory):
    # The client connects on first use, and nothing here sends a command.
    job_queue = JobQueue(connect_redis(f"unix://{data_directory}/redis.sock"))
    registry = _create_queue_metrics(job_queue)
    with open_embedded_services(Settings(data=data_directory)) as services:
        app = create_app(services, MemoryStorage(), registry)
        app.build_middleware_stack()
        document = app.openapi()
        registries = registry, Worker(job_queue, services.inference, 1, 1).metrics
    names = {
        "operations": _list_operations(document),
        "schemas": _list_schema_fields(document),
        "commands": _list_options("segsearch", get_command(create_cli())),
        "settings": (f"SEGSEARCH_{name.upper()}" for name in Settings.model_fields),
        "metrics": (name for registry in registries for name in _list_metrics(registry)),
        "streams": (URGENT_STREAM, BULK_STREAM, DEAD_LETTER_STREAM),
        "models": (f"{name} {get_model_info(name).id}" for name in ("dinov2-small", "resnet50", "resnet101")),
        "columns": (str(column) for table in schema.tables.values() for column in table.c),
        "stored_fields": (
            path
            for name, stored_type in STORED_TYPES.items()
            for path in _list_fields(name, msgspec.inspect.type_info(stored_type))
        ),
    }
    return {group: sorted(values) for group, values in names.items()}


def _list_operations(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (name := f"{operation['operationId']} {method.upper()} {path}")
            yield from (f"{name} {parameter['name']}" for parameter in operation.get("parameters", ()))


def _list_schema_fields(document):
    for name, component in document["components"]["schemas"].items():
        yield from (f"{name}.{field}" for field in component["properties"])


def _list_options(name, command):
    yield name
    for parameter in command.params:
        options = (*parameter.opts, *parameter.secondary_opts)
        yield from (f"{name} {option}" for option in options if option.startswith("-"))
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        yield from _list_options(f"{name} {subcommand_name}", subcommand)


def _list_metrics(registry):
    for name, collector in registry._names_to_collectors.items():
        if name.startswith("segsearch_"):
            yield " ".join((name, *collector._labelnames))


def _list_fields(path, type_info):
    for field in getattr(type_info, "fields", ()):
        yield (field_path := f"{path}.{field.encode_name}")
        yield from _list_fields(field_path, field.type)
    if item_type := getattr(type_info, "item_type", None):
        yield from _list_fields(path, item_type)
