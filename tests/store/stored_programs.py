"""Programs for one process to record and others to load. Run as a script, it reports on each.

`EDIT(before, after)` is replaced, as text, by one of its arguments before the script is run.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import io
import json
import math
import random
import re
import sys
import typing
import warnings

import numpy as np
import stored_library as library
import torch
import torch.nn.functional as F
from stored_library import EDIT
from torch import nn
from torch.nn import attention

import magneto

PROGRAMS = {}
X = torch.linspace(-1, 1, 6).reshape(2, 3)
SCALE = EDIT(2, 3)


def program(make):
    """`make` gives a callable, then the arguments of each call if they are not just X."""
    PROGRAMS[make.__name__] = make


# Each of these is stored, and changes with the edit.


@program
def own_constant():
    return lambda x: x * EDIT(2.0, 3.0)


@program
def sign_of_zero():
    return lambda x: x * math.copysign(1, EDIT(0.0, -0.0))


@program
def operator():
    return lambda x: EDIT(x + x, x * x)


@program
def helper_in_another_file():
    return lambda x: library.outer(x)


@program
def nested_function():
    return lambda x: library.with_nested(x)


@program
def default_argument():
    return lambda x: library.with_default(x)


@program
def global_value():
    return lambda x: x * SCALE


@program
def closure_value():
    scale = EDIT(2, 3)
    return lambda x: x * scale


@program
def closure_function():
    activation = EDIT(F.relu, F.silu)
    return lambda x: activation(x)


@program
def folded_call():
    text = EDIT("ab", "abc")
    return lambda x: x * math.sqrt(len(text.upper()))


@program
def method_of_a_base():
    return nn.Sequential(library.Derived(), nn.Tanh())


@program
def base_class():
    class Other:
        pass

    class Thing(EDIT(object, Other)):
        pass

    thing = Thing()
    return lambda x: x + isinstance(thing, Other)


@program
def builtin_base_class():
    class Thing(EDIT(object, Exception)):
        pass

    thing = Thing()
    return lambda x: x + isinstance(thing, Exception)


@program
def two_classes_or_one():
    def make():
        return type("Twin", (), {})

    first = make()
    left, right = first(), EDIT(make(), first)()
    return lambda x: x + (type(left) is type(right))


@program
def two_objects_or_one():
    first = []
    second = EDIT([], first)

    def fn(x):
        first.append(1)
        return x + len(second) + first.pop()

    return fn


@program
def object_as_key():
    keys = object(), object()
    table, key = {id(keys[0]): 1, id(keys[1]): 2}, keys[EDIT(0, 1)]
    return lambda x: x * table[id(key)]


@program
def enum_value():
    class Level(enum.IntEnum):
        LOW = EDIT(1, 2)

    return lambda x: x * (Level.LOW + 1)


@program
def dataclass_default():
    @dataclasses.dataclass
    class Config:
        gain: int = EDIT(2, 3)

    return lambda x: x * Config().gain


@program
def named_tuple_order():
    Pair = collections.namedtuple("Pair", EDIT("a b", "b a"))
    return lambda x: Pair(x, x + 1).a


@program
def pattern():
    wanted = re.compile(EDIT("a+", "b+"))
    return lambda x: x + bool(wanted.match("aa"))


@program
def constant_set():
    return lambda x: x + ("a" in EDIT({"a", "b"}, {"c", "b"}))


@program
def patched_torch():
    if EDIT(False, True):
        F.softsign = lambda x: x * 7
    return lambda x: F.softsign(x)


@program
def library_version():
    np.__version__ += EDIT("", ".post1")
    return lambda x: x * float(np.tanh(np.finfo(np.float16).eps)) + np.random.rand()


@program
def after_a_break():
    def fn(x):
        y = x.sin() if x.sum() > -9 else x
        print("at", y.shape)
        magneto.graph_break()
        return library.after_break(y)

    return fn


@program
def generator_across_a_break():
    @contextlib.contextmanager
    def block(seen):
        yield
        seen.append(EDIT(1, 2))

    def fn(x):
        with block(seen := []):
            magneto.graph_break()
        return x * seen[0]

    return fn


@program
def type_alias():
    class Thing:
        pass

    union, optional = Thing | EDIT(int, str), typing.Optional[Thing]
    return lambda x: x + isinstance(1, union) + len(list[optional].__args__)


@program
def script_function():
    def doubled(x: torch.Tensor, gain: float):
        return x * gain * EDIT(2, 3)

    scripted = torch.jit.script(doubled) if hasattr(torch.jit, "script") else doubled
    return lambda x: scripted(x, 0.5)


@program
def hook():
    layer = nn.Softplus()
    layer.register_forward_hook(lambda module, args, out: out * EDIT(2, 3))
    return layer


@program
def layout():
    return (lambda x: x.reshape(-1)[1] + x.stride(0)), [(EDIT(X, X.t().contiguous().t()),)]


@program
def device():
    return (lambda x: X * 2 + x.is_meta), [(EDIT(X, X.to("meta")),)]


@program
def mark():
    x = X.clone()
    EDIT(id, magneto.mark_static)(x)
    return (lambda x: x.cos()), [(x,)]


# These are stored, and the edit leaves them alone.


@program
def same_varying_sizes_and_numbers():
    sizes = EDIT((2, 3, 4), (9, 7, 5))
    calls = [(torch.ones(size, 3), size / 7) for size in sizes]
    return (lambda x, gain: x.sum(1) * gain + x.shape[0]), calls


@program
def same_weights():
    torch.manual_seed(EDIT(1, 2))
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), [(torch.ones(2, 1, 4),)]


@program
def same_backward():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return library.slope(grad)

    def fn(x):
        leaf = x.clone().requires_grad_()
        Double.apply(leaf).sum().backward(retain_graph=True)  # so that it stays Python
        return leaf.grad

    return fn


@program
def same_draws():
    def fn(x):
        random.shuffle(order := [1, 2, 3])
        return x * random.random() + torch.rand(3) + order[0]

    return fn


@program
def same_set_without_order():
    known = {"a": 1, "b": 2}
    return lambda x: x + len({*known} - {"b", "c", "d"}) + len(sorted({*known}))


@program
def same_limits_and_attention_choice():
    def fn(x):
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            return x * torch.finfo(torch.half).eps + torch.iinfo(torch.int8).max

    return fn


@program
def same_warning_and_error():
    def fn(x):
        warnings.warn("careful", stacklevel=1)
        raise KeyError(x.sin().shape)

    return fn


@program
def same_constant_object():
    def pair():
        return ("a", 1.5)

    def fn(x):
        first = pair()
        magneto.graph_break()
        return x + (first is pair())

    return fn


# Here the first call in each process does something that later ones do not.


@program
def settling_cache():
    @functools.cache
    def gain():
        print("computed")
        return 2

    return lambda x: x * gain()


@program
def settling_subclass():
    class Tagged(torch.Tensor):
        pass

    return (lambda x: (x * 2).T), [(X.as_subclass(Tagged),)]


@program
def settling_import():
    def fn(x):
        import colorsys

        return x * colorsys.ONE_THIRD

    sys.modules.pop("colorsys", None)
    return fn


# These hold only for one hash seed.

WORDS = ("ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen")


@program
def seeded_loop_over_a_set():
    return lambda x: (x + 1, [word for word in set(WORDS)])


@program
def seeded_loop_over_a_constant_set():
    return lambda x: (x + 1, [w for w in frozenset(("ant", "bee", "cat", "dog", "eel", "fox"))])


@program
def seeded_text_of_a_set():
    return lambda x: (x + 1, str(frozenset(["ant", "bee", "cat", "dog", "eel", "fox", "gnu"])))


@program
def seeded_sort_with_ties():
    return lambda x: (x + 1, sorted(set(WORDS), key=len))


@program
def seeded_hash():
    return lambda x: (x + 1, hash(("ant", 1)))


@program
def seeded_hash_method():
    return lambda x: (x + 1, "ant".__hash__())


# These are never stored.


@program
def unstored_hash_of_a_class():
    return lambda x: (x + 1, hash(torch.float32))


@program
def unstored_order_of_objects():
    things = [nn.Identity() for _ in range(8)]
    return lambda x: (x + 1, [things.index(each) for each in set(things)])


@program
def unstored_custom_operator():
    if not hasattr(torch.ops.stored, "repeat"):

        @torch.library.custom_op("stored::repeat", mutates_args=())
        def repeat(x: torch.Tensor) -> torch.Tensor:
            return library.repeated(x)

        repeat.register_fake(library.repeated)
    return lambda x: x + len(torch.ops.stored.repeat(x))


def observe(fn, args):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        warnings.catch_warnings(record=True) as w,
    ):
        warnings.simplefilter("always")
        try:
            result = fn(*args)
        except KeyError as error:
            result = error
    return repr(result), out.getvalue(), [(str(e.message), e.filename, e.lineno) for e in w]


def report(make):
    made = make()
    fn, calls = made if type(made) is tuple else (made, [(X,)])
    compiled = magneto.compile(fn, backend="eager")
    got = [observe(compiled, args) for args in calls * 2]
    if make is PROGRAMS["settling_cache"]:  # an uncompiled run must find it empty too
        fn = make()
    magneto.wait()  # a trace for a class that has been freed is not saved
    counts = magneto.stats(compiled)
    want = [observe(fn, args) for args in calls * 2]
    return {"got": got, "want": want, **dataclasses.asdict(counts)}


if __name__ == "__main__":
    print(json.dumps({name: report(make) for name, make in PROGRAMS.items()}))
