"""explain, the causes of recompiles, records, logs, printed traces and profiler ranges."""

import csv
import enum
import io
import json
import linecache
import logging
import os
import random
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import magneto
from magneto._bytecode.instructions import NULL
from magneto._runtime.program import root
from magneto._trace import printing
from magneto._trace.checks import MISS
from support import CountingBackend, run_python

X = torch.arange(4.0)


@pytest.fixture(autouse=True)
def no_records():
    magneto.clear_records()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x).abs() + 1
        if y.sum() > 0:
            y = y.sqrt()
        return y


def define(source, filename="<defined>"):
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = {"torch": torch, "magneto": magneto}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["fn"]


# explain


def test_explain_of_one_graph():
    found = magneto.explain(lambda x, *, by: x.sin() * by)(X, by=2)
    assert (found.graph_count, found.graph_break_count, found.op_count) == (1, 0, 2)
    assert found.break_reasons == [] and found.ops_per_graph[0][0] == "sin"
    assert torch.equal(found.graphs[0](X)[0], X.sin() * 2)
    assert "by == 2" in found.out_guards
    assert found.compile_times["record"] > 0
    assert "1 graph, 0 graph breaks, 2 operations" in str(found)


def test_explain_shows_each_break_once():
    found = magneto.explain(nn.Sequential(Gated(), Gated(), Gated()))(X)
    [reason] = found.break_reasons
    assert (reason.hits, reason.filename, found.graph_break_count) == (3, __file__, 1)
    assert found.op_count == sum(map(len, found.ops_per_graph))
    assert f"test_api_insight.py:{reason.line}, hit 3 times\n" in str(found)
    assert "       if y.sum() > 0:\n          ^^^^^^^^^^^\n   Cause: Python needs" in str(found)
    assert "Remedy: Choose with torch.where" in repr(found)


def test_explain_fits_a_screen_however_many_breaks():
    for count in (5, 6, 7, 30):
        body = "".join(f"    x = x + float(x.sum() > {i} or 0)\n" for i in range(count))
        found = magneto.explain(define(f"def fn(x):\n{body}    return x\n"))(X)
        assert found.graph_break_count == count
        assert len(str(found).splitlines()) <= 40
        assert (f"\n{count}. " in str(found)) == (count < 30)
    assert re.search(r"and \d+ more in break_reasons", str(found))


def test_the_underline_counts_columns_and_the_notebook_gets_text():
    line = 'return ("<b>漢é</b>", x.cos() if x.sum() > 0 else x)'
    found = magneto.explain(define(f"def fn(x):\n    {line}\n", "<i>file"))(X)
    assert found.break_reasons[0].underlined() == [line, " " * 33 + "^" * 11]
    page = found._repr_html_()
    assert "<u><b>x.sum() &gt; 0</b></u>" in page and "&lt;b&gt;漢é" in page
    assert "<i>" not in page and "&lt;i&gt;file" in page


def test_explain_disturbs_nothing():
    backend, calls = CountingBackend(), []

    def fn(x):
        calls.append(1)
        return Gated.forward(model, x)

    model = Gated()
    compiled = magneto.compile(fn, backend=backend, fullgraph=False)
    compiled(X), compiled(X)
    magneto.wait()

    def state():
        files = sorted(Path(os.environ["MAGNETO_CACHE_DIR"]).rglob("*"))
        return magneto.stats(), magneto.records(), len(backend.graphs), backend.runs, files

    before = state()
    for target in (compiled, fn, magneto.compile(fn, fullgraph=True)):
        assert magneto.explain(target)(torch.ones(3, 4)).graph_count == 2
    magneto.wait()
    assert state() == before and len(calls) == 5
    compiled(X)
    assert magneto.stats(compiled).recordings == 1


def test_explain_follows_compiled_code_that_native_code_calls():
    inner = magneto.compile(lambda x: x.cos(), backend="eager")
    found = magneto.explain(lambda x: torch.compiler.disable(inner)(x.sin()))(X)
    assert ["cos"] in found.ops_per_graph and magneto.stats(inner).calls == 0


def test_explain_passes_errors_on():
    with pytest.raises(ZeroDivisionError):
        magneto.explain(lambda x: x + 1 // 0)(X)
    with pytest.raises(TypeError, match="magneto.explain takes a module"):
        magneto.explain(3)
    assert not magneto._stances.unusual


def test_explain_of_a_small_encoder_is_one_screen():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(4))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
                if x.abs().max() > 100:
                    x = x / 2
            return x

    found = magneto.explain(Encoder())(torch.randn(3, 2, 8))
    assert [each.hits for each in found.break_reasons] == [4]
    assert len(str(found).splitlines()) <= 15


# Recompiles


class Mode(enum.Enum):
    FAST, SLOW = 1, 2


class Holder:
    def __init__(self, **fields):
        vars(self).update(fields)

    def __repr__(self):
        raise AssertionError("no code of the user's may run")


@pytest.mark.parametrize(
    ("expression", "first", "second", "change"),
    [
        ("v + 1", X, torch.ones(2, 4), "v.shape changed from [4] to [2, 4]"),
        ("v + 1", X, X.long(), "v.dtype changed from torch.float32 to torch.int64"),
        ("v + 1", X, torch.ones(8)[::2], "v.stride() changed from (1,) to (2,)"),
        ("v + 1", X, X.clone().requires_grad_(), "v.requires_grad changed from False to True"),
        ("x * v", 2, 3, "v changed from 2 to 3"),
        ("x * v", 2, 2.5, "v changed from 2 to 2.5"),
        ("x + (v == 'a')", "a", "b\nc", r"v changed from 'a' to 'b\nc'"),
        ("x + (v is None)", None, X, "v changed from None to a Tensor"),
        ("x + (v is None)", X, None, "v changed from something else to None"),
        ("x + sum(v)", [X], [X, X], "len(v) changed from 1 to 2"),
        ("x + sum(v)", [X], (X,), "type(v) changed from list to tuple"),
        ("x + len([*v])", {"a": 1}, {"b": 1}, "the keys of v changed from ['a'] to ['b']"),
        ("v(x)", torch.relu, torch.tanh, "v changed from relu to tanh"),
        ("x + v.value", Mode.FAST, Mode.SLOW, "changed from 1 to 2"),
        ("x * v.scale", Holder(scale=1), Holder(scale=4), "v.scale changed from 1 to 4"),
        ("x * getattr(v, 'a', 1)", Holder(a=2), Holder(), "v.a is no longer there"),
        ("x * v.get('a', 1)", {}, {"a": 2}, "'a' has been added to v"),
    ],
)
def test_a_recompile_says_what_changed_and_where(expression, first, second, change):
    fn = define(f"def fn(x, v):\n    x = x.neg()\n    y = {expression}\n    return y.neg()\n")
    compiled = magneto.compile(fn, backend="eager")
    compiled(X + 1, first), compiled(X + 1, second)
    first, second = magneto.records()
    assert first.recompile == ""
    assert second.recompile.endswith(f"{change}, read at <defined>:3")


def test_a_recompile_names_the_test_on_a_size():
    fn = define("def fn(x):\n    return x.sin() if x.size(0) + 1 > 6 else x.cos()\n")
    compiled = magneto.compile(fn, backend="eager", dynamic=True)
    compiled(torch.ones(3)), compiled(torch.ones(9))
    change = "(x.size(0) + 1) > 6 changed from False to True, read at <defined>:2"
    assert magneto.records()[-1].recompile == change


def test_a_recompile_is_explained_against_the_closest_trace():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    compiled = magneto.compile(lambda x: model(x), backend="eager", dynamic=False)
    compiled(X)
    with torch.no_grad():
        compiled(X)
        compiled(torch.ones(2, 4))
    model.eval()
    compiled(X)
    causes = [record.recompile.partition(", read at")[0] for record in magneto.records()]
    assert causes[1:3] == [
        "grad mode changed from True to False",
        "x.shape changed from [4] to [2, 4]",
    ]
    assert causes[3].endswith(".1.training changed from True to False")


# Stats and records


def test_stats_give_hits_tier_and_times():
    compiled = magneto.compile(Gated(), backend="eager")
    assert magneto.stats(compiled).tier == 0
    for x in (X, X, X, X.unsqueeze(0)):
        compiled(x)
    stats = magneto.stats(compiled)
    assert (stats.hits, stats.misses, stats.tier, stats.cached_traces) == (2, 2, 2, 0)
    assert stats.record_seconds == pytest.approx(sum(r.trace_seconds for r in magneto.records()))
    assert stats.backend_seconds > 0 == stats.load_seconds
    assert (magneto.Stats(tier=1) + stats + magneto.Stats()).tier == 1
    assert str(stats).splitlines()[:2] == [
        "Calls: 4 (2 replayed, 2 recorded, 0 uncompiled)",
        f"Graphs: {stats.graphs} at tier 2; runs: {stats.graph_runs}; breaks: {stats.graph_breaks}",
    ]


def test_stats_and_records_show_the_cache(tmp_path):
    source = """
        import torch, magneto

        compiled = magneto.compile(lambda x: x.sin() + 1)
        compiled(torch.ones(4))
        before = magneto.stats(compiled).tier
        magneto.wait()
        s, [record] = magneto.stats(compiled), magneto.records()
        print(before, s.tier, s.cached_traces, s.built_kernels, s.cached_kernels, end=" ")
        print(record.origin, record.kernels, s.kernel_seconds > 0, s.load_seconds > 0)
    """
    environment = {"MAGNETO_CACHE_DIR": str(tmp_path / "cache"), "MAGNETO_BACKGROUND": None}
    cold, warm = (run_python(source, tmp_path, **environment) for _ in range(2))
    assert cold.stdout == "1 2 0 1 0 recorded built True False\n", cold.stderr
    assert warm.stdout == "2 2 1 0 1 loaded cached True True\n", warm.stderr


def test_records_are_bounded_and_can_be_cleared():
    compiled = magneto.compile(lambda x: x + 1, backend="eager", dynamic=False)
    with magneto.config.patch(record_limit=3):
        for size in range(2, 8):
            compiled(torch.ones(size))
        records = magneto.records()
    assert [r.number - records[0].number for r in records] == [0, 1, 2]
    assert "to [7]" in records[-1].recompile and records[-1].op_count == 1
    magneto.clear_records()
    assert magneto.records() == [] and magneto.stats(compiled).recordings == 6


def test_records_keep_nothing_alive():
    model = nn.Linear(4, 4)
    compiled = magneto.compile(model, backend="eager")
    compiled(X), compiled(x := X.unsqueeze(0))
    references = weakref.ref(model.weight), weakref.ref(x)
    magneto.wait()
    del model, compiled, x
    assert [each() for each in references] == [None, None] and len(magneto.records()) == 2


@pytest.mark.parametrize("name", ["=SUM(A1)", "+1", "-1", "@x", " =1", "\t=1"])
def test_exports_keep_text_as_text(name, tmp_path):
    def fn(x):
        return x + 1

    fn.__qualname__ = name = name + ',"\n\udc80'
    magneto.compile(fn, backend="eager")(X)
    records = magneto.records()
    [row] = csv.DictReader(io.StringIO(records.to_csv(tmp_path / "out.csv"), newline=""))
    assert row["function"] == f"'{name}" and row["op_count"] == "1"
    assert (tmp_path / "out.csv").read_bytes().startswith(b"function,backend,")
    records.to_json(tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == [vars(records[0])]


# Logs


def test_logging_is_quiet_until_asked(capsys, caplog):
    def work():
        magneto.reset()
        compiled = magneto.compile(Gated(), backend="eager")
        compiled(X), compiled(X.unsqueeze(0))
        return capsys.readouterr().err

    with caplog.at_level(logging.DEBUG):
        assert work() == "" and not [r for r in caplog.records if r.name.startswith("magneto")]
    with magneto.config.patch(log="breaks,recompiles"):
        text = work()
    assert text.count("[magneto.breaks]") == 1 and "if y.sum() > 0:" in text
    assert "[magneto.recompiles] Gated: x.shape changed from [4] to [1, 4], read at" in text
    assert "[magneto.guards]" not in text
    with magneto.config.patch(log="guards graphs"):
        text = work()
    assert "\n    x is float32[4], strides (1,)\n" in text and 'sqrt: "float32[4]" =' in text
    assert work() == ""
    with caplog.at_level(logging.INFO, "magneto"):
        assert work() == ""
    assert {r.name for r in caplog.records} >= {"magneto.breaks", "magneto.recompiles"}


# Traces


def test_a_printed_trace_is_python_that_replays_the_call():
    log, model = [], Gated()

    def fn(x, scale, names):
        y = model.linear(x) * scale * random.uniform(1, 1)
        log.append((y, names["a\n'b"]))
        return {"y": y, "size": x.shape[0] + 1}

    compiled, names = magneto.compile(fn, backend="eager", fullgraph=True), {"a\n'b": 5}
    compiled(torch.ones(2, 4), 2.0, names), compiled(torch.ones(3, 4), 3.0, names)
    trace = magneto.traces(compiled)[-1]
    assert len(magneto.traces(fn)) == 2 and trace.graph_break is None
    for part in ('x: "float32[?, 4]"', 'linear: "float32~[3, 4]" =', "# Guards", "# Effects"):
        assert part in str(trace)

    namespace = trace.graph.forward.__globals__ | printing.replay_text(trace._segment)[1]
    exec(str(trace), namespace)

    def replay(*args):
        return namespace["replay"](((root, NULL, NULL, fn, args, {}),), None)

    x = torch.randn(5, 4)
    got = replay(x, 4.0, names)
    assert torch.equal(got["y"], model.linear(x) * 4.0) and got["size"] == 6
    assert log[-1] == (got["y"], 5)
    assert replay(x.double(), 4.0, names) is MISS


def test_traces_with_breaks_and_subgraphs_print():
    def fn(x):
        y = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))
        magneto.graph_break()
        with torch.no_grad():
            return y.max(0), y.nonzero()

    compiled = magneto.compile(fn, backend="eager")
    compiled(X), compiled(X)
    first, second = magneto.traces(compiled)
    assert first.graph_break.hits == 2 and first.graph_break.kind == "requested"
    assert "    def subgraph_1(" in str(first) and 'nonzero: "int64[?, ?]"' in str(second)
    for trace in (first, second):
        compile(str(trace), "<trace>", "exec")


# The profiler


def test_compiles_and_calls_show_in_the_profiler():
    compiled = magneto.compile(Gated(), backend="eager")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(6):
            compiled(X)
    names = [event.name for event in profile.events()]
    assert [names.count(f"Magneto{verb}: Gated") for verb in ("", " record", " compile")] == [
        6,
        2,
        2,
    ]
    last = [event for event in profile.events() if event.name == "aten::sqrt"][-1]
    assert last.cpu_parent.name == "Magneto: Gated"
    assert magneto.stats(compiled).recordings == 1
