"""Writes the script that gives an excerpt to a backend, and fails if the backend does."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from magneto._backends import Backend, GraphInput
from magneto._backends.attempt import Compiler
from magneto._backends.torch_compilers import TorchCompiler
from magneto._debug.binding import binding
from magneto._debug.comparing import VALUES, Difference
from magneto._debug.excerpts import Excerpt
from magneto._debug.outcomes import GRADIENT, SHARED
from magneto._debug.spelling import Speller, Unspellable, comment
from magneto._torch import backward
from magneto._torch.ambient import Ambient
from magneto._torch.backend_registry import find_registered
from magneto._torch.kernels import settings

VALUES_FILE = "inputs.pt"

# Python takes "coding: ..." in a comment on the first two lines for the file's encoding.
_TITLE = '"""Reproduces the failure of a backend."""\n'
_HEAD = """\
import sys
from importlib import import_module
from pathlib import Path

import torch
"""

_SAMPLE = """
def sample(seed, shape, strides, dtype, device, below=2):
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides) if size)
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        memory = torch.randn(count, generator=generator)
    else:
        memory = torch.randint(below, (count,), generator=generator)
    return memory.to(device, dtype).as_strided(shape, strides).detach()
"""

_LOAD = f"""
def load_values():
    return torch.load(Path(__file__).with_name({VALUES_FILE!r}), weights_only=True)
"""

_GRADIENTS = """
def gradients(outputs, seeds, inputs, retain_graph, create_graph=False, allow_unused=True):
    options = {"create_graph": create_graph, "allow_unused": allow_unused}
    return list(torch.autograd.grad(outputs, inputs, seeds, retain_graph, **options))
"""

_ASK_FOR_BACKEND = """\
if len(sys.argv) != 2 or ":" not in sys.argv[1]:
    print(f"Name the backend: python {sys.argv[0]} module:name", file=sys.stderr)
    sys.exit(2)
module, name = sys.argv[1].split(":")
sys.path.append("")
backend = getattr(import_module(module), name)"""

_WEIGHTS = """
def weights(seed, like):
    eighths = torch.randint(-8, 8, like.shape, generator=torch.Generator().manual_seed(seed))
    return (2 * eighths + 1).to(like.device, like.dtype) / 16
"""


@dataclass
class Script:
    """`source` raises Unspellable."""

    excerpt: Excerpt
    owner: fx.GraphModule  # of the subgraphs
    backend: Backend
    state: Ambient
    through_magneto: bool  # whose adapter gives a backend symbolic sizes, among other things
    has_values: bool = True  # in a side file; or else they are made up
    difference: Difference | None = None
    remarks: list[str] = field(default_factory=list)

    def source(self) -> str:
        self._speller = speller = _NodeSpeller()
        if not self.through_magneto:
            speller.special = dict.fromkeys(
                (backward.gradients, backward.leaf_gradients), "gradients"
            )
        parts = self._graph("make_graph", self.excerpt.graph, self.owner)
        if any("call_function(gradients," in part for part in parts):
            parts.append(_GRADIENTS)
        parts += [self._inputs(), _LOAD if self.has_values else _SAMPLE]
        parts += [self._backend(), self._build(), *self._check(), self._main()]
        remarks = list(self.remarks)
        if speller.custom_operators:
            operators = ", ".join(speller.custom_operators)
            remarks.append(f"Add an import of the code that defines {operators}.")
        wrapped = (line for each in remarks for line in textwrap.wrap(each, 96))
        head = "\n".join([_TITLE, *map(comment, wrapped), "", _HEAD + "\n".join(speller.imports)])
        return "\n\n\n".join(part.strip() for part in (head, *parts)) + "\n"

    def _graph(self, function: str, graph: fx.Graph, owner: Any) -> list[str]:
        spell, lines, place = self._speller.spell, ["graph = torch.fx.Graph()"], ""
        parts: list[str] = []
        children: list[str] = []
        for node in graph.nodes:
            if node.op == "get_attr":
                child, inner = getattr(owner, str(node.target)), f"{function}_{len(children)}"
                parts += self._graph(inner, child.graph, child)
                children.append(f"{node.target!r}: {inner}()")
            if (trace := node.meta.get("stack_trace", "").strip()) and trace != place:
                place = trace
                lines.append(comment(trace.rpartition("\n")[2].strip()))
            if node.op == "output":
                lines.append(f"graph.output({spell(node.args[0])})")
                continue
            operands = [node.target, node.args, node.kwargs]
            while not operands[-1] and len(operands) > 1:
                operands.pop()
            lines.append(f"{spell(node)} = graph.{node.op}({', '.join(map(spell, operands))})")
        lines.append(f"return torch.fx.GraphModule({{{', '.join(children)}}}, graph)")
        return [*parts, _function(f"{function}()", lines)]

    def _inputs(self) -> str:
        lines = ["values = load_values()"] if self.has_values else []
        lines.append("return [")
        nodes = self.excerpt.graph.find_nodes(op="placeholder")
        for index, (node, described) in enumerate(zip(nodes, self.excerpt.inputs, strict=True)):
            made = self._input(index, described) + ".requires_grad_()" * described.requires_grad
            lines.append(f"    {made},  {comment(node.name)}")
        return _function("make_inputs()", [*lines, "]"])

    def _input(self, index: int, described: GraphInput) -> str:
        value, spell = described.example, self._speller.spell
        if not isinstance(value, torch.Tensor):
            return spell(value)
        if described.is_float:
            return f"torch.tensor({spell(value.item())}, dtype=torch.float64)"
        if self.has_values:
            return f"values[{index}]"
        operands = [index, tuple(value.shape), value.stride(), value.dtype, str(value.device)]
        if not (value.is_floating_point() or value.is_complex() or value.dtype is torch.bool):
            operands.append(max(int(value.max()) + 1, 1) if value.numel() else 1)
        return f"sample{spell(tuple(operands))}"

    def _backend(self) -> str:
        compiler, name = self.backend.compiler, self.backend.name
        if (own := users_backend(self.backend)) is None:
            if self.through_magneto:
                return _function("load_backend()", [f"return {compiler.__name__!r}"])
            if self.backend.inductor_settings is not None:
                lines = ["from torch._inductor.compile_fx import compile_fx", "return compile_fx"]
            else:
                lines = ["from torch._dynamo import lookup_backend"]
                lines.append(f"return lookup_backend({compiler.__name__!r})")
            return _function("load_backend()", lines)
        try:
            lines = binding("backend", own)
        except Unspellable:
            lines = [comment(f"The backend {name} cannot be imported by its name.")]
            lines += _ASK_FOR_BACKEND.split("\n")
        return _function("load_backend()", [*lines, "return backend"])

    def _build(self) -> str:
        spell, keywords = self._speller.spell, dict(self.backend.kwargs)
        if self.through_magneto:
            facts = [
                {key: value for key, value in vars(each).items() if value != vars(_PLAIN)[key]}
                for each in (replace(each, example=None) for each in self.excerpt.inputs)
            ]
            lines = [
                "from magneto._backends import GraphInput, resolve",
                "facts = [",
                *(f"    {spell(each)}," for each in facts),
                "]",
                "examples = [x.detach() if torch.is_tensor(x) else x for x in inputs]",
                "described = [GraphInput(x, **each) for x, each in zip(examples, facts)]",
                f"return resolve(load_backend(), **{spell(keywords)}).compile(gm, described)",
            ]
            return _function("build(gm, inputs)", lines)
        if self.backend.inductor_settings is not None:
            keywords = {
                "config_patches": {"fallback_random": True, **self.backend.inductor_settings}
            }
        elif isinstance(self.backend.compiler, TorchCompiler) and self.backend.name == "aot_eager":
            keywords = {}
        given = "".join(f", {name}={spell(value)}" for name, value in keywords.items())
        return _function("build(gm, inputs)", [f"return load_backend()(gm, inputs{given})"])

    def _check(self) -> list[str]:
        state = self.state
        modes = [f"torch.set_grad_enabled({state.grad})"]
        modes[:0] = ["torch.inference_mode()"] * state.inference
        modes += [f"torch.autocast({device!r}, {dtype})" for device, dtype in state.autocast]
        block = f"with {', '.join(modes)}:"
        copied = [
            index
            for index, each in enumerate(self.excerpt.inputs)
            if each.written and each.requires_grad and not each.is_leaf
        ]
        arguments = ["leaves = make_inputs()", "inputs = list(leaves)"]
        if copied:
            arguments.append("# A leaf may not be written in place.")
            arguments += [f"inputs[{index}] = leaves[{index}].clone()" for index in copied]
        parts = [_function("make_arguments()", [*arguments, "return leaves, inputs"])]
        lines = [
            "_, inputs = make_arguments()",
            block,
            "    compiled = build(make_graph(), inputs)",
        ]
        running = ["torch.manual_seed(0)", "leaves, inputs = make_arguments()", block]
        running.append("    results = function(*inputs)")
        if self.difference is None:
            parts.append(_function("observe(function)", running))
            lines.append("observe(compiled)")
        else:
            parts.append(_function("observe(function)", running + _observing(self.difference)))
            parts += [_WEIGHTS] * (self.difference.part.kind == GRADIENT)
            lines += _asserting(self.difference)
        return [*parts, _function("check()", lines)]

    def _main(self) -> str:
        state, lines = self.state, []
        lines.append(f"torch.set_num_threads({state.threads})")
        if state.default_dtype is not torch.float32:
            lines.append(f"torch.set_default_dtype({state.default_dtype})")
        if state.deterministic:
            lines.append(
                f"torch.use_deterministic_algorithms(True, warn_only={state.deterministic == 1})"
            )
        process = settings.current()
        if (precision := process.switches.get("float32_matmul_precision", "highest")) != "highest":
            lines.append(f"torch.set_float32_matmul_precision({precision!r})")
        for module, changes in process.configs.items():
            for name, value in changes.items():
                try:
                    spelt = self._speller.spell(value)
                except Unspellable:
                    lines.append(comment(f"The program also set {module}.{name}."))
                else:
                    lines.append(f"import_module({module!r}).{name} = {spelt}")
        lines += ["check()", 'print("The failure does not show.")']
        return "\n    ".join(['if __name__ == "__main__":', *lines])


_PLAIN = GraphInput(None)
_READINGS = {"strides": ".stride()", "requires_grad": ".requires_grad"}


def users_backend(backend: Backend) -> Compiler | None:
    """None for one of torch's, which a script finds by its name."""
    compiler = backend.compiler
    if not isinstance(compiler, TorchCompiler):
        return compiler
    module = getattr(compiler.compiler, "__module__", "")
    is_torchs = module.startswith(("torch.", "magneto.")) and find_registered(compiler.__name__)
    return None if is_torchs else compiler.compiler


def _observing(difference: Difference) -> list[str]:
    kind, position = difference.part
    if difference.aspect == "count":
        return ["return len(results)"]
    if kind == GRADIENT:
        return [
            "ends = [*results, *(x for x in inputs if getattr(x, 'requires_grad', False))]",
            "roots = {at: x for at, x in enumerate(ends) if getattr(x, 'grad_fn', None)}",
            "seeds = [weights(at, root) for at, root in roots.items()]",
            f"leaf = leaves[{position}]",
            "torch.autograd.backward([*roots.values()], seeds)",
            "return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad",
        ]
    if other := SHARED.get(difference.aspect):
        return [
            f"memory = results[{position}].untyped_storage().data_ptr()",
            f"tensors = filter(torch.is_tensor, {other}s)",
            "return [x.untyped_storage().data_ptr() == memory for x in tensors]",
        ]
    return [f"return {kind}s[{position}]{_READINGS.get(difference.aspect, '')}"]


def _asserting(difference: Difference) -> list[str]:
    # Half of the gap that was seen is well above rounding. A stray NaN fails at any tolerance.
    allowed = (
        1e30 if difference.aspect != VALUES or math.isinf(difference.gap) else difference.gap / 2
    )
    lines = ["found, expected = observe(compiled), observe(make_graph())"]
    if difference.aspect in ("count", *_READINGS, *SHARED):
        return [*lines, 'assert found == expected, f"{found} compiled, and {expected} uncompiled"']
    return [
        *lines,
        f"torch.testing.assert_close(found, expected, rtol=0, atol={allowed:.3g}, equal_nan=True)",
    ]


def _function(signature: str, lines: list[str]) -> str:
    return "\n    ".join([f"def {signature}:", *lines])


class _NodeSpeller(Speller):
    def spell(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            # FX's names are identifiers. The mark keeps them apart from the script's own.
            return f"n_{value.name}"
        return super().spell(value)
