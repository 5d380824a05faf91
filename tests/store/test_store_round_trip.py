"""A loaded segment is the recorded one, down to what only compilers read."""

import functools
import gc
import weakref

import pytest
import torch
from torch import nn

import magneto
from magneto._runtime import dispatcher, persistence, shelves
from magneto._store import index, upkeep
from magneto._trace.naming import describe
from magneto._trace.source import render
from support import CountingBackend, assert_same, run_python


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MAGNETO_CACHE_DIR", str(tmp_path / "cache"))


def start_afresh():
    """As a new process does, but with the same objects."""
    magneto.wait()
    magneto.reset()
    shelves.read_all_again()


def entry_segment(target):
    [program] = dispatcher._programs[dispatcher.family_of(target)].values()
    return program.entry.replays[0].segment


def scope_of(scope):
    module = scope.module and (describe(scope.module[0]), scope.module[1].ref())
    return scope._replace(caller=scope.caller and scope_of(scope.caller), module=module)


def everything(segment):
    graph = segment.graph
    nodes = [(node.kind, node.result, node.variance) for node in graph.inputs + graph.nodes]
    scopes = [node.scope and scope_of(node.scope) for node in graph.nodes]
    return render(segment)[0], graph.structure(), graph.regions(), nodes, scopes, segment.traits


@magneto.nested_compile_region
def region(x):
    return x.tanh()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 4), nn.BatchNorm1d(4)

    def forward(self, ids):
        return region(region(nn.functional.dropout(self.norm(self.table(ids)))))


def marked():
    ids = torch.arange(6)
    magneto.mark_dynamic(ids, 0, specialize_on=[4, is_even])
    return ids


def is_even(size):
    return size % 2 == 0


def test_results_scopes_and_traits_survive():
    model, backend = Stateful(), CountingBackend()
    magneto.compile(model, backend=backend)(marked())
    recorded = everything(entry_segment(model))
    traits = recorded[-1]
    assert traits.written and traits.saved and traits.is_random and traits.specialize_on
    start_afresh()
    magneto.compile(model, backend=backend)(marked())
    assert (magneto.stats().recordings, backend.runs) == (0, 1)
    assert everything(entry_segment(model)) == recorded


def test_a_backend_is_given_the_same_inputs():
    seen = []

    def backend(gm, examples):
        labels = [node.meta.get("magneto_input") for node in gm.graph.nodes]
        seen.append((gm.code, labels, [(e.shape, e.stride(), e.requires_grad) for e in examples]))
        return gm.forward

    model, x = nn.Linear(3, 2), torch.ones(3, 4).t()
    for recordings in (1, 0):
        assert_same(magneto.compile(model, backend=backend)(x), model(x))
        assert magneto.stats().recordings == recordings
        start_afresh()
    assert seen[0] == seen[1]


def test_a_loaded_trace_is_guarded_and_keeps_nothing_alive():
    class Scaled:
        def __call__(self, x):
            return x * 2

    x = torch.ones(2)
    magneto.compile(Scaled(), backend="eager")(x)
    start_afresh()
    compiled = magneto.compile(Scaled(), backend="eager")
    assert [compiled(x)[0] for _ in range(3)] == [2, 2, 2] and magneto.stats().recordings == 0
    Scaled.__call__ = lambda self, x: x * 5
    assert compiled(x)[0] == 5 and magneto.stats().recordings == 1
    magneto.wait()
    held = weakref.ref(Scaled), weakref.ref(x)
    del Scaled, compiled, x
    gc.collect()
    assert [each() for each in held] == [None, None]


def test_code_that_asks_whether_it_is_traced_never_waits_natively_for_a_cache():
    gain = functools.cache(lambda: 2)
    compiled = magneto.compile(lambda x: x * gain() + magneto.is_compiling(), backend="eager")
    for _ in range(2):
        gain.cache_clear()
        assert compiled(torch.ones(1)) == 3 and magneto.stats().recordings == 1
        start_afresh()


@pytest.mark.parametrize("seed, recordings", [("", 1), ("random", 1), ("7", 0)])
def test_a_hash_is_stored_only_under_a_chosen_seed(monkeypatch, seed, recordings):
    monkeypatch.setenv("PYTHONHASHSEED", seed)
    compiled = magneto.compile(lambda x: x + hash("a") % 2, backend="eager")
    compiled(torch.ones(1))
    start_afresh()
    assert compiled(torch.ones(1)) == 1 + hash("a") % 2
    assert magneto.stats().recordings == recordings


def test_a_trace_whose_guess_has_failed_is_passed_over():
    def fn(x):
        return x[x.nonzero().squeeze()] * 2

    compiled, several = magneto.compile(fn, backend="eager"), torch.ones(3)
    compiled(several)
    assert entry_segment(fn).traits.guesses
    compiled(torch.eye(3)[0]), compiled(several)
    start_afresh()
    assert_same(magneto.compile(fn, backend="eager")(several), fn(several))
    assert not entry_segment(fn).traits.guesses and magneto.stats().recordings == 0


def test_traces_that_no_process_uses_are_dropped(monkeypatch):
    monkeypatch.setattr(index, "MAX_AGE", 2)
    compiled = magneto.compile(lambda x: x + 1, backend="eager", dynamic=False)
    for size in range(2, 9):
        compiled(torch.ones(1)), compiled(torch.ones(size))
        assert magneto.stats().recordings == (2 if size == 2 else 1)
        start_afresh()
    assert len([item for item in upkeep.items() if item.kind == "traces"]) == 4


def test_a_fault_while_saving_costs_only_the_entry(monkeypatch):
    monkeypatch.delenv("MAGNETO_STRICT")
    monkeypatch.setattr(persistence, "_save_recording", lambda *args: 1 / 0)
    assert magneto.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
    with pytest.warns(magneto.MagnetoWarning, match="failed to save a trace"):
        magneto.wait()


def test_a_warm_start_loads_neither_the_recorder_nor_sympy(tmp_path):
    source = """
        import sys, numpy, torch, magneto

        layers = torch.nn.ModuleList([torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)])

        @magneto.compile(backend="eager")
        def fn(x, offset):
            for number, layer in enumerate(layers):
                x = layer(x) + number + hasattr(layer, "absent")
            print("", end="")
            return x + torch.from_numpy(offset * 2)

        for rows in (2, 3, 4):
            fn(torch.ones(rows, 3), numpy.ones(3))
        counts = magneto.stats()
        print(counts.recordings, counts.graph_runs, {"magneto._record", "sympy"} & {*sys.modules})
    """
    assert run_python(source, tmp_path).stdout.startswith("2 1 ")
    warm = run_python(source, tmp_path)
    assert warm.stdout == "0 3 set()\n", warm.stderr
    # What was saved as the process ended serves an edited script, which records just once.
    edited = run_python(source.replace("offset * 2", "offset * 3"), tmp_path)
    assert edited.stdout.startswith("1 2 "), edited.stderr
