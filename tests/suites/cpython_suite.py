"""Runs tests from CPython's own `test` package through Magneto, and prints the counts.

    python tests/suites/cpython_suite.py [-v] [--stress] [NAME ...]

A name is `language`, `library`, a module such as `scope`, or a test such as `scope.Class.test`.

Each test that passes natively runs twice more under `magneto.compile`: to record, and then on a
fresh instance to replay. A doctest counts as one test, with each example compiled as a function.
Stress tests, which make over 10,000 calls, take minutes to record and run only with `--stress`.
Where Python comes without the package, MAGNETO_CPYTHON_TESTS names a copy's `test` folder.
Debian ships one in two parts: unpack libpython3.X-testsuite over libpython3.X-stdlib.
"""

import ast
import builtins
import contextlib
import doctest
import functools
import gc
import importlib
import importlib.util
import inspect
import io
import itertools
import os
import signal
import symtable
import sys
import tempfile
import time
import tomllib
import types
import unittest
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import magneto

LANGUAGE = """
    grammar exceptions exception_group exception_variations except_star baseexception raise with
    contextlib generators genexps yield_from generator_stop listcomps setcomps dictcomps scope patma
    class descr descrtut super property metaclass subclassinit isinstance typechecks abc augassign
    binop unary richcmp compare contains index bool unpack unpack_ex extcall keywordonlyarg
    positional_only_arg named_expressions fstring iter iterlen decorators funcattrs opcodes
    type_params type_aliases type_annotations tstring lazy_import
""".split()
LIBRARY = """
    dict dictviews list tuple set slice range enumerate builtin sort dataclasses enum functools
    itertools operator collections defaultdict deque ordered_dict copy heapq bisect
""".split()
MODULES = LANGUAGE + LIBRARY
SECONDS_PER_RUN = int(os.environ.get("MAGNETO_CPYTHON_SECONDS", 60))

PASSED, HANDED_BACK, FAILED = "passed", "passed, partly native", "failed"
NOT_INTERPRETED, NOT_NATIVE = "never interpreted", "skipped or failed natively"
STRESS = "stress, left out"
STRESS_CALLS = 10_000


def find_tests():
    """Makes the `test` package importable; False if this Python has none with its tests in it."""
    if (folder := os.environ.get("MAGNETO_CPYTHON_TESTS")) and "test" not in sys.modules:
        spec = importlib.util.spec_from_file_location("test", Path(folder, "__init__.py"))
        sys.modules["test"] = importlib.util.module_from_spec(spec)
    return has_module("grammar")


def has_module(name):
    return bool(importlib.util.find_spec("test") and importlib.util.find_spec(f"test.test_{name}"))


def known_failures():
    """The reason for each test that may fail."""
    kinds = tomllib.loads(Path(__file__).with_name("cpython_failures.toml").read_text())
    return {name: kind["reason"] for kind in kinds.values() for name in kind["tests"]}


class _TimedOut(BaseException):
    pass


def _time_out(*_):
    raise _TimedOut


class _Result(unittest.TestResult):
    recursion_limit, builtins = sys.getrecursionlimit(), dict(vars(builtins))

    def addError(self, test, error):
        # The test may have failed before it could put these back.
        sys.setrecursionlimit(self.recursion_limit)
        builtins.__dict__.update(self.builtins)
        super().addError(test, error)


def _problem(case):
    """Runs the test with its fixtures. Gives what went wrong, or None."""
    result = _Result()
    signal.signal(signal.SIGALRM, _time_out)
    signal.alarm(SECONDS_PER_RUN)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", magneto.MagnetoWarning)
                unittest.TestSuite([case]).run(result)
    except (_TimedOut, KeyboardInterrupt) as error:
        return repr(error)
    finally:
        signal.alarm(0)
    problems = [*result.errors, *result.failures, *result.skipped, *result.expectedFailures]
    return problems[0][1] if problems else None


@contextlib.contextmanager
def _watching():
    """Gives the code that the interpreter enters, and the code that it hands back to CPython."""
    from magneto._bytecode.resume import Resumption
    from magneto._interp.machine import Machine

    entered, handed_back = set(), set()
    enter, resume = Machine.enter, Resumption.__init__

    def watch_entry(machine, frame):
        entered.add(frame.routine.code)
        enter(machine, frame)

    def watch_resumption(resumption, routine, *args, **kwargs):
        handed_back.add(routine.code)
        resume(resumption, routine, *args, **kwargs)

    Machine.enter, Resumption.__init__ = watch_entry, watch_resumption
    try:
        yield entered, handed_back
    finally:
        Machine.enter, Resumption.__init__ = enter, resume


def _with_working_memory():
    """A test that makes every allocation fail would end the process. It fails instead."""
    if not importlib.util.find_spec("_testcapi"):
        return contextlib.nullcontext()
    return mock.patch("_testcapi.set_nomemory", side_effect=AssertionError("needs memory"))


class _Method:
    def __init__(self, case):
        self.cls, self.name = type(case), case._testMethodName
        self.codes = {getattr(inspect.unwrap(getattr(case, self.name)), "__code__", None)}

    def run_natively(self):
        return _problem(self.cls(self.name))

    def run_compiled(self):
        case = self.cls(self.name)
        setattr(case, self.name, magneto.compile(getattr(case, self.name), backend="eager"))
        return _problem(case)


class _Doctest:
    def __init__(self, case):
        self.test = case._dt_test
        self.globals = dict(self.test.globs)
        self.flags = case._dt_optionflags
        self.codes = set()
        self._compile = functools.cache(self._compile)

    def run_natively(self):
        self.test.globs = dict(self.globals)
        return _problem(doctest.DocTestCase(self.test, optionflags=self.flags))

    def run_compiled(self):
        doctest.compile, doctest.exec = self._compile, self._execute
        try:
            return self.run_natively()
        finally:
            del doctest.compile, doctest.exec

    def _compile(self, source, filename, *settings):
        code = compile(source, filename, *settings)
        tree = _Displaying().visit(ast.parse(source))
        names = symtable.symtable(source, filename, "exec").get_identifiers()
        wrapper = ast.parse(f"def example():\n global {', '.join([*names, '_'])}")
        wrapper.body[0].body += tree.body
        try:
            module = compile(ast.fix_missing_locations(wrapper), filename, "exec")
        except SyntaxError:  # only a module can hold this statement
            return code
        [code] = [each for each in module.co_consts if isinstance(each, types.CodeType)]
        self.codes.add(code)
        return code

    def _execute(self, code, namespace):
        if code not in self.codes:
            return exec(code, namespace)
        namespace.setdefault("__builtins__", __builtins__)
        magneto.compile(types.FunctionType(code, namespace), backend="eager")()


class _Displaying(ast.NodeTransformer):
    """Has expression statements show their values, as they do at the prompt."""

    def visit_Expr(self, node):
        hook = ast.parse("__import__('sys').displayhook", mode="eval").body
        return ast.Expr(ast.Call(hook, [node.value], []))

    def visit_FunctionDef(self, node):
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef


def _count_calls(run):
    calls = itertools.count()

    def count(frame, event, arg):
        if event.endswith("call") and next(calls) > STRESS_CALLS:
            sys.setprofile(None)

    sys.setprofile(count)
    try:
        run()
    finally:
        sys.setprofile(None)
    return next(calls)


def run_test(case, stress):
    """Gives the outcome, and what went wrong."""
    test = _Doctest(case) if isinstance(case, doctest.DocTestCase) else _Method(case)
    if problem := test.run_natively():
        return NOT_NATIVE, problem
    if not stress and type(test) is _Method and _count_calls(test.run_natively) > STRESS_CALLS:
        return STRESS, None
    magneto.reset()
    with _with_working_memory(), _watching() as (entered, handed_back):
        for stage in ("recording", "replay"):
            if problem := test.run_compiled():
                break
    if problem:
        # Some tests leave state behind, and pass only once in a process.
        return NOT_NATIVE if test.run_natively() else FAILED, f"On {stage}: {problem}"
    if not test.codes & entered:
        return NOT_INTERPRETED, None
    return HANDED_BACK if test.codes & handed_back else PASSED, None


def _cases(suite):
    for each in suite:
        yield from _cases(each) if isinstance(each, unittest.TestSuite) else [each]


def run_module(module, wanted=lambda name: True, stress=False):
    """Gives the name of each test, its outcome, and what went wrong."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        loaded = importlib.import_module(f"test.test_{module}")
        magneto.compile(abs, backend="eager")(0)
        gc.freeze()  # many tests collect, which is slow with all of torch to look through
        for case in list(_cases(unittest.TestLoader().loadTestsFromModule(loaded))):
            name = ".".join([module, *case.id().split(".")[-2:]])
            if wanted(name):
                yield name, *run_test(case, stress)


def main(arguments):
    if not find_tests():
        return "This Python has no `test` package. Set MAGNETO_CPYTHON_TESTS to a copy's folder."
    os.environ["MAGNETO_STRICT"] = "1"
    groups = {"language": LANGUAGE, "library": LIBRARY}
    arguments = [name for each in arguments for name in groups.get(each, [each])]
    chosen = [each for each in arguments if not each.startswith("-")] or MODULES
    known, total, unexpected = known_failures(), Counter(), 0
    for module in filter(has_module, dict.fromkeys(each.partition(".")[0] for each in chosen)):
        counts, began = Counter(), time.monotonic()
        wanted = lambda name: module in chosen or name in chosen
        for name, outcome, problem in run_module(module, wanted, "--stress" in arguments):
            counts[outcome] += 1
            if outcome == FAILED and (name not in known or name in chosen):
                unexpected += name not in known
                print(f"FAILED {name}" + (f"\n{problem}" if "-v" in arguments else ""), flush=True)
        print(f"{module}: {dict(counts)}, {time.monotonic() - began:.0f} s", flush=True)
        total += counts
    passed = total[PASSED] + total[HANDED_BACK]
    print(f"Python {sys.version.split()[0]}: {dict(total)}")
    print(f"{passed} of {passed + total[FAILED]} passed; {unexpected} failures are not listed")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
