"""Exports a call, and compares the program with eager before and after a trip through a file."""

import copy
import inspect
import io

import torch
from torch.utils import _pytree as pytree

import magneto
from support import assert_same, seed


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def check_export(model, args, kwargs=None, others=(), **options):
    """`others` are more tuples of arguments to try. Gives the program."""
    kwargs = kwargs or {}
    program = magneto.export(model, args, kwargs, **options)
    assert type(program) is torch.export.ExportedProgram
    loaded = reloaded(program).module()
    for each in (args, *others):
        results = []
        for run in (copy.deepcopy(model), copy.deepcopy(program).module(), copy.deepcopy(loaded)):
            seed()
            with torch.no_grad():
                results.append(run(*copy.deepcopy(each), **copy.deepcopy(kwargs)))
        assert_same(results[1], results[0], loose=True)
        assert_same(*map(pytree.tree_leaves, (results[2], results[0])), loose=True)
    return program


def line_with(function, text):
    """A pattern for how a message names the line of `function` that has this text."""
    lines, first = inspect.getsourcelines(function)
    [index] = [at for at, line in enumerate(lines) if text in line]
    return rf"line {first + index}\s"
