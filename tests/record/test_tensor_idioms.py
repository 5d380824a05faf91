"""Each idiom is one graph, and leaves what eager leaves: results, state and gradients."""

import pytest
import torch
from tensor_idioms import IDIOMS
from torch.utils import _pytree as pytree

import magneto
from support import CountingBackend, assert_same, seed

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = 4
SETTING_UP = {"table_built_once", "attributes_on_tensors", "buffers_on_the_fly"}
SETTING_UP |= {
    "parameter_in_forward",
    "hooks",
    "freezing_in_forward",
}  # the first call adds what later ones find
# One graph for the recorder, which Inductor refuses: it mixes up two numbers from tensors.
NEEDING_VALUES = {("computed_indices", "inductor", False)}


def history(model, call, training):
    seen = []
    for step in range(CALLS):
        seed(step)
        with torch.set_grad_enabled(training):
            result = call(torch.randn(2, 4, 6))
        tensors = [each for each in pytree.tree_leaves(result) if isinstance(each, torch.Tensor)]
        if training and (losses := [t.square().mean() for t in tensors if t.requires_grad]):
            sum(losses).backward()
        grads = [each.grad for each in (*model.parameters(), *tensors) if each.is_leaf]
        kinds = [type(each) for each in tensors]
        state = [result, kinds, dict(model.state_dict()), grads, torch.rand(1)]
        seen.append(pytree.tree_map_only(torch.Tensor, torch.clone, state))
        model.zero_grad()
    return seen


@pytest.mark.parametrize(
    ("backend", "training"),
    [
        ("eager", False),
        ("eager", True),
        ("aot_eager", True),
        pytest.param("aot_eager", False, marks=pytest.mark.slow),
        pytest.param("inductor", False, marks=pytest.mark.slow),
        pytest.param("inductor", True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", IDIOMS)
def test_idiom_is_one_graph(name, backend, training):
    def build():
        seed()
        return IDIOMS[name]().train(training)

    reference, model, counter = build(), build(), CountingBackend(backend)
    is_whole = (name, backend, training) not in NEEDING_VALUES
    compiled = magneto.compile(model, backend=counter, fullgraph=is_whole)
    want = history(reference, reference, training)
    assert_same(history(model, compiled, training), want, loose=backend == "inductor")
    if not is_whole:
        assert counter.runs > 0
        return
    recordings = magneto.stats(compiled).recordings
    assert recordings <= 1 + (name in SETTING_UP)
    assert counter.runs == CALLS - recordings
