"""What Python 3.15 adds to the language, as text that any version can collect."""

import sys
import textwrap
import types

import pytest
import torch

import magneto
from support import assert_same, check

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


def module_of(source):
    module = types.ModuleType("program")
    exec(compile(textwrap.dedent(source), "program.py", "exec"), vars(module))
    return module


def expression(text):
    source = f"""
        import collections, types
        TABLE = frozendict(a=1, b=2)

        def named(**keywords):
            return keywords

        def f(x, given):
            try:
                found = {text}
            except Exception as error:
                found = type(error), str(error)
            return x + 1, found
    """
    return module_of(source).f


@pytest.mark.parametrize(
    "text",
    [
        "[*row for row in given]",
        "[*(x * n for n in row) for row in given if row]",
        "{*row for row in given}",
        "{**{n: x * n for n in row} for row in given}",
        "list(*row for row in given)",
        "sum((*row for row in given), x)",
        "[*n for n in given[0]]",
        "{*n for n in given[0]}",
        "{**row for row in given}",
        "named(**given)",
        "set(n % 2 for row in given for n in row)",
        "(n for n in len(given))",
    ],
)
def test_comprehensions(text):
    check(expression(text), torch.ones(2), [[1, 2], (), range(3, 5)], fullgraph=True)


@pytest.mark.parametrize(
    "text",
    [
        "given['w'] * TABLE['b'], given.get('z', 5), 'w' in given, len(given), bool(given)",
        "given['z']",
        "list(given), list(reversed(given)), [*given.values()], [k for k, _ in given.items()]",
        "named(**given), {**given, **TABLE}, dict(given)",
        "dict(frozendict(given, y=x * 2)), frozendict([(1, 2)], k=[3]), frozendict()",
        "frozendict(given) is given, given.copy() is given, (given | {}) is given",
        "TABLE | {'c': 3}, {'c': 3} | TABLE, TABLE | TABLE, collections.OrderedDict(c=3) | TABLE",
        "TABLE | [1]",
        "TABLE == {'a': 1, 'b': 2}, {'a': 1} == TABLE, TABLE != frozendict(b=2, a=1), TABLE == 1",
        "isinstance(given, dict), isinstance(given, collections.abc.Mapping)",
        "TABLE.keys() & {'a'}",
    ],
)
def test_frozendict(text):
    given = eval("frozendict")(w=torch.ones(1), n=3)
    check(expression(text), torch.ones(2), given, fullgraph=True)


def test_a_frozendict_is_matched_and_guarded_by_its_entries():
    program = module_of("""
        def f(x, settings):
            match settings:
                case {"scale": scale, **rest}:
                    return x * scale, rest
            return x - 1, None

        CASES = [frozendict(scale=2, a=1), frozendict(scale=3, a=1), frozendict(a=1)]
    """)
    compiled, x = magneto.compile(program.f, backend="eager", fullgraph=True), torch.ones(2)
    for settings in program.CASES * 2:
        assert_same(compiled(x, settings | {}), program.f(x, settings))
    assert_same(compiled(x, type(settings)(a=1)), (x - 1, None))
    stats = magneto.stats(compiled)
    assert (stats.recordings, stats.replays) == (3, 4)


def test_a_sentinel_is_compared_by_identity():
    program = module_of("""
        UNSET = sentinel("UNSET")

        def f(x, scale=UNSET):
            return x + 1 if scale is UNSET else x * scale
    """)
    check(program.f, torch.ones(2), fullgraph=True)
    check(program.f, torch.ones(2), 3, fullgraph=True)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The name of a package that has never been imported."""
    name = f"unused_{tmp_path.name}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("SCALE = 3\nlazy from .part import SHIFT\n")
    (tmp_path / name / "part.py").write_text("SHIFT = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    for loaded in (name, f"{name}.part"):
        sys.modules.pop(loaded, None)


@pytest.mark.parametrize(
    ("statement", "use"),
    [
        ("lazy import {}", "{}.SCALE"),
        ("lazy from {} import SCALE", "SCALE"),
        ("lazy import {}.part", "{}.part.SHIFT"),
        ("import {}", "{}.SHIFT"),
        ("import {}", "getattr({}, 'SHIFT', 0)"),
    ],
)
def test_a_lazy_import_takes_effect_without_a_break(package, statement, use):
    program = module_of(f"{statement}\ndef f(x): return x * {use}".replace("{}", package))
    compiled, x = magneto.compile(program.f, backend="eager", fullgraph=True), torch.ones(2)
    assert f"{package}.part" not in sys.modules
    for _ in range(3):
        assert_same(compiled(x), x * 3)
    stats = magneto.stats(compiled)
    assert (stats.recordings, stats.replays, stats.graph_runs) == (1, 2, 2)


def test_a_lazy_import_is_guarded_even_if_only_passed_on(package):
    compiled = magneto.compile(lambda module: module.SCALE, backend="eager", fullgraph=True)
    for _ in range(2):
        assert compiled(module_of(f"lazy from {package} import SCALE")) == 3
    assert magneto.stats(compiled).native_calls == 0


def test_a_lazy_import_on_a_path_not_taken_stays_undone(package):
    program = module_of(f"lazy import {package}\ndef f(x, on): return x * (on and {package}.SCALE)")
    check(program.f, torch.ones(2), False, fullgraph=True)
    assert package not in sys.modules


def test_a_failing_lazy_import_reaches_the_handler(package):
    program = module_of(f"""
        lazy from {package} import absent

        def f(x):
            try:
                return x * absent
            except ImportError as error:
                return x + 1, error.name
    """)
    check(program.f, torch.ones(2), graphs=1)


def test_a_generator_reports_its_state():
    program = module_of("""
        def f(x):
            numbers = (n for n in range(2))
            states = [numbers.gi_state]
            next(numbers)
            states.append(numbers.gi_state)
            list(numbers)
            return x + 1, [*states, numbers.gi_state]
    """)
    compiled, x = magneto.compile(program.f, backend="eager"), torch.ones(2)
    for _ in range(3):
        assert_same(compiled(x), program.f(x))
    assert magneto.stats(compiled).graph_runs > 0
