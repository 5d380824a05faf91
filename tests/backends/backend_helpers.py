"""Hand-made graphs and input descriptions for the backend tests."""

import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import fx

import magneto._backends
from magneto._backends import GraphInput, lookup_backend, resolve


def graph_of(fn):
    """Traces `fn`, which returns a tuple, with one proxy for each parameter."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = [fx.Proxy(graph.placeholder(n), tracer) for n in inspect.signature(fn).parameters]
    graph.output(tuple(result.node for result in fn(*proxies)))
    return fx.GraphModule({}, graph)


def call(like, function, *args, **kwargs):
    """A node for a call that proxies do not intercept."""
    return like.tracer.create_proxy("call_function", function, args, kwargs)


def described(value, **fields):
    if not isinstance(value, torch.Tensor):
        return GraphInput(value)
    is_parameter = isinstance(value, torch.nn.Parameter)
    defaults = {"is_parameter": is_parameter, "static": is_parameter, "is_leaf": value.is_leaf}
    return GraphInput(value.detach(), value.requires_grad, **(defaults | fields))


def as_float(value):
    return torch.tensor(value, dtype=torch.float64)


def compile_fn(backend, fn, *inputs, mode=None, options=None):
    inputs = [item if isinstance(item, GraphInput) else described(item) for item in inputs]
    return resolve(backend, mode, options).compile(graph_of(fn), inputs)


class Counting:
    """A user's backend that hands the graph on to another."""

    def __init__(self, inner):
        self.inner, self.graphs, self.runs = inner, 0, 0

    def __call__(self, gm, example_inputs, **kwargs):
        self.graphs += 1
        compiled = lookup_backend(self.inner)(gm, example_inputs, **kwargs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def assert_same(got, want, **tolerances):
    torch.testing.assert_close(tuple(got), tuple(want), **tolerances)


def run_script(source, **environment):
    """Runs `source` in a new process that can import this module, and returns what it printed."""
    paths = [str(Path(__file__).parent), str(Path(magneto._backends.__file__).parents[2])]
    result = subprocess.run(
        [sys.executable, "-c", "from backend_helpers import *\n" + textwrap.dedent(source)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.strip()
