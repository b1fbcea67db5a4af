"""Locate the programs that `scripts/programs` installs."""

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


def find_program(name):
    directories = [
        *ROOT.glob(".venv/programs/*/bin"),
        *os.get_exec_path(),
        "/usr/sbin",
        *sorted(Path("/usr").glob("lib/postgresql/*/bin"), reverse=True),
        *Path("/usr").glob("lib*/docker/cli-plugins"),
    ]
    path = shutil.which(name, path=":".join(map(str, directories)))
    assert path, f"{name} is missing. Run `scripts/programs {name}`."
    return Path(path)
