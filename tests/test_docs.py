"""Check the docs against the code: links, the reference tables and the Python client's example."""

import ast
import inspect
import re
from itertools import pairwise
from pathlib import Path

import pytest

import segsearch
from segsearch.schemas import SearchOptions
from segsearch.settings import Settings
from tests.support import sample_images

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def read_page(name):
    return (ROOT / "docs" / name).read_text()


def read_setting_docstrings():
    [settings_class] = ast.parse(inspect.getsource(Settings)).body
    return {
        field.target.id: " ".join(docstring.value.value.split())
        for field, docstring in pairwise(settings_class.body)
        if isinstance(field, ast.AnnAssign)
    }


def format_setting_row(name, docstring):
    default = Settings.model_fields[name].default
    default_cell = f"`{default}` " if isinstance(default, str | int | float) else ""
    return f"| `SEGSEARCH_{name.upper()}` | {default_cell}| {docstring} |"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name}" not in readme] == []


def test_settings_page_matches_field_docstrings():
    docstrings = read_setting_docstrings()
    rows = [line for line in read_page("settings.md").splitlines() if line.startswith("| `SEGSEARCH_")]

    assert docstrings.keys() == Settings.model_fields.keys()
    assert rows == [format_setting_row(name, docstring) for name, docstring in docstrings.items()]


def test_documented_variables_are_settings():
    names = {name.lower() for page in PAGES for name in re.findall(r"SEGSEARCH_(\w+)", page.read_text())}
    assert names - Settings.model_fields.keys() == {"secrets"}


def test_api_page_lists_every_search_option():
    section = read_page("api.md").partition("## Search options")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == list(SearchOptions.model_fields)


def test_troubleshooting_page_lists_every_error():
    rows = re.findall(r"^\| (\d+) \| `(\w+)` \| `(\w+)`", read_page("troubleshooting.md"), re.MULTILINE)
    exports = {name: getattr(segsearch, name) for name in set(segsearch.__all__) - {"SegsearchError"}}
    expected = {(str(e.status), e.code, name) for name, e in exports.items() if hasattr(e, "code")}
    assert set(rows) == expected


def test_python_page_lists_every_client_method():
    names = set(re.findall(r"`(?:client\.)?(\w+)", read_page("python.md")))
    assert {name for name in dir(segsearch.Client) if not name.startswith("_")} - names == set()


def test_python_example_finds_expected_images(tmp_path, monkeypatch, capsys):
    sample_images.write_images(tmp_path / "photos", ["cat", "coffee"])
    (tmp_path / "photo.jpg").write_bytes(sample_images.make_jpeg("cat", trim=20))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEGSEARCH_MODEL", "dinov2-small")

    exec(re.findall(r"```python\n(.*?)```", read_page("python.md"), re.DOTALL)[0], {})

    candidates, result, filtered_ids, error_code = capsys.readouterr().out.splitlines()
    assert "'cat'" in candidates
    assert result.startswith("photos/cat.jpg 0.")
    assert filtered_ids == "['photos/cat.jpg']"
    assert error_code == "not_found"
