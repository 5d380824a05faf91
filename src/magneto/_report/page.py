"""The page."""

from __future__ import annotations

from importlib import resources

import jinja2

from magneto._report import findings, text
from magneto._report.collection import Collection


def render(collection: Collection) -> str:
    source = (resources.files(__package__) / "assets" / "page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, finalize=lambda v: text.visible(str(v)))
    found = {"breaks": findings.breaks(collection), "causes": findings.causes(collection)}
    return environment.from_string(source).render(run=collection, **found)
