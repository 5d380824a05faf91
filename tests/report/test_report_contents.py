"""What the page and the Chrome trace say, and what they leave out."""

import itertools
import json
import linecache
import re

import pytest
from report_helpers import PROGRAM, X, define, run_program, words

import magneto
from magneto import _journal
from magneto._report import chrome_trace, collecting, collection, findings, listings, page, timeline
from magneto._runtime.traces import Origin, Trace


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    magneto.clear_records()
    return tmp_path / "out.html"


def made_up(seconds, *compiles):
    """A run of that length. A compile is its start, two lengths, and any builds."""
    run = collection.Collection()
    for number, (start, tracing, waiting, *builds) in enumerate(compiles, 1):
        record = _journal.Record("f\udc80", "inductor", _journal.RECORDED, "<f>", 1, number=number)
        record.started = run.started + start
        record.trace_seconds, record.backend_seconds = tracing, waiting
        compile = _journal.Compile(record, _journal.Costs())
        run.add(compile, Trace(Origin("f", "<f>", 1), None, None, {}))
        for asked, length in builds:
            _journal.note_kernels(compile, run.started + asked, length, False)
    run.close()
    run.ended = run.started + seconds
    return run


def test_hits_add_up_across_programs_and_not_across_traces(out, tmp_path):
    with collecting("out.html", None):
        run_program(tmp_path)
        magneto.reset()
        run_program(tmp_path)
    assert "30 hits program.py:4 if x.sum() > 0: Cause: Python needs" in words(out)
    assert "2 graph breaks hit 40 times" in words(out)
    assert "4 recompiles program.py:26 in fn" in words(out)


def test_a_recompile_is_taken_apart_into_its_changes():
    line = (
        "grad mode changed from True to False; v changed from 'a; b' to 'c', read at f\\n.py:3; "
        "w.a is no longer there, read at f\\n.py:30; and more"
    )
    record = _journal.Record("f", "eager", _journal.RECORDED, "f.py", 1, recompile=line)
    places = [("/home/f\n.py", line) for line in (3, 30, 3)]
    changes = [*findings.changes(_journal.Compile(record, _journal.Costs(), read_at=places))]
    assert [(each.subject, each.read_at) for each in changes] == [
        ("grad mode", None),
        ("v", places[0]),
        ("w.a", places[1]),
    ]
    assert changes[1].text == "v changed from 'a; b' to 'c'"


def test_sources_that_changed_vanished_or_never_were(out, tmp_path):
    with collecting("out.html", None):
        run_program(tmp_path, "edited.py"), run_program(tmp_path, "gone.py")
        magneto.compile(define(PROGRAM, "<never>"), backend="eager")(X, X.dtype)
        magneto.compile(abs, backend="eager")(X)
        (tmp_path / "edited.py").write_text("replacement = 1\n" * 40)
        (tmp_path / "gone.py").unlink()
        linecache.checkcache()
    text = words(out)
    assert "edited.py It was written while the program ran" in text and "replacement" not in text
    assert "gone.py It is not on disk" in text and "<never> Its text cannot be found" in text
    assert out.read_text().count("<mark>x.sum() &gt; 0</mark>") == 4
    assert "3 hits <never>:4 Cause: Python needs" in text
    assert linecache.getline(str(tmp_path / "edited.py"), 1) == "replacement = 1\n"


def test_what_is_left_out_is_said_and_its_breaks_still_count(out, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "MOST_COMPILES", 3)
    monkeypatch.setattr(collection, "MOST_TRACES", 1)
    monkeypatch.setattr(timeline, "MOST_ROWS", 2)
    with collecting("out.html", None):
        run_program(tmp_path)
    text, count = words(out), len(magneto.records())
    assert f"Only the first 3 compiles were kept. The other {count - 3} " in text
    assert f"{count - 1} traces of {count}" in text and "the rows of 1 compile," in text
    assert "5 hits program.py:27" in text
    markup = out.read_text()
    assert set(re.findall('href="#(.*?)"', markup)) <= set(re.findall(' id="(.*?)"', markup))


def test_a_long_graph_keeps_its_two_ends(out, monkeypatch):
    monkeypatch.setattr(listings, "MOST_CHARACTERS", 6000)
    source = "def fn(x):\n    for _ in range(300):\n        x = x.sin()\n    return x.cos()\n"
    with collecting("out.html", None):
        magneto.compile(define(source, "<long>"), backend="eager")(X)
    text = words(out)
    left_out = int(re.search(r"… (\d+) lines left out …", text)[1])
    assert left_out > 200 and text.count(".sin()") + left_out == 300
    assert "def graph(" in text and "return (cos,)" in text


def test_faults_reach_neither_the_call_nor_the_rest_of_the_page(out, tmp_path, monkeypatch):
    with collecting("out.html", None):
        with monkeypatch.context() as patch:
            patch.setattr(collection.Collection, "_admit", lambda *_: 1 / 0)
            assert magneto.compile(lambda x: x + 1, backend="eager")(X)[0] == 1
        run_program(tmp_path)
        monkeypatch.setattr(Trace, "__str__", lambda self: 1 / 0)
    assert "could not be printed: ZeroDivisionError" in words(out) and "15 hits" in words(out)


def test_thousands_of_compiles_make_a_small_page():
    count = collection.MOST_COMPILES + 5
    run = made_up(count, *[(start, 0.001, 0.001, (start, 0.5)) for start in range(count)])
    assert len(run.entries) == count - 5 and len(page.render(run)) < 500_000


def test_short_compiles_stay_apart_in_a_long_run():
    chart = timeline.Timeline(made_up(7200, (5, 0.01, 0), (3600, 0.02, 0), (3600.02, 0.01, 0)))
    first, second, third = (bars[0] for _, bars in chart.rows)
    assert [round(cut.seconds) for cut in chart.cuts] == [5, 3595, 3600]
    assert first.width > 20 and second.width == pytest.approx(2 * first.width, rel=0.01)
    assert first.left + first.width < second.left < third.left < 100 - third.width


def test_the_legend_has_what_is_drawn_and_one_row_is_not_folded():
    text = page.render(made_up(21, *[(start, 1, 0) for start in range(21)]))
    assert "swatch record" in text and "swatch kernels" not in text and 'class="more"' not in text
    text = page.render(made_up(22, *[(start, 1, 0, (start, 1)) for start in range(22)]))
    assert "swatch kernels" in text and "<summary>2 more</summary>" in text


def test_the_chrome_trace_has_each_compile_with_its_causes(out, tmp_path):
    with collecting(None, "out.json"):
        run_program(tmp_path)
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    compiles = [event for event in events if event.get("cat") == "compile"]
    for event, record in zip(compiles, magneto.records(), strict=True):
        seconds = record.trace_seconds + record.backend_seconds
        assert (event["ph"], event["name"], event["pid"]) == ("X", "fn", record.process)
        assert event["dur"] == pytest.approx(seconds * 1e6, abs=2)
        assert event["args"].get("recompile", "") == record.recompile
        assert event["args"].get("graph_break", "") == record.graph_break
    assert {event["name"] for event in events if event["ph"] == "i"} == {"recompile", "graph break"}


def test_slices_nest_and_builds_have_tracks_of_their_own():
    run = made_up(20, (1, 1, 1, (2, 9)), (2.5, 1, 0, (3, 9)), (5, 1, 1, (11.5, 1)))
    events = json.loads(chrome_trace.render(run))["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    builds = [(names[e["tid"]], e["ts"], e["dur"]) for e in events if e.get("cat") == "kernels"]
    assert builds == [("Kernels", 2e6, 9e6), ("Kernels (2)", 3e6, 9e6), ("Kernels", 11.5e6, 1e6)]
    slices = [(e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X"]
    for (track, start, end), (other, later, later_end) in itertools.permutations(slices, 2):
        assert track != other or not start < later < end < later_end
    assert {track for track, _, _ in slices} == set(names)
    assert r"f\udc80" in [event["name"] for event in events]
