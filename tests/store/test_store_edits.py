"""What one process has recorded, as new processes find it: unchanged, moved and edited."""

import ast
import json
from pathlib import Path

import pytest

from support import run_python

HERE = Path(__file__).parent
NAMES = [
    node.name
    for node in ast.parse((HERE / "stored_programs.py").read_text()).body
    if [getattr(each, "id", "") for each in getattr(node, "decorator_list", ())] == ["program"]
]


def version(name, which):
    """Every line stays where it is, so that an edit touches only the code that holds it."""
    lines = (HERE / name).read_text().split("\n")
    calls = [n for n in ast.walk(ast.parse("\n".join(lines))) if isinstance(n, ast.Call)]
    edits = [call for call in calls if getattr(call.func, "id", "") == "EDIT"]
    for edit in sorted(edits, key=lambda call: -call.col_offset):
        line, chosen = lines[edit.lineno - 1], ast.unparse(edit.args[which])
        padded = f"({chosen})".ljust(edit.end_col_offset - edit.col_offset)
        lines[edit.lineno - 1] = line[: edit.col_offset] + padded + line[edit.end_col_offset :]
    return "\n".join(lines)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cache, found = tmp_path_factory.mktemp("cache"), {}
    for run, which, seed in [("cold", 0, 1), ("warm", 0, 1), ("reseeded", 0, 2), ("edited", 1, 1)]:
        checkout = tmp_path_factory.mktemp(run)
        (checkout / "stored_library.py").write_text(version("stored_library.py", which))
        source = version("stored_programs.py", which)
        done = run_python(source, checkout, MAGNETO_CACHE_DIR=str(cache), PYTHONHASHSEED=str(seed))
        assert done.returncode == 0, done.stderr
        found[run] = json.loads(done.stdout)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_a_trace_is_loaded_exactly_where_it_holds(runs, name):
    kind = name.partition("_")[0]
    recording = {
        "same": {"cold"},
        "settling": {"cold"},
        "seeded": {"cold", "reseeded"},
        "unstored": set(runs),
    }.get(kind, {"cold", "edited"})
    for run, reports in runs.items():
        report = reports[name]
        assert report["got"] == report["want"], run
        assert bool(report["recordings"]) == (run in recording), run
        assert report["native_calls"] == (kind == "settling" and run != "cold"), run
        assert report["graph_runs"] >= (1 if run in recording else report["replays"]), run
    if kind == "seeded":
        assert runs["cold"][name]["want"] != runs["reseeded"][name]["want"]
