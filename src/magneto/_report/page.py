"""Fills in the templates. Every value is escaped, and only the style sheet is marked as safe."""

from __future__ import annotations

import base64
import hashlib
import sys
import time
from functools import partial
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from magneto._config import config
from magneto._journal import RECORDED
from magneto._report import findings, listings, sources, text, timeline
from magneto._report.collection import Collection

MOST_FINDINGS = 100  # of each kind
_LONGEST_TEXT = 2_000


def render(collection: Collection) -> str:
    style = _asset("page.css")
    breaks, causes = findings.breaks(collection), findings.causes(collection)
    shown_breaks, shown_causes = breaks[:MOST_FINDINGS], causes[:MOST_FINDINGS]
    traces = listings.printed(collection.entries)
    environment = _environment(collection)
    environment.globals.update(
        run=collection,
        began=time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(collection.started)),
        torch_version=getattr(sys.modules.get("torch"), "__version__", None),
        is_disabled=config.disable,
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        totals=_totals(collection, breaks, causes),
        breaks=shown_breaks,
        causes=shown_causes,
        break_of={number: found for found in shown_breaks for number in found.traces},
        timeline=timeline.Timeline(collection),
        sources=sources.Sources(collection, shown_breaks, shown_causes),
        traces=traces,
        printed={each.entry.record.number for each in traces},
    )
    return environment.get_template("page.html").render()


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _environment(collection: Collection) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {
        "changes": findings.changes,
        "counted": text.counted,
        "duration": text.duration,
        "grouped": "{:,}".format,
        "percent": "{:.3f}%".format,
        "short_path": partial(text.short_path, folder=collection.folder),
        "underlined": sources.underlined,
        "waited": timeline.waited,
    }
    environment.filters.update(filters)
    return environment


def _as_text(value: object) -> str:
    """Jinja escapes what this gives, unless it is markup that a macro has made."""
    if type(value) is Markup:
        return value
    return text.visible(text.clipped(str(value), _LONGEST_TEXT))


def _totals(
    collection: Collection, breaks: list[findings.Break], causes: list[findings.Cause]
) -> dict[str, float]:
    records = [entry.record for entry in collection.entries]
    return {
        "loaded": sum(record.origin != RECORDED for record in records),
        "operations": sum(record.op_count for record in records),
        "graphs": sum(record.op_count > 0 for record in records),
        "breaks": len(breaks),
        "hits": sum(each.found.hits for each in breaks),
        "recompiles": sum(bool(record.recompile) for record in records),
        "causes": len(causes),
        "waited": sum(map(timeline.waited, collection.entries)),
    }
