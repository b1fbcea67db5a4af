"""Every name in `interface.json` is released: names can be added, but not changed or removed."""

import json
from pathlib import Path

import pytest

from tests.releases.interface import collect_interface

RELEASED_NAMES = json.loads(Path(__file__).with_name("interface.json").read_text())


@pytest.fixture(scope="module")
def current_names(tmp_path_factory):
    return collect_interface(tmp_path_factory.mktemp("interface"))


@pytest.mark.parametrize("group", RELEASED_NAMES)
def test_released_names_are_unchanged(group, current_names):
    assert sorted(set(RELEASED_NAMES[group]) - set(current_names[group])) == []
