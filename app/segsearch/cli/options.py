"""Options shared by commands. An omitted option falls back to its environment variable, then its default."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from segsearch.client import Client, create_client
from segsearch.errors import InvalidRequest

if TYPE_CHECKING:
    from segsearch.client.admin import DatabaseAdmin
    from segsearch.settings import Settings

MODEL_HELP = "dinov2-small, siglip2-base (adds text search), resnet101, resnet50 or a model directory."

Data = Annotated[
    Path | None,
    Option(
        metavar="DIR", file_okay=False, help="The data directory.", show_default="the user data directory"
    ),
]
Url = Annotated[str | None, Option(help="Use a running service, with the key in SEGSEARCH_API_KEY.")]
Collection = Annotated[str | None, Option(metavar="NAME", help="The collection.", show_default="default")]
Model = Annotated[
    str | None,
    Option(metavar="NAME", help=MODEL_HELP, show_default="the stored images' model, or dinov2-small"),
]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="Where the model runs.", show_default="cpu")]
Host = Annotated[
    str | None, Option(help="Any but a loopback address requires API keys.", show_default="127.0.0.1")
]
Port = Annotated[int | None, Option(help="0 selects a free port.", show_default="8000")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def load_settings(**options: object) -> Settings:
    from segsearch import settings

    overrides = {name: value for name, value in options.items() if value is not None}
    if {"data", "url"} <= overrides.keys():
        raise InvalidRequest("--data and --url are mutually exclusive.")
    return settings.load_settings(overrides | ({"url": None} if "data" in overrides else {}), "--")


def open_client(**options: object) -> Client:
    """Return the client for a short-lived command, with less start-up cost than `segsearch.connect`."""
    # Modules live as long as the process, so scanning them for garbage, now or at exit, wastes time.
    gc.disable()
    try:
        return create_client(load_settings(**options))
    finally:
        gc.freeze()
        gc.enable()


def create_admin(**options: object) -> DatabaseAdmin:
    from segsearch.client.admin import DatabaseAdmin

    return DatabaseAdmin(load_settings(**options))
