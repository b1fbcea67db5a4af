"""`segsearch search`. Its search options are derived from `schemas.SearchOptions`."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import Argument, Option

from segsearch.cli import options
from segsearch.cli.output import escape_unprintable, print_status
from segsearch.errors import InvalidRequest
from segsearch.schemas import SearchOptions

OPTION_NAMES = {"concepts": "concept", "phrases": "phrase", "regions": "region"}
"""A list option is repeated for each value, so its name is singular."""


def _add_search_options[Command: Callable[..., None]](command: Command) -> Command:
    """Replace `**search_options` in the signature that Typer reads with one option for each field."""
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    derived = [_to_parameter(name, field) for name, field in SearchOptions.model_fields.items()]
    command.__signature__ = signature.replace(parameters=parameters + derived)  # type: ignore[attr-defined]
    return command


def _to_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    value_type: Any = field.annotation
    if field.default is None:
        value_type = get_args(value_type)[0]
    if get_origin(value_type) is Annotated:
        value_type = get_args(value_type)[0]
    flag = f"--{OPTION_NAMES.get(name, name).replace('_', '-')}"
    help_text = " ".join(str(field.description).split()).replace("`", "")
    if get_origin(value_type) is dict:
        value_type, help_text = str, f"JSON. {help_text}"
    elif get_origin(value_type) is list:
        help_text += " Repeatable."
    option = Option(
        f"{flag}/--no-{flag[2:]}" if field.default is True else flag, help=help_text, rich_help_panel="Search"
    )
    annotation = Annotated[value_type, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
    )


@_add_search_options
def search_images(
    image: Annotated[
        Path | None,
        Argument(
            dir_okay=False,
            exists=True,
            help="The query image. Omit it to search by --text, --phrase or --concept.",
        ),
    ] = None,
    box: Annotated[
        str | None, Option(metavar="X0,Y0,X1,Y1", help="Search for the object in this box, in pixels.")
    ] = None,
    point: Annotated[str | None, Option(metavar="X,Y", help="Search for the object at this point.")] = None,
    as_json: options.Json = False,
    data: options.Data = None,
    url: options.Url = None,
    collection: options.Collection = None,
    model: options.Model = None,
    device: options.Device = None,
    **search_options: Any,
) -> None:
    """Find the images that match IMAGE and the search options."""
    try:
        search_options["filter"] = json.loads(search_options["filter"] or "null")
    except ValueError as error:
        raise InvalidRequest(f"--filter is not valid JSON: {error}.") from None
    with options.open_client(data=data, url=url, collection=collection, model=model, device=device) as client:
        page = client.search_images(image, box=box, point=point, **search_options)
    if as_json:
        print(page.model_dump_json())
        return
    terms = dict.fromkeys([*page.concepts, *(search_options["phrases"] or ()), search_options["text"]])
    print_status(f"Searching for: {', '.join(filter(None, terms)) or 'the whole image'}")
    for result in page.results:
        missing = f"  (no {', '.join(result.missing)})" if result.missing else ""
        print(escape_unprintable(f"{result.score:.3f}  {result.image_id}{missing}"))
    if not page.results:
        print_status("No image matches. `segsearch add DIRECTORY` adds images.")
