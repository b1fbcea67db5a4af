"""Read image ids and metadata from spreadsheet CSV or JSON Lines, and match the rows to image files."""

import csv
import io
import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import Any

from segsearch.errors import InvalidRequest
from segsearch.ingest.column_types import CsvOptions, check_precision_loss, parse_columns
from segsearch.ingest.file_discovery import ImageFile

FILE_FIELD, ID_FIELD = "file", "id"
_KEY_FIELD_ALIASES = {
    **dict.fromkeys(("file", "filename", "file_name", "file name", "path"), FILE_FIELD),
    **dict.fromkeys(("id", "image_id"), ID_FIELD),
}
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

RecordsByLine = dict[int, dict[str, Any]]
"""The fields of each record, keyed by the line number on which it starts."""


@dataclass(frozen=True)
class MetadataRow:
    line: int
    file: str
    image_id: str | None
    metadata: dict[str, Any]
    """A JSON Merge Patch: an empty CSV cell is None, which removes the stored field."""


def read_metadata_file(path: Path, options: CsvOptions) -> list[MetadataRow]:
    try:
        text = _decode_text(path.read_bytes(), options.encoding)
        is_json = text.lstrip().startswith(("{", "["))
        records, delimiter = (_parse_json_lines(text), None) if is_json else _parse_csv(text, options)
        rows = [_parse_row(line, fields) for line, fields in records.items()]
        _validate_rows(rows)
        _convert_values(rows, options, delimiter)
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None
    return rows


def _decode_text(data: bytes, encoding: str | None) -> str:
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise InvalidRequest("The file is a spreadsheet workbook. Export its sheet as CSV UTF-8.")
    try:
        return data.decode(encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except LookupError:
        raise InvalidRequest(f"--encoding {encoding!r} is unknown. Use a name such as cp1252.") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"Line {len(data[: error.end].splitlines())} is not valid {error.encoding}. "
            "Save the file as CSV UTF-8, or pass its encoding, as in --encoding cp1252."
        ) from None


def _parse_json_lines(text: str) -> RecordsByLine:
    records: RecordsByLine = {}
    for line, line_text in enumerate(io.StringIO(text, newline=None), 1):
        if line_text.strip():
            with suppress(ValueError, RecursionError):
                records[line] = json.loads(line_text)
            if not isinstance(records.get(line), dict):
                raise InvalidRequest(f"Line {line} is not a JSON object. Write one object per line.")
    return records


def _parse_csv(text: str, options: CsvOptions) -> tuple[RecordsByLine, str]:
    """Return the records, with text or None in every column, and the delimiter."""
    header_line, delimiter, header = _find_header(text)
    if duplicate_names := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InvalidRequest(f"Two columns are named {duplicate_names[0]!r}. Rename one.")
    if unknown_names := sorted(set(options.text) - set(header)):
        raise InvalidRequest(f"--text names {unknown_names[0]!r}, but the columns are {', '.join(header)}.")

    records: RecordsByLine = {}
    for line, cells in _iter_csv_records(text, delimiter):
        if line <= header_line or cells == header:
            continue
        fields: dict[str, str | None] = {}
        for index, (name, cell) in enumerate(zip_longest(header, cells)):
            if name:
                fields[name] = cell or None
            elif cell and index:  # Data frames export their row index as an unnamed first column.
                raise InvalidRequest(
                    f"Line {line} has {cell!r} in a column with no name. "
                    f"Name the column, or quote the cell that contains {delimiter!r}."
                )
        if any(fields.values()):
            records[line] = fields
    for name in filter(None, header):
        if name not in options.text:
            check_precision_loss(name, {line: fields[name] or "" for line, fields in records.items()})
    return records, delimiter


def _convert_values(rows: list[MetadataRow], options: CsvOptions, delimiter: str | None) -> None:
    """Replace the text in each row's metadata by values of its column's inferred type."""
    columns: dict[str, dict[int, str]] = defaultdict(dict)
    for row in rows:
        for name, value in row.metadata.items():
            if isinstance(value, str) and value.strip() and name not in options.text:
                columns[name][row.line] = value
    metadata_by_line = {row.line: row.metadata for row in rows}
    for name, values in parse_columns(columns, options, delimiter).items():
        for line, value in values.items():
            metadata_by_line[line][name] = value


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """Return (line, delimiter, cells) of the first row with a key column. Title rows may precede it."""
    candidates = []
    for delimiter in ",;\t|":
        for line, cells in _iter_csv_records(text[:65_536], delimiter, strict=False):
            if _KEY_FIELD_ALIASES.keys() & map(str.casefold, cells):
                candidates.append((line, delimiter, cells))
                break
    if not candidates:
        raise InvalidRequest(
            "No column is named file or id. Rename the column that contains the image paths to file."
        )
    return min(candidates, key=lambda header: (header[0], -len(header[2])))


def _iter_csv_records(text: str, delimiter: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    file = io.StringIO(text, newline=None)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, [unicodedata.normalize("NFC", cell.strip()) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidRequest(f"Line {line} is not valid CSV: {error}. Check its quotation marks.") from None


def _find_key_fields(fields: Mapping[str, Any]) -> dict[str, str]:
    """Map `FILE_FIELD` and `ID_FIELD` to their names in `fields`. The first matching alias is used."""
    names = [name for name in fields if name.casefold() in _KEY_FIELD_ALIASES]
    return {_KEY_FIELD_ALIASES[name.casefold()]: name for name in reversed(names)}


def _parse_row(line: int, fields: dict[str, Any]) -> MetadataRow:
    keys = {role: fields.pop(name) for role, name in _find_key_fields(fields).items()}
    if any(type(value) not in (str, int, type(None)) for value in keys.values()):
        raise InvalidRequest(f"Line {line} has a file or id that is not a string or an integer.")
    key_values = {role: str(value) for role, value in keys.items() if value not in (None, "")}
    if not key_values:
        raise InvalidRequest(f"Line {line} has neither a file nor an id. Set one, or delete the line.")
    nested_metadata = fields.pop("metadata") if isinstance(fields.get("metadata"), dict) else {}
    file = key_values.get(FILE_FIELD) or key_values[ID_FIELD]
    return MetadataRow(line, file, key_values.get(ID_FIELD), fields | nested_metadata)


def _validate_rows(rows: list[MetadataRow]) -> None:
    if not rows:
        raise InvalidRequest("The file has no rows. Add one row per image.")
    first_lines: dict[str, int] = {}
    for row in rows:
        name = row.image_id or row.file
        if (first_line := first_lines.setdefault(name, row.line)) != row.line:
            raise InvalidRequest(f"Lines {first_line} and {row.line} both describe {name!r}. Keep one.")


def match_rows(
    rows: Sequence[MetadataRow], files: Sequence[ImageFile]
) -> tuple[dict[ImageFile, list[MetadataRow]], list[tuple[MetadataRow, str]]]:
    """Return each file's rows, by exact or else case-insensitive path, and (row, cause) for the others."""
    exact_matches, fallback_matches = defaultdict(list), defaultdict(list)
    for file in files if rows else ():
        relative_path = PurePosixPath(file.image_id.partition("/")[2])
        exact_matches[str(relative_path)].append(file)
        absolute_path = _normalise_path(str(file.path.absolute()))
        names = file.image_id, relative_path, relative_path.with_suffix(""), absolute_path
        for name in {str(name).casefold() for name in names}:
            fallback_matches[name].append(file)

    rows_by_file: dict[ImageFile, list[MetadataRow]] = defaultdict(list)
    unmatched_rows = []
    for row in rows:
        name = _normalise_path(row.file)
        match exact_matches.get(name) or fallback_matches.get(name.casefold(), []):
            case [file] if row.image_id or all(other.image_id for other in rows_by_file.get(file, ())):
                rows_by_file[file].append(row)
            case [_]:
                unmatched_rows.append((row, f"An earlier line already matches {row.file!r}."))
            case []:
                unmatched_rows.append((row, f"No image in the directory matches {row.file!r}."))
            case _:
                unmatched_rows.append((row, f"Several images match {row.file!r}. Use the exact path."))
    return rows_by_file, unmatched_rows


def _normalise_path(path: str) -> str:
    return unicodedata.normalize("NFC", str(PurePosixPath(path.replace("\\", "/"))))
