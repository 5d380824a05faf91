"""With one kind of guard left out, the differential test has to find a wrong answer."""

import re

import pytest
from fuzz_grammar import generate
from fuzz_runner import Mismatch, run

from magneto._record import aliasing
from magneto._record.facts import Facts
from magneto._trace import steps
from magneto._trace.checks import ABSENT


def without(is_dropped):
    def sabotage(monkeypatch):
        original = Facts.guard

        def guard(self, expression, *operands):
            if not is_dropped(expression, operands):
                original(self, expression, *operands)

        monkeypatch.setattr(Facts, "guard", guard)

    return sabotage


def without_expression(dropped):
    return without(lambda expression, operands: expression == dropped)


def is_class_absence(expression, operands):
    return expression == steps.IS and operands[1] is ABSENT


def is_sameness(expression, operands):
    return expression == steps.IS and isinstance(operands[1], steps.Step)


def without_distinctness(monkeypatch):
    monkeypatch.setattr(aliasing, "guard_aliases", lambda recorder: None)


# Each with a change that the guards in question are for, so that other cases need not be run.
SABOTAGE = {
    "values": (without_expression(steps.SAME_VALUE), r"\b[kz] = "),
    "absent keys": (without_expression(steps.LACKS), r"\.extra = |\.level = |\['.'\] = "),
    "absent class attributes": (without(is_class_absence), r"Base\.(n|extra) = "),
    "sameness": (without(is_sameness), r"\.peer = o|b = a|e = d|OTHER = o|y = x;"),
    "distinctness": (without_distinctness, r"b = a|e = d|OTHER = o|SLOTTED = p"),
    "lengths": (without_expression(steps.LENGTH_IS), r"[ab]\.append"),
    "keys": (without_expression(steps.NAMES_ARE), r"\b(d|TABLE)\[.*\] = |reversed\(d"),
    "types": (without_expression(steps.TYPE_IS), r"Derived\(|= Derived|Stack\(|v = "),
    "tensor metadata": (without_expression(steps.TENSOR_IS), r"rows\(|double"),
}


def gives_a_wrong_answer(case):
    try:
        run(case)
    except Mismatch as mismatch:
        return mismatch.__cause__ is None  # an exception would be too easy to notice
    return False


@pytest.mark.parametrize("guards", SABOTAGE)
def test_a_missing_guard_is_noticed(guards, monkeypatch):
    sabotage, change = SABOTAGE[guards]
    cases = map(generate, range(5000))
    relevant = (case for case in cases if re.search(change, "\n".join(case.changes)))
    with monkeypatch.context() as patches:
        sabotage(patches)
        caught = next(filter(gives_a_wrong_answer, relevant), None)
    assert caught is not None
    assert run(caught).replays > 0, "with the guards, the same case agrees"
