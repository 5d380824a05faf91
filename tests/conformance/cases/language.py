"""The breadth of Python 3.11, mixed with tensor operations."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import operator

import torch


def fresh(f, *args):
    return [f(torch.randn(3), *args) for _ in range(2)]


def attempt(f, *args):
    try:
        return f(*args)
    except Exception as error:
        return type(error).__name__


def case_finally_overrides_return_and_continue(jit):
    """Finally blocks run on continue and break, and can replace a return. [one graph]"""

    def fn(x, override):
        for i in range(4):
            try:
                if i == 0:
                    continue
                if i == 2:
                    break
                x = x + i
            finally:
                x = x * 2
        try:
            return x
        finally:
            if override:
                return -x

    f = jit(fn)
    return fresh(f, False) + fresh(f, True)


def case_exception_chaining(jit):
    """Cause, context and the else clause behave as usual. [one graph]"""

    class Refused(Exception):
        def __init__(self, value):
            super().__init__("refused")
            self.value = value

    def lookup(x, key):
        try:
            return x * {"a": 2}[key]
        except KeyError as error:
            raise Refused(x - 1) from error

    def fn(x, key):
        try:
            y = lookup(x, key)
        except Refused as error:
            return error.value, error.__cause__.args, error.__context__ is error.__cause__
        else:
            return y + 1

    f = jit(fn)
    return fresh(f, "a") + fresh(f, "b")


def case_exception_groups(jit):
    """Each except* clause takes its own part of a group. [one graph]"""

    def fn(x):
        try:
            raise ExceptionGroup("many", [ValueError(1), KeyError(2), ValueError(3)])
        except* ValueError as group:
            x = x * len(group.exceptions)
        except* KeyError as group:
            x = x + group.exceptions[0].args[0]
        return x

    return fresh(jit(fn))


def case_errors_raised_by_the_interpreter_itself(jit):
    """Unbound locals, bad unpacking, bad calls and zero division can be caught. [one graph]"""

    def unbound():
        value = 1
        del value
        return value  # noqa: F821

    def unpack():
        _, _ = 1, 2, 3

    def fn(x):
        names = []
        for bad in (unbound, unpack, lambda: unpack(1), lambda: 1 // 0, lambda: None.missing):
            try:
                bad()
            except Exception as error:
                names.append(type(error).__name__)
                x = x + 1
        return x, names

    return fresh(jit(fn))


def case_contextlib_stack(jit):
    """An ExitStack unwinds generator managers and callbacks in reverse. [one graph]"""

    @contextlib.contextmanager
    def scope(log, name):
        try:
            yield len(log)
        except KeyError:
            log.append(f"{name} swallowed")
        finally:
            log.append(f"{name} closed")

    def fn(x):
        log = ["start"]
        with contextlib.ExitStack() as stack:
            x = x + stack.enter_context(scope(log, "outer"))
            stack.callback(log.append, "callback")
            x = x * 2 + stack.enter_context(scope(log, "inner"))
            raise KeyError
        with contextlib.suppress(IndexError):
            x = x * [][0]
        return x, log

    return fresh(jit(fn))


def case_generator_send_throw_and_yield_from(jit):
    """Send and throw pass through yield from, which yields a return value. [one graph]"""

    def accumulate(total):
        try:
            while True:
                total = total + (yield total)
        except ValueError:
            return total * 2

    def outer(x):
        result = yield from accumulate(x)
        yield result - 1

    def fn(x):
        gen = outer(x)
        return next(gen), gen.send(x.sin()), gen.send(3), gen.throw(ValueError), next(gen, None)

    return fresh(jit(fn))


def case_comprehension_scopes_and_walrus(jit):
    """Comprehensions bind late, hide their variable and leak a walrus target. [one graph]"""

    def fn(x):
        i = 10
        late = [lambda: x * i for i in range(3)]
        running = x
        sums = [running := running + a * b for a in range(3) for b in range(a) if (a + b) % 2]
        table = {k: x + k for k in sorted({n % 3 for n in range(7)})}
        return [g() for g in late], i, sums, running, table

    return fresh(jit(fn))


def case_match_statement(jit):
    """Sequence, mapping, class and or-patterns select different operations. [one graph]"""

    @dataclasses.dataclass
    class Affine:
        a: int
        b: int

    def fn(x, spec):
        match spec:
            case ["sum", first, *rest] if rest:
                return x + first + sum(rest)
            case {"gain": int(gain) | float(gain), **others}:
                return x * gain + len(others)
            case Affine(a, b=0):
                return x * a
            case _:
                return -x

    f = jit(fn)
    specs = [("sum", 1, 2, 3), {"gain": 2.5, "z": 0}, Affine(3, 0), Affine(3, 1), "sum"]
    return [fresh(f, spec) for spec in specs]


def case_argument_binding(jit):
    """Positional-only names, star-args and keyword order all bind as usual. [one graph]"""

    def callee(x, /, a, b=2, *rest, c, d=4, **extra):
        return x * a + b + sum(rest) + c * d, list(extra)

    def fn(x, *args, **kwargs):
        head, *middle, tail = *args, 7
        return callee(x, head, *middle, x=tail, **kwargs, **{"c": 3})

    f, x = jit(fn), torch.randn(3)
    return [f(x, 1, 5, 6, q=0, p=0) for _ in range(2)] + [f(x, 2, p=0, d=1, q=0) for _ in range(2)]


def case_super_in_a_diamond(jit):
    """Cooperative super calls follow the MRO in methods and classmethods. [one graph]"""

    class Base:
        def run(self, x):
            return x + 1

        @classmethod
        def label(cls):
            return cls.__name__

    class Left(Base):
        def run(self, x):
            return super().run(x) * 2

    class Right(Base):
        def run(self, x):
            return super().run(x.sin())

        @classmethod
        def label(cls):
            return "right " + super().label()

    class Both(Left, Right):
        pass

    return fresh(jit(lambda x: (Both().run(x), super(Left, Both()).run(x), Both.label())))


def case_metaclass_hooks(jit):
    """A metaclass intercepts calls, subscripts and isinstance. [one graph]"""

    class Meta(type):
        def __call__(cls, k):
            return super().__call__(k + 1)

        def __getitem__(cls, k):
            return cls(k * 10)

        def __instancecheck__(cls, obj):
            return obj == "honorary"

    class Gain(metaclass=Meta):
        def __init__(self, k):
            self.k = k

    return fresh(jit(lambda x: (x * Gain(1).k + Gain[2].k, isinstance("honorary", Gain))))


def case_descriptor_precedence(jit):
    """A data descriptor beats the instance dict and a non-data one does not. [one graph]"""

    class Soft:
        def __get__(self, obj, owner):
            return 2 if obj is None else 3

    class Hard(Soft):
        def __set__(self, obj, value):
            obj.__dict__["stored"] = value

    class Holder:
        soft, hard = Soft(), Hard()

    def fn(x):
        h = Holder()
        h.__dict__.update(soft=10, hard=20)
        h.hard = x + 1
        return h.stored * h.soft + h.hard + Holder.soft

    return fresh(jit(fn))


def case_reflected_operators(jit):
    """NotImplemented and subclass priority decide which operator method runs. [one graph]"""

    class A:
        def __add__(self, other):
            return 1 if isinstance(other, A) else NotImplemented

        def __rmul__(self, other):
            return other - 5

        def __gt__(self, other):
            return 7

    class B(A):
        def __radd__(self, other):
            return 2

    def fn(x):
        a = A()
        a += A()
        return x * A() + a + (A() + B()) * (3 + B()) + (0 < A())

    return fresh(jit(fn))


def case_format_strings(jit):
    """F-strings, percent formats and custom __format__ see shapes and dtypes. [one graph]"""

    class Unit:
        def __format__(self, spec):
            return spec.upper()

        def __repr__(self):
            return "<unit>"

    def fn(x, width):
        y = x.repeat(2)
        text = f"{y.shape[0]:0{width}d}|{y.dtype}|{Unit():ms}|{Unit()!r:>8}|{width=}"
        return y + len(text), text, "%s:%5.2f" % (tuple(y.shape), 1 / width)

    f = jit(fn)
    return fresh(f, 3) + fresh(f, 5)


def case_functools_helpers(jit):
    """Partial, reduce, wraps and singledispatch call through to tensor code. [one graph]"""

    @functools.singledispatch
    def grow(value):
        return value + 1

    grow.register(list, lambda values: [grow(v) for v in values])

    def doubled(g):
        @functools.wraps(g)
        def wrapper(*args, **kwargs):
            return g(*args, **kwargs) * 2

        return wrapper

    def fn(x):
        @doubled
        def combine(a, b, *, alpha):
            return torch.add(a, b, alpha=alpha)

        step = functools.partial(combine, alpha=3)
        return functools.reduce(step, grow([x, x.sin(), x.cos()])), combine.__name__

    return fresh(jit(fn))


def case_itertools_pipeline(jit):
    """Lazy itertools objects are chained over tensors. [one graph]"""

    def fn(x):
        scaled = (x * k for k in itertools.count(1))
        sums = itertools.accumulate(itertools.islice(scaled, 4), operator.add)
        steps = [b - a for a, b in itertools.pairwise(itertools.chain([x], sums))]
        groups = [(k, len(list(g))) for k, g in itertools.groupby("aabccc")]
        return steps, groups, next(scaled)

    return fresh(jit(fn))


def case_collections_types(jit):
    """Counter, defaultdict, deque and namedtuple are built and used locally. [one graph]"""
    Span = collections.namedtuple("Span", "low high", defaults=[1])

    def fn(x):
        buckets = collections.defaultdict(list)
        for letter, n in collections.Counter("abracadabra").most_common(3):
            buckets[n].append(x * n + ord(letter))
        queue = collections.deque(itertools.chain.from_iterable(buckets.values()))
        queue.rotate(1)
        return Span(queue[0])._replace(high=queue.pop())._asdict(), list(buckets)

    return fresh(jit(fn))


def case_frozen_dataclasses(jit):
    """Frozen ordered dataclasses are replaced, compared, hashed and refuse stores. [one graph]"""

    @dataclasses.dataclass(frozen=True, order=True, slots=True)
    class Key:
        rank: int
        name: str = "k"

    def fn(x):
        low = Key(1)
        high = dataclasses.replace(low, rank=4)
        table = {low: x + 1, high: x * 2}
        try:
            low.rank = 9
        except dataclasses.FrozenInstanceError:
            x = -x
        return table[Key(4)] + x * max(low, high).rank

    return fresh(jit(fn))


def case_shallow_and_deep_copies(jit):
    """A shallow copy shares its members and a deep copy keeps only inner sharing."""

    def fn(x):
        inner = [x + 1]
        original = {"a": inner, "b": inner}
        shallow, deep = copy.copy(original), copy.deepcopy(original)
        inner[0].mul_(2)
        inner.append(x)
        return shallow["a"], deep["a"], deep["a"] is deep["b"], deep["b"][0] * 3

    return fresh(jit(fn))


def case_sorting_with_key_callbacks(jit):
    """Sorted, min and max call a key function once for each item and are stable. [one graph]"""

    def fn(x):
        parts, asked = [x[:2], x * 2, x[1:] + 1, x[:1]], []

        def key(t):
            asked.append(len(t))
            return len(t) % 3

        ordered = sorted(parts, key=key, reverse=True)
        return torch.cat(ordered), max(parts, key=key), min(parts, key=key), asked

    return fresh(jit(fn))


def case_recursion_over_a_tree(jit):
    """A recursive function walks trees of different shapes. [one graph]"""

    def walk(x, tree):
        if isinstance(tree, dict):
            return {key: walk(x + 1, child) for key, child in tree.items()}
        if isinstance(tree, (list, tuple)):
            return type(tree)(walk(x * 2, child) for child in tree)
        return x + tree

    f = jit(walk)
    return fresh(f, {"a": [1, (2, 3)], "b": 4}) + fresh(f, [{"a": 1}, [[2]]])


def case_deep_recursion(jit):
    """Recursion 300 calls deep stays within the usual limit."""

    def descend(x, n):
        return x if n == 0 else descend(x + 1, n - 1)

    return fresh(jit(lambda x: descend(x, 300)))


def case_local_class_and_imports(jit):
    """A class and imports inside the function are made anew on every call."""

    def fn(x):
        import math

        from torch.nn import functional

        x = x + 1

        class Local:
            gain = math.sqrt(4)

            def run(self):
                return functional.relu(x) * self.gain

        return Local().run(), Local

    f = jit(fn)
    results = fresh(f) + fresh(f)
    return [y for y, _ in results] + [len({cls for _, cls in results})]


def case_old_style_sequence_protocol(jit):
    """An object with only __getitem__ can be iterated, unpacked and searched. [one graph]"""

    class Three:
        def __getitem__(self, i):
            if i >= 3:
                raise IndexError(i)
            return i * i

    def fn(x):
        a, b, c = Three()
        for k in Three():
            x = x * 2 + k
        else:
            x = x - c
        return x, 4 in Three(), 5 not in Three(), a < b < c

    return fresh(jit(fn))


def case_strict_zip_and_dict_changed_during_iteration(jit):
    """A strict zip and a dict that grows while iterated raise their usual errors."""

    def fn(x, names, grow):
        table = dict(zip(names, x.unbind(), strict=True))
        for name in table:
            x = x + table[name]
            if grow:
                table[name * 2] = x
        return x

    f, x = jit(fn), torch.randn(3)
    calls = [("abc", False), ("ab", False), ("abc", True)]
    return [attempt(f, x, *call) for call in calls for _ in range(2)]
