"""A graph that holds others, in each form that graphs take."""

import operator
import pickle

import pytest
import torch

import magneto
from magneto._backends.variants import SavedGraph
from magneto._cuda_graphs.facts import graph_facts
from magneto._tiers import names
from magneto._tiers.listing import Listing
from magneto._torch import ambient
from magneto._trace.graph import FUNCTION, INPUT, METHOD, SUBGRAPH, Graph, Node
from magneto._trace.segment import GraphTraits
from support import run_python


def arm(method):
    x = Node(INPUT, None)
    y = Node(METHOD, method, (x,))
    return Node(SUBGRAPH, Graph([x], [y], [y]))


def choice(first, second):
    flag, x = Node(INPUT, None), Node(INPUT, None)
    arms = [arm(first), arm(second)]
    call = Node(FUNCTION, torch.ops.higher_order.cond, (flag, *arms, (x,)))
    part = Node(FUNCTION, operator.getitem, (call, 0))
    return Graph([flag, x], [*arms, call, part], [part])


def test_every_form_runs_both_subgraphs():
    graph, x = choice("sin", "cos"), torch.randn(3)
    listing = pickle.loads(names.dumps(Listing.of(graph, {})))
    rebuilt = SavedGraph(graph.to_fx()).rebuild()
    forms = graph.to_fx(), listing.forward, listing.to_fx(), rebuilt
    for run in (*forms, Listing.of_fx(rebuilt.graph).forward):
        assert torch.equal(run(torch.tensor(True), x)[0], x.sin())
        assert torch.equal(run(torch.tensor(False), x)[0], x.cos())


def test_graphs_are_told_apart_by_their_subgraphs():
    one, same, other = choice("sin", "cos"), choice("sin", "cos"), choice("sin", "tan")
    assert one.structure() == same.structure() != other.structure()
    one, same, other = (Listing.of(each, {}).identity for each in (one, same, other))
    assert one == same != other


def test_a_saved_graph_keeps_its_subgraphs_from_a_backend():
    gm = choice("sin", "cos").to_fx()
    saved = SavedGraph(gm)
    for child in (gm.subgraph_0, saved.rebuild().subgraph_0):
        [call] = child.graph.find_nodes(op=METHOD, target="sin")
        call.target = "tan"
        child.recompile()
    x = torch.randn(3)
    assert torch.equal(saved.forward(torch.tensor(True), x)[0], x.sin())


def test_a_graph_that_decides_is_never_a_cuda_graph():
    graph = choice("sin", "cos")
    for node in (*graph.inputs, *graph.outputs):
        node.result = (3,), torch.float32, torch.device("cuda", 0)
    modes = ambient.Ambient(*ambient.current())
    assert "cannot be replayed" in graph_facts(graph, GraphTraits(), modes, may_time=False).obstacle


PROGRAM = """
    import sys
    import torch
    import magneto

    weight = torch.full((3,), 2.0)

    def choose(x):
        return torch.cond(x.sum() > 0, lambda t: t * weight, torch.neg, (x,))

    def repeat(x):
        state = torch.tensor(0), x
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * weight), state)[1]

    for function, values in ((choose, (1, -3)), (repeat, (1, 2))):
        compiled = magneto.compile(function, backend=BACKEND, fullgraph=True)
        results = [compiled(torch.ones(3) * value)[0].item() for value in values]
        print(results, magneto.stats(compiled).recordings)
    print("torch._inductor.compile_fx" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_another_process_needs_no_recording_and_no_compiler(backend, tmp_path):
    """Neither graph has a key in torch's caches, and one worker must still tell them apart."""
    for recordings in (1, 0):
        source = PROGRAM.replace("BACKEND", repr(backend))
        done = run_python(source, tmp_path, MAGNETO_CACHE_DIR=str(tmp_path / "cache"))
        assert done.stdout == f"[2.0, 3.0] {recordings}\n[8.0, 16.0] {recordings}\nFalse\n", done


@pytest.mark.gpu
def test_an_arm_that_does_not_run_asserts_nothing_on_a_gpu():
    table = torch.arange(4.0, device="cuda")

    @magneto.compile(fullgraph=True)
    def look_up(index):
        return torch.cond(index.max() < 4, lambda: table[index], lambda: -index.float())

    for value in 6 * (9, 3):
        assert look_up(torch.tensor([value], device="cuda")).item() == (3 if value == 3 else -9)
    assert magneto.stats(look_up).graph_runs == 11
