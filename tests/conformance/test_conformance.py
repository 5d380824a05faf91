"""Differential cases: each runs eagerly and compiled, and the two must agree.

A case is a function `case_*(jit)` in a file under cases/. It wraps callables with
`jit(fn, **options)`, calls them, and returns whatever it observed. Three marks in its docstring
change what is asked of it:

    [one graph]     it is compiled with fullgraph=True
    [graphs<=N]     the backend may be handed at most N graphs, and at most 2N+2 calls may record
    [no graph]      it need not run any compiled graph (every other case must)
"""

import ast
import importlib.util
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch

import magneto
from support import CountingBackend, assert_same, seed

CASES = Path(__file__).parent / "cases"
BACKENDS = ["eager", "aot_eager", "inductor"]

# "file::case" fails with every backend, "file::case-backend" with that one; the value says why.
# An entry that starts to pass fails the suite until it is removed.
EXPECTED_FAILURES = {}


def case_labels():
    return [
        f"{file.stem}::{node.name.removeprefix('case_')}"
        for file in sorted(CASES.glob("*.py"))
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")
    ]


def parameters():
    for label in case_labels():
        for backend in BACKENDS:
            name = f"{label}-{backend}"
            marks = [pytest.mark.slow] if backend == "inductor" else []
            if reason := EXPECTED_FAILURES.get(name, EXPECTED_FAILURES.get(label)):
                marks.append(pytest.mark.xfail(reason=reason, strict=True))
            yield pytest.param(label, backend, id=name, marks=marks)


def load_case(label, monkeypatch):
    """From a new copy of its module, so that no case inherits another's globals."""
    stem, name = label.split("::")
    spec = importlib.util.spec_from_file_location(f"cases_{stem}", CASES / f"{stem}.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return getattr(module, f"case_{name}")


@pytest.fixture
def contained():
    """A case that fails half-way must not leave its modes to the next."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(1)
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        yield
    torch.set_num_threads(threads)
    torch.set_default_dtype(dtype)


@pytest.mark.parametrize(("label", "backend"), list(parameters()))
def test_case(label, backend, monkeypatch, contained):
    case = load_case(label, monkeypatch)
    marks = case.__doc__ or ""
    counter = CountingBackend(backend)

    def jit(fn, **options):
        options["backend"] = counter
        return magneto.compile(fn, fullgraph="[one graph]" in marks, **options)

    seed()
    want = case(lambda fn, **options: fn)
    seed()
    assert_same(case(jit), want, loose=backend == "inductor")
    assert counter.runs or "[no graph]" in marks, "no compiled graph ever ran"
    if found := re.search(r"\[graphs<=(\d+)\]", marks):
        limit = int(found[1])
        assert len(counter.graphs) <= limit
        assert magneto.stats().recordings <= 2 * limit + 2


def test_expected_failures_name_real_cases():
    labels = case_labels()
    names = {*labels, *(f"{label}-{backend}" for label in labels for backend in BACKENDS)}
    assert labels
    assert set(EXPECTED_FAILURES) <= names
