"""Runs a generated case in two worlds, one compiled, and shrinks a case on which they differ."""

import contextlib
import io
import logging
import random
import sys
import textwrap
import warnings
from pathlib import Path

import torch
from fuzz_grammar import PARAMETERS, generate
from fuzz_state import difference, flatten

import magneto

_WORLD_FILE = Path(__file__).with_name("fuzz_world.py")
_WORLD = compile(_WORLD_FILE.read_text(), str(_WORLD_FILE), "exec")


class Mismatch(AssertionError):
    pass


class World:
    def __init__(self, source, wrap):
        self.names = {"__name__": "world"}
        exec(_WORLD, self.names)
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            exec(compile(source, "<generated>", "exec"), self.names)
        self.function = wrap(self.names.pop("program"))
        self.step("reset()", 0, call=False)

    def step(self, change, seed, call=True):
        """Makes the change and then a call, and gives all that can be observed afterwards."""
        names = self.names
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        with contextlib.suppress(Exception):  # such as popping a key that is not there
            exec(change, names)
        if not call:
            return None
        with _observed() as (text, warned):
            with torch.set_grad_enabled(names["GRAD"]), _autocast(names["AUTOCAST"]):
                try:
                    result = self.function(*(names[name] for name in PARAMETERS.split(", ")))
                except Exception as error:
                    result = error
                modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        names["RESULTS"][:] = [*names["RESULTS"][-1:], result]
        messages = [
            f"{each.message} at {each.lineno}" for each in warned if each.category is UserWarning
        ]
        seen = {"result": result, "printed": text.getvalue(), "warned": messages, "modes": modes}
        seen["next draws"] = random.random(), torch.rand(1).item()
        return flatten(seen | {name: names[name] for name in sorted(names) if name[0] != "_"})


def _autocast(enabled):
    return torch.autocast("cpu") if enabled else contextlib.nullcontext()


@contextlib.contextmanager
def _observed():
    text, logger = io.StringIO(), logging.getLogger("differential")
    logger.handlers, logger.propagate = [logging.StreamHandler(text)], False
    with contextlib.redirect_stdout(text), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", module="world", message=r"(?s).{0,40}\Z")
        yield text, warned


def run(case, backend="eager"):
    """Raises Mismatch, or gives the compiled program's counts."""
    magneto.reset()
    eager = World(case.source, lambda program: program)
    compiled = World(
        case.source, lambda program: magneto.compile(program, backend=backend, dynamic=case.dynamic)
    )
    for index, change in enumerate(case.changes):
        want = eager.step(change, index + 1)
        if found := difference(compiled.step(change, index + 1), want):
            error = Mismatch(f"after call {index}, {found}")
            result = compiled.names["RESULTS"][-1]
            raise error from result if isinstance(result, Exception) else None
    return magneto.stats(compiled.function)


def _smaller(case):
    changes, lines = case.changes, case.source.splitlines(keepends=True)
    for index in reversed(range(len(changes))):
        yield case._replace(changes=changes[:index] + changes[index + 1 :])
    depths = [len(line) - len(line.lstrip()) for line in lines]
    for start in range(3, len(lines)):
        end = start + 1
        while end < len(lines) and (
            depths[end] > depths[start]
            or (depths[end] == depths[start] and lines[end].split()[0] in _CLAUSES)
        ):
            end += 1
        if "fuel" in lines[start] and "nonlocal" not in lines[start]:
            continue  # it keeps a loop finite
        body_end = next((i for i in range(start + 1, end) if depths[i] <= depths[start]), end)
        body = [line[4:] for line in lines[start + 1 : body_end]]
        for middle in ([], body or [textwrap.indent("pass\n", " " * depths[start])]):
            if middle != lines[start:end]:
                yield case._replace(source="".join(lines[:start] + middle + lines[end:]))
    for index, change in enumerate(changes):
        parts = change.split("; ")
        for dropped in range(len(parts) if change else 0):
            rest = "; ".join(parts[:dropped] + parts[dropped + 1 :])
            yield case._replace(changes=[*changes[:index], rest, *changes[index + 1 :]])


_CLAUSES = ("else:", "except", "finally:")


def shrink(case, error, backend="eager"):
    """A case that still fails, from which no statement, call or change can be taken."""
    start, shrunk = 0, False
    while True:
        for index, candidate in list(enumerate(_smaller(case)))[start:]:
            try:
                run(candidate, backend)
            except SyntaxError:
                continue
            except Mismatch as smaller_error:
                case, error, start, shrunk = candidate, smaller_error, index, True
                break
        else:
            if not shrunk:
                return case, error
            start, shrunk = 0, False


def check_seeds(seeds, backend="eager"):
    """Gives the total counts, or raises Mismatch with a small case."""
    total = magneto.Stats()
    for seed in seeds:
        case = generate(seed)
        try:
            total += run(case, backend)
        except Mismatch as error:
            case, error = shrink(case, error, backend)
            message = f"seed {seed}, {backend}, Python {sys.version.split()[0]}: {error}\n\n{case}"
            raise Mismatch(message) from error.__cause__
    return total
