"""A graph that holds others, in each form that graphs take."""

import operator
import pickle

import torch

from magneto._backends.variants import SavedGraph
from magneto._tiers import names
from magneto._tiers.listing import Listing
from magneto._trace.graph import FUNCTION, INPUT, METHOD, SUBGRAPH, Graph, Node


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
