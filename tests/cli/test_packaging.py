"""What a wheel is built from. An editable install hides a package that is missing from the list."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_package_in_the_source_is_listed_for_the_wheel():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join(("rollswarm", *file.parent.relative_to(ROOT).parts))
        for folder in setuptools["package-dir"].values()
        for file in (ROOT / folder).rglob("__init__.py")
    }
    assert set(setuptools["packages"]) == found
