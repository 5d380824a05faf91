"""Rewrites Inductor's generated module so that its `call` can be called as the graph itself.

What AOTAutograd's wrappers would do around the call is written into it, and whatever `call` does
not use is dropped. Anything unexpected raises NotLean.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from magneto._torch.kernels.lean import HELPERS

_COMPILER_MODULES = ("torch._inductor", "torch._dynamo", "torch._functorch", "triton", "sympy")


class NotLean(Exception):
    """The generated code needs Inductor, or AOTAutograd's wrappers, to run."""


class Duties(NamedTuple):
    """Of the code around the kernels. Numbers are positions among the inputs and the results."""

    inputs: int
    results: int
    written: list[int]
    versioned: list[int]  # the written inputs whose version counters must rise
    aligned: list[int]  # the kernels take their addresses to be aligned
    returned_inputs: dict[int, int]
    views_of_inputs: dict[int, int]
    disables_grad: bool
    disables_autocast: bool


class Rewritten(NamedTuple):
    source: str
    provided: list[str]  # the names of the kernels and constants that it needs


def rewrite(
    source: str,
    duties: Duties,
    providable: Collection[str],
    external: Mapping[str, Any],
    operators: Collection[str],
) -> Rewritten:
    """`external` has Inductor's library calls by name, and `operators` is what plain torch has."""
    module = ast.parse(source)
    names, body = _unboxed(_find_call(module), duties.inputs)
    trimmer = _Trimmer(set(names), providable, external)
    body = [kept for statement in body if (kept := trimmer.visit(statement)) is not None]
    _rebuild_aliases(body[-1], names, duties)
    call = _define_call(names, body, duties)
    trimmer.inputs = set()  # A subgraph is a function, whose inputs no guard has checked.
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef) and statement.name != "call":
            trimmer.visit(statement)

    header = [line for name, line in trimmer.externals.items() if name not in HELPERS]
    definitions = [*module.body, *ast.parse("\n".join(header)).body]
    kept, provided = _needed_by(call, definitions, providable)
    result = ast.Module([*kept, call], [])
    _check_needs_no_compiler(result, operators)
    return Rewritten(ast.unparse(ast.fix_missing_locations(result)) + "\n", provided)


def _find_call(module: ast.Module) -> ast.FunctionDef:
    for statement in module.body:
        is_runner = isinstance(statement, ast.ClassDef) and statement.name == "Runner"
        for each in statement.body if is_runner else [statement]:  # type: ignore[attr-defined]
            if isinstance(each, ast.FunctionDef) and each.name == "call":
                return each
    raise NotLean("there is no `call`")


def _unboxed(call: ast.FunctionDef, count: int) -> tuple[list[str], list[ast.stmt]]:
    """The names of the inputs, and the body after the lines that take them out of their list."""
    if not count:
        return [], call.body
    match call.body:
        case [ast.Assign([ast.Tuple(targets)], ast.Name("args")), clear, *body]:
            if len(targets) == count and ast.unparse(clear) == "args.clear()":
                return list(map(ast.unparse, targets)), body
    raise NotLean("`call` takes other inputs than the graph")


class _Trimmer(ast.NodeTransformer):
    def __init__(self, inputs: set[str], kernels: Collection[str], external: Mapping[str, Any]):
        self.inputs, self._kernels, self._external = inputs, kernels, external
        self.externals: dict[str, str] = {}

    def visit_Expr(self, node: ast.Expr) -> Any:
        match node.value:
            # Guards have checked the inputs. The checks of what library calls return stay.
            case ast.Call(ast.Name(function), [checked, *_]) if "assert_size_stride" in function:
                items = checked.elts if isinstance(checked, ast.Tuple) else [checked]
                if self.inputs.issuperset(map(ast.unparse, items)):
                    return None
        return self.generic_visit(node)

    def visit_Delete(self, node: ast.Delete) -> Any:
        # The caller holds the inputs anyway.
        node.targets = [each for each in node.targets if ast.unparse(each) not in self.inputs]
        return node if node.targets else None

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        match node:
            case ast.Attribute(ast.Name(kernel), "run") if kernel in self._kernels:
                return node.value
            case ast.Attribute(ast.Name("extern_kernels"), name):
                own = f"extern_{name}"
                self.externals[own] = "" if own in HELPERS else f"{own} = {self._in_torch(name)}"
                return ast.Name(own, ast.Load())
        return self.generic_visit(node)

    def _in_torch(self, name: str) -> str:
        function = self._external.get(name)
        public = getattr(function, "__name__", "")
        if function is None or getattr(torch, public, None) is not function:
            raise NotLean(f"{name} is a function of Inductor's")
        return f"torch.{public}"


def _rebuild_aliases(last: ast.stmt, names: list[str], duties: Duties) -> None:
    """Inductor's own views of an input would not share its version counter."""
    if not (isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple)):
        raise NotLean("`call` does not end by returning a tuple")
    results = last.value.elts
    if len(results) != duties.results:
        raise NotLean("`call` has other results than the graph")
    for position, index in duties.returned_inputs.items():
        results[position] = ast.Name(names[index], ast.Load())
    for position, index in duties.views_of_inputs.items():
        match results[position]:
            case ast.Name(base) as whole if base == names[index]:
                operands: list[ast.expr] = [whole]
            case ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(base), *_] as operands):
                if base != names[index]:
                    raise NotLean("a view of an input is returned as a copy")
            case _:
                raise NotLean("a view of an input is returned as a copy")
        results[position] = ast.Call(ast.Name("view_of", ast.Load()), operands, [])


def _define_call(names: list[str], body: list[ast.stmt], duties: Duties) -> ast.FunctionDef:
    def listed(positions: Collection[int]) -> str:
        return "".join(f"{names[index]}, " for index in positions)

    def around(template: str) -> list[ast.stmt]:
        statements = ast.parse(template).body
        statements[-1].body += body  # type: ignore[attr-defined]
        return statements

    every = listed(range(len(names)))
    if duties.disables_autocast:
        body = around("with autocast_disabled(): pass")
    if duties.disables_grad:
        body = around("try: set_grad_enabled(False)\nfinally: set_grad_enabled(True)")
    lines = [f"def call({every}):", "pass"]
    if duties.aligned:
        aliases = duties.returned_inputs | duties.views_of_inputs
        facts = f"{duties.aligned}, {duties.written}, {aliases}"
        lines.append(f"if any_misaligned({listed(duties.aligned)}):")
        lines.append(f"    return call_on_aligned_copies(call, ({every}), {facts})")
    if duties.versioned:
        lines.append(f"increment_versions(({listed(duties.versioned)}))")
    [call] = around("\n    ".join(lines))
    assert isinstance(call, ast.FunctionDef)
    del call.body[0]
    return call


def _bound_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Import(aliases) | ast.ImportFrom(_, aliases):
            return [(alias.asname or alias.name).partition(".")[0] for alias in aliases]
        case ast.Assign(targets):
            return list(map(ast.unparse, targets))
        case ast.FunctionDef(name):
            return [name]
    return []


def _free_names(statement: ast.stmt) -> set[str]:
    used: set[str] = set()
    bound: set[str] = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
    return used - bound if isinstance(statement, ast.FunctionDef) else used


def _needed_by(
    call: ast.FunctionDef, statements: list[ast.stmt], providable: Collection[str]
) -> tuple[list[ast.stmt], list[str]]:
    definitions = {name: statement for statement in statements for name in _bound_by(statement)}
    kept: set[ast.stmt] = set()
    provided, seen, wanted = [], {call.name}, _free_names(call) - {call.name}
    while wanted:
        seen.add(name := wanted.pop())
        if name in providable:
            provided.append(name)
        elif name in definitions:
            kept.add(definitions[name])
            wanted |= _free_names(definitions[name]) - seen
        elif name not in HELPERS and not hasattr(builtins, name):
            raise NotLean(f"nothing defines {name}")
    return [statement for statement in statements if statement in kept], sorted(provided)


def _check_needs_no_compiler(module: ast.Module, operators: Collection[str]) -> None:
    aliases = {"aten": "torch.ops.aten"}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Attribute() as value):
                aliases[name] = ast.unparse(value)
    for node in ast.walk(module):
        match node:
            case ast.ImportFrom(str() as path) | ast.alias(path):
                pass
            case ast.Attribute():
                root, dot, rest = ast.unparse(node).partition(".")
                path = aliases.get(root, root) + dot + rest
            case _:
                continue
        parts = path.split(".")
        is_operator = parts[:2] == ["torch", "ops"] and len(parts) > 3
        if path.startswith(_COMPILER_MODULES) or (
            is_operator and f"{parts[2]}::{parts[3]}" not in operators
        ):
            raise NotLean(f"it uses {path}")
