"""The table of packages in the manual says what `make lint` checks."""

import configparser
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]


def test_the_table_has_the_layers_of_the_contract():
    contracts = configparser.ConfigParser()
    contracts.read(ROOT / ".importlinter")
    layers = contracts["importlinter:contract:layers"]["layers"].strip().splitlines()
    checked = {
        name: str(level)
        for level, layer in enumerate(reversed(layers), start=1)
        for name in re.findall(r"\w+", layer)
    }
    page = (ROOT / "docs" / "architecture.md").read_text()
    rows = re.findall(r"^\| (\d+) \| `(\w+)` \|", page, re.MULTILINE)
    assert {name: level for level, name in rows} == checked
