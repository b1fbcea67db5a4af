import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segsearch.errors import InvalidRequest
from segsearch.ingest.column_types import CsvOptions
from segsearch.ingest.metadata_file import read_metadata_file

PLAIN_CSV = "file,id,name,zip,price,sale\na.jpg,007,Café,01234,1250.5,true\nb.jpg,8,,90210,3,false\n"
EXPECTED_ROWS = [
    ("a.jpg", "007", {"name": "Café", "zip": "01234", "price": 1250.5, "sale": True}),
    ("b.jpg", "8", {"name": None, "zip": "90210", "price": 3, "sale": False}),
]
GERMAN_CSV = PLAIN_CSV.replace(",", ";").replace("1250.5", "1.250,50").replace("\n", "\r\n")


@pytest.fixture(scope="module")
def read_rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table"

    def read_rows(content, **csv_options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [
            (row.file, row.image_id, row.metadata)
            for row in read_metadata_file(path, CsvOptions(**csv_options))
        ]

    return read_rows


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV,
        PLAIN_CSV.encode("utf-8-sig"),
        PLAIN_CSV.replace(",", "\t").encode("utf-16"),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace(",", " , ").replace("true", "TRUE"),
        PLAIN_CSV.replace("1250.5", '"1,250.50"'),
        PLAIN_CSV.replace("file,id", "File Name,ID"),
        PLAIN_CSV.replace("\n", ",,\n") + ",,,,,,,\n\n",
        "Stock, May\n\n" + PLAIN_CSV,
        "".join(f"{index or ''},{line}\n" for index, line in enumerate(PLAIN_CSV.splitlines())),
        GERMAN_CSV,
        GERMAN_CSV.replace("1.250,50", "1.250,50 €").replace(";3;", ";3,00 €;"),
        "sep=;\r\n" + GERMAN_CSV.replace("1.250", "1\N{NO-BREAK SPACE}250"),
        '\ufeff{"file": "a.jpg", "id": "007", "name": "Café", "zip": "01234", "price": 1250.5, "sale": true}'
        '\r\n\r\n{"file": "b.jpg", "id": 8, "metadata": '
        '{"name": null, "zip": "90210", "price": 3, "sale": false}}',
    ],
)
def test_encodings_and_dialects_parse_to_same_rows(read_rows, content):
    assert read_rows(content) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("content", "expected_error", "csv_options", "expected_value"),
    [
        ("id;x\na;Café".encode("cp1252"), "Line 2.*--encoding cp1252", {"encoding": "cp1252"}, "Café"),
        ("id;x\na;1.234", "Line 2.*1.234 or 1234.*--decimal", {"decimal": ","}, 1234),
        ('id,x\na,"12,50"', "Line 2.*'12,50'.*--decimal", {"decimal": ","}, 12.5),
        ("id,x\na,38\nb,40\nc,XL", "Line 4.*'XL'.*--text 'x'", {"text": ["x"]}, "38"),
        ("id,x\na,38\nb,40\nc,01.05.2026", "Line 4.*--text 'x'", {"text": ["x"]}, "38"),
        ("id,x\na,5 EUR\nb,6 USD", "Lines 2 and 3.*currencies.*--text 'x'", {"text": ["x"]}, "5 EUR"),
        ("id,x\na,01.02.2027", "Line 2.*--date-order dmy", {"date_order": "dmy"}, "2027-02-01"),
        ("id,x\na,01/02/2027", "Line 2.*--date-order mdy", {"date_order": "mdy"}, "2027-01-02"),
        ("id,x\na,10/11/12", "Line 2.*--date-order", {"date_order": "ymd"}, "2010-11-12"),
        ("id,x\na,24/12/2026\nb,12/24/2026", "Line 3.*'12/24/2026'", {"text": ["x"]}, "24/12/2026"),
    ],
)
def test_ambiguous_input_is_rejected_until_option_is_set(
    read_rows, content, expected_error, csv_options, expected_value
):
    with pytest.raises(InvalidRequest, match=expected_error):
        read_rows(content)
    assert read_rows(content, **csv_options)[0][2] == {"x": expected_value}


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("", "No column is named file or id"),
        ("sku,price\n1,2", "No column is named file or id"),
        ("id,price\n", "no rows"),
        (b"PK\x03\x04\xff", "workbook"),
        ("id,x,x\na,1,2", "Two columns are named 'x'"),
        ("id,name\na,Smith, John", "Line 2 has 'John' in a column with no name"),
        ('id,name\na,"open\nb,shut', "Line 2 is not valid CSV"),
        ("id,name\na,x\n,y", "Line 3 has neither"),
        ('id,name\na,"x\ny"\na,z', "Lines 2 and 4 both describe 'a'"),
        ('{"id": "a"}\n{"id": ', "Line 2 is not a JSON object"),
        ('[{"id": "a"}]', "Line 1 is not a JSON object"),
        ('{"id": ["a"]}', "Line 1 has a file or id that is not a string"),
    ],
)
def test_malformed_file_is_rejected_with_line_and_cause(read_rows, content, expected_error):
    with pytest.raises(InvalidRequest, match=re.escape(expected_error)):
        read_rows(content)


@pytest.mark.parametrize(
    "cell", ["0042", "+4915112345678", "12345678901234567890", "12E3", "2027-01-05", "=1+1"]
)
def test_codes_dates_and_formulas_are_parsed_as_text(read_rows, cell):
    assert read_rows(f"id,x\na,{cell}")[0][2] == {"x": cell}


@given(
    st.lists(st.tuples(st.text('é ,;"\t\n|'), st.integers(-(10**9), 10**9)), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_csv_writer_output_round_trips(read_rows, records, delimiter, encoding):
    rows = [(f"{index:03}", f"a{text}z", cents / 100) for index, (text, cents) in enumerate(records)]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("id", "note", "price"), *rows])
    assert read_rows(file.getvalue().encode(encoding)) == [
        (i, i, {"note": n, "price": p}) for i, n, p in rows
    ]


@pytest.mark.parametrize("column", ["id", "barcode"])
def test_code_rounded_to_scientific_notation_is_rejected(read_rows, column):
    with pytest.raises(InvalidRequest, match="lost digits"):
        read_rows(f"file,{column}\na.jpg,4.00638E+12")


def read_column(read_rows, cells, **csv_options):
    content = "id\tx\n" + "".join(f"{index}\t{cell}\n" for index, cell in enumerate(cells))
    return [metadata["x"] for _, _, metadata in read_rows(content, **csv_options)]


def test_empty_and_missing_cells_are_none(read_rows):
    assert read_rows("file,id,price,note\na.jpg,,,\nb.jpg,B,3") == [
        ("a.jpg", None, {"price": None, "note": None}),
        ("b.jpg", "B", {"price": 3, "note": None}),
    ]


@pytest.mark.parametrize(
    "cells",
    [
        ["1189.90 EUR", "25 EUR"],
        ["1.189,90EUR", "25,- €"],
        ["USD 1,189.90", "$25"],
        ["CHF 1'189.90", "CHF 25.-"],
        ["R$ 1.189,90", "R$ 25,00"],
        ["$1,189.90 CAD", "25.00 CAD"],
        ["1 189,90 zł", "25"],
        ["1189,90 kr", "25 kr"],
    ],
)
def test_prices_with_currency_are_numbers(read_rows, cells):
    assert read_column(read_rows, cells) == [1189.9, 25]


@pytest.mark.parametrize(
    "cells",
    [
        ["CAD100", "CAD200"],
        ["300 GSM", "80 GSM"],
        ["EUR", "USD"],
        ["1.2.10", "2.0.11"],
        ["36/38/40", "S/M/L"],
    ],
)
def test_codes_units_and_versions_stay_text(read_rows, cells):
    assert read_column(read_rows, cells) == cells


def test_quoted_json_amounts_and_dates_are_converted_but_codes_are_not(read_rows):
    content = (
        '{"id": "a", "price": "25", "net": "9.50", "sku": "12", "metadata": {"day": "24.12.2026"}}\n'
        '{"id": "b", "price": 7.5, "net": "3 EUR", "sku": "13", "flag": "true"}'
    )
    assert [metadata for _, _, metadata in read_rows(content)] == [
        {"price": 25, "net": 9.5, "sku": "12", "day": "2026-12-24"},
        {"price": 7.5, "net": 3, "sku": "13", "flag": "true"},
    ]
    assert read_rows(content, text=["net"])[0][2]["net"] == "9.50"


@pytest.mark.parametrize(
    "cells",
    [
        ["03.11.2026", "24.12.2026"],
        ["3. 11. 2026", "24. 12. 2026"],
        ["3/11/26", "24/12/26"],
        ["11/3/2026", "12/24/2026"],
        ["03-11-2026", "24-12-2026"],
        ["2026/11/3", "2026.12.24"],
        ["2026-11-03", "24/12/2026"],
        ["3 November 2026", "24-Dec-26"],
        ["Nov 3rd, 2026", "Thursday, December 24, 2026"],
    ],
)
def test_dates_are_converted_to_iso(read_rows, cells):
    assert read_column(read_rows, cells) == ["2026-11-03", "2026-12-24"]


def test_time_of_day_is_preserved(read_rows):
    cells = ["12/24/2026 12:05 AM", "1/2/2027 3:04:05 PM", "1/2/2027 15:04 +01:00"]
    expected = ["2026-12-24T00:05:00", "2027-01-02T15:04:05", "2027-01-02T15:04:00+01:00"]
    assert read_column(read_rows, cells) == expected


def test_date_that_contradicts_date_order_is_rejected(read_rows):
    with pytest.raises(InvalidRequest, match=r"Line 2.*--date-order"):
        read_column(read_rows, ["24/12/2026"], date_order="mdy")


def test_date_order_is_inferred_from_another_column(read_rows):
    assert read_rows("id,x,y\na,01/02/2027,24/12/2027")[0][2] == {"x": "2027-02-01", "y": "2027-12-24"}
