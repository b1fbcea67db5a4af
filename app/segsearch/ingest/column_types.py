"""Infer the type of each metadata column. All its cells get one type, so a filter applies to them all."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from segsearch.errors import InvalidRequest

DecimalSeparator = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]
type Column = Mapping[int, str]
"""The non-empty cells of one column, keyed by line number."""
type Parses = dict[str, Mapping[int, object]]
"""A column's values under each decimal separator or date order. An invalid cell is None."""


@dataclass(frozen=True)
class CsvOptions:
    """Parsing options that cannot be inferred from the file. They apply to JSON Lines too."""

    encoding: str | None = None
    decimal: DecimalSeparator | None = None
    text: Sequence[str] = ()
    """Names of columns that are always parsed as text."""
    date_order: DateOrder | None = None
    """Order of day, month and year in numeric dates that do not start with a four-digit year."""


_IDENTIFIER_PATTERN = re.compile(r"0\d+|\+\d{7,}|\d{16,}")
"""Postcodes, phone numbers and barcodes, which lose information if parsed as numbers."""
_ROUNDED_IDENTIFIER_PATTERN = re.compile(r"\d([.,]\d{1,5})?E\+1[1-9]")
_NUMBER_PATTERNS = {
    separator: re.compile(
        rf"(?P<whole>[-+]?(?:\d*|[1-9]\d{{0,2}}(?:(?:[{group}'\u2019\s]\d{{3}})+|(?:,\d\d)+,\d{{3}})))"
        rf"(?:[{separator}](?P<fraction>\d+))?(?<=\d)(?P<power>[eE][-+]\d\d?)?(?:[{separator}][-\u2013])?"
    )
    for separator, group in (".,", ",.")
}
# ISO 4217 codes in use, without those that are also units or sizes (ALL, CUP, KGS, TOP).
_CURRENCY_CODES = (
    "AED|AFN|AMD|AOA|ARS|AUD|AWG|AZN|BAM|BBD|BDT|BGN|BHD|BIF|BMD|BND|BOB|BRL|BSD|BTN|BWP|BYN|BZD|CAD|CDF|CHF|"
    "CLP|CNY|COP|CRC|CVE|CZK|DJF|DKK|DOP|DZD|EGP|ERN|ETB|EUR|FJD|FKP|GBP|GEL|GHS|GIP|GMD|GNF|GTQ|GYD|HKD|HNL|"
    "HTG|HUF|IDR|ILS|INR|IQD|IRR|ISK|JMD|JOD|JPY|KES|KHR|KMF|KPW|KRW|KWD|KYD|KZT|LAK|LBP|LKR|LRD|LSL|LYD|MAD|"
    "MDL|MGA|MKD|MMK|MNT|MOP|MRU|MUR|MVR|MWK|MXN|MYR|MZN|NAD|NGN|NIO|NOK|NPR|NZD|OMR|PAB|PEN|PGK|PHP|PKR|PLN|"
    "PYG|QAR|RON|RSD|RUB|RWF|SAR|SBD|SCR|SDG|SEK|SGD|SHP|SLE|SOS|SRD|SSP|STN|SYP|SZL|THB|TJS|TMT|TND|TRY|TTD|"
    "TWD|TZS|UAH|UGX|USD|UYU|UZS|VES|VND|VUV|WST|XAF|XCD|XCG|XOF|XPF|YER|ZAR|ZMW|ZWG"
)
_CURRENCY_SYMBOL = r"(?:[A-Z]{0,2}\$|[£¥฿元円\uffe5\u20a0-\u20c0])"
_CURRENCY_NAME = rf"(?:{_CURRENCY_CODES}|[Ee]uros?|eur|usd|gbp|chf|[Kk]r\.?|Fr\.|Rs\.?|zł|Kč|lei)"
# A code directly before an integer is a product code, as in CAD100.
_CURRENCY_PATTERN = re.compile(
    rf"^{_CURRENCY_NAME}(?=\s|\d+[.,]\d)|(?<=[-\d\s]){_CURRENCY_NAME}$|{_CURRENCY_SYMBOL}"
)
_CODES_BY_SYMBOL = {"€": "EUR", "£": "GBP", "$": "USD", "¥": "JPY", "₹": "INR"}
_PRICE_NAME_PATTERN = re.compile("price|cost(?![a-z])|amount|msrp", re.IGNORECASE)

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: index for index, name in enumerate(_MONTH_NAMES.split(), 1) for end in (3, 4, None)}
_DATE_PATTERN = re.compile(
    r"(?!\d\.\d\d?\.\d\d?$|\d\d\.\d\.\d\d?$)"  # Version numbers, such as 1.2.10.
    r"(?:[a-z]+,\s)?(?P<first>\d{1,4}|[a-z]+)(?:st|nd|rd|th)?(?P<separator>[-./]|\.?\s)"
    r"(?P<second>\d\d?|[a-z]+)(?:st|nd|rd|th)?(?:[-./]|[.,]?\s)(?P<third>\d{4}|\d\d?)\.?"
    r"(?:(?:t|,?\s+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d)(?P<fraction>\.\d+)?)?"
    r"\s?(?P<meridiem>[ap]m)?\s?(?P<zone>z|utc|[-+]\d\d:?\d\d)?)?"
)
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")


def check_precision_loss(column_name: str, cells: Column) -> None:
    for line, cell in cells.items():
        if _ROUNDED_IDENTIFIER_PATTERN.fullmatch(cell):
            raise InvalidRequest(
                f"Line {line} has {cell!r} in column {column_name!r}: a spreadsheet has rounded a long code, "
                f"which has lost digits. Enter the column again as text, or pass --text {column_name!r}."
            )


def parse_columns(
    columns: Mapping[str, Column], options: CsvOptions, delimiter: str | None
) -> dict[str, Mapping[int, object]]:
    """Parse each column as numbers, booleans, ISO dates or text. Raise `InvalidRequest` if it is ambiguous.

    `delimiter` is None for JSON strings, of which only dates and amounts are converted.
    """
    date_parses: dict[str, Parses] = {
        name: {
            order: {line: _parse_date(cell, order) for line, cell in cells.items()}
            for order in {"dmy", "mdy", options.date_order or "dmy"}
        }
        for name, cells in columns.items()
        if any(_DATE_PATTERN.fullmatch(c.lower()) and not _ISO_DATE_PATTERN.match(c) for c in cells.values())
    }
    # A cell that is valid in only one order determines the order of the file's other date columns too.
    valid_orders = [
        {order for order, values in parses.items() if None not in values.values()}
        for parses in date_parses.values()
    ]
    file_orders = {"dmy", "mdy"}.intersection(*filter(None, valid_orders)) or {"dmy", "mdy"}
    orders = [options.date_order] if options.date_order else sorted(file_orders)
    # In locales with a decimal comma, spreadsheets use another delimiter.
    separators = options.decimal or ("." if delimiter in {",", None} else ".,")

    parsed: dict[str, Mapping[int, object]] = {}
    for name, cells in columns.items():
        parses = date_parses.get(name)
        if parses and (dates := _select_parse(name, cells, parses, orders, "--date-order")) is not cells:
            parsed[name] = dates
        elif delimiter and all(cell.casefold() in ("true", "false") for cell in cells.values()):
            parsed[name] = {line: cell.casefold() == "true" for line, cell in cells.items()}
        elif delimiter or _is_amount_column(name, cells):
            parsed[name] = _parse_numbers(name, cells, separators)
    return parsed


def _is_amount_column(name: str, cells: Column) -> bool:
    """Return whether JSON strings are amounts. Other quoted integers are codes, such as an SKU."""
    return bool(_PRICE_NAME_PATTERN.search(name)) or any(
        _CURRENCY_PATTERN.search(cell) or re.fullmatch(r"-?[\d.,]+[.,]\d\d", cell) for cell in cells.values()
    )


def _parse_numbers(name: str, cells: Column, separators: str) -> Mapping[int, object]:
    amounts = {line: _CURRENCY_PATTERN.sub("", cell, 2).strip() for line, cell in cells.items()}
    if any(map(_IDENTIFIER_PATTERN.fullmatch, amounts.values())):
        return cells
    parses: Parses = {
        separator: {line: _parse_number(amount, separator) for line, amount in amounts.items()}
        for separator in _NUMBER_PATTERNS
    }
    values = _select_parse(name, cells, parses, list(separators), "--decimal")
    lines_by_currency: dict[str, int] = {}
    for line, cell in cells.items() if values is not cells else ():
        # In "$5 CAD", the code is the currency.
        if currency := max(_CURRENCY_PATTERN.findall(cell), key=len, default=None):
            lines_by_currency.setdefault(_CODES_BY_SYMBOL.get(currency, currency).upper(), line)
    if len(lines_by_currency) > 1:
        first, second, *_ = lines_by_currency.values()
        raise InvalidRequest(
            f"Lines {first} and {second} have different currencies in column {name!r}: {cells[first]!r} and "
            f"{cells[second]!r}. Use one column for each currency, or pass --text {name!r}."
        )
    return values


def _select_parse(
    name: str, cells: Column, parses: Parses, allowed_keys: Sequence[str], option: str
) -> Mapping[int, object]:
    """Return the only complete parse in `allowed_keys`, or `cells` if at least half of them are text."""
    invalid_lines = {key: [line for line in cells if parses[key][line] is None] for key in parses}
    if valid_keys := [key for key in allowed_keys if not invalid_lines[key]]:
        first, last = parses[valid_keys[0]], parses[valid_keys[-1]]
        if line := next((line for line in cells if first[line] != last[line]), None):
            raise InvalidRequest(
                f"Line {line} has {cells[line]!r} in column {name!r}, which is {first[line]} or "
                f"{last[line]}. Pass {option} {valid_keys[0]} or {option} {valid_keys[-1]}."
            )
        return first
    if 2 * len(set(cells).intersection(*invalid_lines.values())) >= len(cells):
        return cells
    line = min((invalid_lines[key] for key in allowed_keys), key=len)[0]
    raise InvalidRequest(
        f"Line {line} has {cells[line]!r} in column {name!r}, which does not match the column's format. "
        f"Correct or empty the cell, set the format with {option}, or pass --text {name!r}."
    )


def _parse_number(cell: str, separator: str) -> int | float | None:
    match = _NUMBER_PATTERNS[separator].fullmatch(cell.replace("\N{MINUS SIGN}", "-"))
    if not match:
        return None
    integer_part = re.sub(r"[^-\d]", "", match["whole"])
    if not (match["fraction"] or match["power"]):
        return int(integer_part)
    return float(f"{integer_part}.{match['fraction'] or 0}{match['power'] or ''}")


def _parse_date(cell: str, order: str) -> str | None:
    """Return `cell` in ISO 8601. A leading four-digit year or a month name takes precedence over `order`."""
    if _ISO_DATE_PATTERN.match(cell):
        return cell
    if not (match := _DATE_PATTERN.fullmatch(cell.lower())):
        return None
    first, second, third = match.group("first", "second", "third")
    if first.isalpha() or len(first) == 4:
        order = "mdy" if first.isalpha() else "ymd"
    elif second.isalpha() and (order == "mdy" or len(third) == 4):
        order = "dmy"
    elif match["separator"].isspace() and not second.isalpha():
        return None  # A phone number or a list of sizes.
    year, month, day = ((first, second, third)[order.index(part)] for part in "ymd")
    hour = int(match["hour"] or 0)
    if match["meridiem"]:
        hour = hour % 12 + 12 * (match["meridiem"] == "pm")
    try:
        # `strptime` maps two-digit years to 1969-2068.
        parsed = datetime.strptime(
            f"{year} {_MONTHS.get(month, month)} {day} {hour} {match['minute'] or 0} {match['seconds'] or 0}",
            f"{'%Y' if len(year) == 4 else '%y'} %m %d %H %M %S",
        )
    except ValueError:
        return None
    if not match["hour"]:
        return parsed.date().isoformat()
    return parsed.isoformat() + (match["fraction"] or "") + (match["zone"] or "").upper().replace("UTC", "Z")
