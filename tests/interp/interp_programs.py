"""Programs that between them use the language. Each logs what it sees, and may raise."""

import collections
import contextlib
import dataclasses
import enum
import sys
import types

PROGRAMS = []
counter = 0


def program(function):
    PROGRAMS.append(function)
    return function


def attempt(log, *functions):
    for function in functions:
        try:
            log(function())
        except Exception as error:
            log(error)


def echo(*args, **kwargs):
    return args, kwargs


@program
def arithmetic(log):
    a, b = 7, 2
    log(a + b, a - b, a * b, a / b, a // b, a % b, a**b, a << b, a >> b, a & b, a | b, a ^ b)
    log(-a, +a, ~a, not a, a < b, a <= b, a == b, a != b, a > b, a >= b, a is b, a is not b)
    a += b
    a -= 1
    a *= b
    a //= 3
    a %= 9
    a **= b
    a <<= b
    a >>= 1
    a &= 62
    a |= 1
    a ^= b
    a /= b
    return a, 1 < b < 3, 3 < b < 5, b in (1, 2), b not in [b], a and b, 0 or b, not (a or b)


class Noisy:
    def __init__(self, log, value):
        self.log, self.value = log, value

    def __bool__(self):
        self.log("bool", self.value)
        return self.value

    def __lt__(self, other):
        return self

    def __matmul__(self, other):
        return "matmul"

    def __imatmul__(self, other):
        return "imatmul"


@program
def truth_is_taken_once(log):
    yes, no = Noisy(log, True), Noisy(log, False)
    if yes and not no:
        log(1)
    if no < yes or yes < no:
        log(2)
    if yes if no else no:
        log(3)
    log((no or yes).value, (no and yes).value, yes @ no)
    while yes < no < yes:
        break
    yes @= no
    return yes


@program
def loops(log):
    for i in range(3):
        for j in "ab":
            if i == 1:
                continue
            if i == 2:
                break
            log(i, j)
        else:
            log("else")
    n, node = 2, (1, (2, None))
    while n:
        n -= 1
    while not n > 1:
        n += 1
    while node is not None:
        node = node[1]
    while node is None:
        node = n = n - 1 or 5 if n < 2 else None
        n = 1
    for i in (4, 5):
        return i, n


@program
def containers(log):
    a, items = 1, [1, 2, 3, 4]
    log((a, a), [a], {a}, {a: 2, 3: a}, {"x": a, "y": 2, "z": items}, [*items, *"ab", a], (*items,))
    log({*items, a}, {**{a: 1}, "k": 2, **collections.OrderedDict(z=1)}, items[a:], items[::2])
    items[0] = 5
    items[a:3] = "xyz"
    items[::4] = 0, 0
    items[-1] += 1
    del items[0], items[:a]
    box = types.SimpleNamespace(v=1)
    box.w = 2
    box.v += box.w
    del box.w
    return items, box


@program
def comprehensions(log):
    x = "outer"
    log([x for x in range(3) if x], {k: v for k, v in ("ab", "cd")}, {y % 2 for y in (1, 2, 3)})
    log([f() for f in [lambda: z for z in (1, 2)]], [[i * j for i in (1, 2)] for j in (3, 4)])
    log(sum(v for v in (1, 2)), any(v for v in (0, 1)), tuple(v for v in "a"))
    try:
        [1 / x for x in (1, 0)]
    except ZeroDivisionError:
        log(x)
    return [w := n for n in (1, 2)], w


@program
def strings(log):
    name, width = "é", 5
    return f"{name}{name!r}{name!a} {name!s:>{width}} {width:03d}{width=}", "%s-%r" % (name, width)


@program
def unpacking(log):
    a, (b, c) = 1, "xy"
    first, *middle, last = iter(range(4))
    (*everything,) = {1: 2}
    a, b = b, a
    return a, b, c, first, middle, last, everything


def pair(values):
    a, b = values
    return a, b


def starred(values):
    a, b, *c, d = values
    return a, b, c, d


class NotIterable:
    __iter__ = None


@program
def unpacking_errors(log):
    attempt(log, lambda: pair([1]), lambda: pair([1, 2, 3]), lambda: pair("abc"), lambda: pair(1))
    attempt(log, lambda: starred([1]), lambda: starred("ab"), lambda: pair(NotIterable()))


@program
def star_errors(log):
    one, keywords = 1, {"a": 1}
    attempt(log, lambda: [*one], lambda: {*one}, lambda: {**one}, lambda: echo(*one))
    attempt(log, lambda: echo(**one), lambda: echo(a=1, **keywords), lambda: [*log])
    attempt(log, lambda: dict(**keywords, **types.MappingProxyType(keywords)))
    attempt(log, lambda: {**collections.deque()}, lambda: echo(**{1: 2}))


def parameters(a, b=2, /, c=3, *rest, d, e=5, **more):
    return a, b, c, rest, d, e, more


@program
def calls(log):
    log(parameters(1, d=4), parameters(1, 2, 3, 4, d=0, a=1), parameters(*[1], **{"d": 1}, c=0))
    log(echo(x=1 if log else 2), echo(*"a", *"b"), "a b".split(sep=" "), echo(**{}))
    return parameters(1)


@program
def functions(log):
    captured = 1

    def bare():
        "doc"

    def full(a: int, b: str = "b", *, c=captured) -> list:
        return a, b, c, captured

    def keyword_only(*, k=1):
        return k

    @contextlib.contextmanager
    def decorated(x=0):
        yield x

    log(full(0), full.__annotations__, full.__qualname__, full.__module__, bare.__doc__)
    with decorated() as x:
        return x, keyword_only(), bare()


@program
def cells(log, argument=1):
    def bump():
        nonlocal argument
        argument += 1
        return lambda: argument + late

    def forget():
        nonlocal argument
        del argument

    read = bump()
    attempt(log, read)
    late = 10
    log(read(), argument)
    attempt(log, forget, forget)
    return argument


@program
def variables(log):
    global counter, temporary
    counter = temporary = 5
    counter += 1
    del temporary
    attempt(log, lambda: temporary)  # noqa: F821
    try:
        del temporary
    except NameError as error:
        log(error, error.name)
    local = counter
    del local
    try:
        del local  # noqa: F821
    except UnboundLocalError as error:
        log(error)
    return local  # noqa: F821


class Base:
    scale = 2

    def method(self, x):
        return x * 2

    @classmethod
    def make(cls):
        return cls.__name__


class Derived(Base):
    def method(self, x):
        x += 1
        return super().method(x) + super(Derived, self).method(1) + super().scale

    def captured(self):
        return (lambda: self.scale)() + super().method(1)

    @classmethod
    def make(cls):
        return super().make()


@program
def classes(log):
    size = 3

    class Local(Base, metaclass=type):
        length = size

    return Derived().method(1), Derived().captured(), Derived.make(), Local.length, Local.make()


@program
def imports(log):
    import os.path
    import os.path as alias
    from math import floor, pi

    log(os.path is alias, floor(pi))
    try:
        from sys import missing
    except ImportError as error:
        log(error, error.name, error.path)
    from os import missing

    return missing


@program
def handlers(log):
    for error in (KeyError("k"), IndexError, None):
        try:
            try:
                if error:
                    raise error
            except (ValueError, KeyError) as caught:
                log(caught, sys.exception())
                continue
            else:
                log("else")
            finally:
                log("finally", sys.exception())
        except LookupError:
            log(sys.exception())
    try:
        return sys.exception()
    finally:
        log("last")


def fail(message):
    raise ValueError(message)


def reraise():
    try:
        fail("inner")
    except ValueError:
        pass
    raise


@program
def chaining(log):
    try:
        try:
            fail("first")
        except ValueError:
            try:
                fail("second")
            except ValueError as second:
                log(second)
            log(sys.exception())
            reraise()
    except ValueError as first:
        attempt(log, lambda: fail("third"), lambda: 1 / 0)
        raise KeyError from first


class Odd(Exception):
    def __new__(cls):
        return 1


@program
def odd_raises(log):
    def raise_from(exception, cause):
        raise exception from cause

    def catch(classes):
        try:
            fail("x")
        except classes:
            return "caught"

    attempt(log, lambda: raise_from(1, None), lambda: raise_from(KeyError, 1))
    attempt(log, lambda: raise_from(Odd, None), lambda: raise_from(KeyError, OSError))
    attempt(log, lambda: catch((ValueError, int)), lambda: catch(Exception), reraise)
    assert log, "fine"
    assert not log, "message"


@program
def interrupts(log):
    def interrupted():
        try:
            raise KeyboardInterrupt
        except Exception:
            log("wrong")
        finally:
            log("cleanup")

    try:
        interrupted()
    finally:
        log(sys.exception())


class Manager:
    def __init__(self, log, swallow=False):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log("enter", sys.exception())
        return 1, 2

    def __exit__(self, kind, error, traceback):
        self.log("exit", kind, error, traceback is getattr(error, "__traceback__", None))
        self.log(sys.exception())
        return self.swallow


@program
def managers(log):
    with Manager(log) as (a, b), Manager(log, swallow=True):
        fail("swallowed")
    for _ in range(2):
        with Manager(log):
            break
    with Manager(log):
        fail(a + b)


@program
def bad_managers(log):
    def use(manager):
        with manager:
            pass

    half = type("Half", (), {"__enter__": echo})
    asynchronous = type("Async", (), {"__aenter__": echo, "__aexit__": echo})
    attempt(log, lambda: use(1), lambda: use(half()), lambda: use(asynchronous()))


@program
def exception_groups(log):
    try:
        raise ValueError("naked")
    except* ValueError as group:
        log(group.exceptions)
    try:
        raise ExceptionGroup("g", [ValueError(1), ExceptionGroup("h", [KeyError(2), OSError(3)])])
    except* ValueError as group:
        log(group, sys.exception())
        raise
    except* KeyError:
        raise TypeError("new")
    except* ZeroDivisionError:
        log("wrong")


@dataclasses.dataclass
class Point:
    x: int
    y: int


class Colour(enum.Enum):
    RED = 1


def classify(subject):
    match subject:
        case 0 | None:
            return "nothing"
        case [first, *rest] if rest:
            return first, rest
        case {"k": value, **others}:
            return value, others
        case Point(0, y=y):
            return y
        case int(n) | str(n):
            return n
        case Colour.RED:
            return "red"
        case Base(missing=_):
            return "wrong"


@program
def matching(log):
    for subject in (None, [1, 2], {"k": 1, "j": 2}, {"j": 1}, Point(0, 1), "s", Colour.RED, Base()):
        log(classify(subject))


@program
def matching_errors(log):
    def positional(subject, cls):
        match subject:
            case cls(1, 2, x=1):
                pass

    attempt(log, lambda: positional(1, int), lambda: positional(1, 2))
    attempt(log, lambda: positional(Point(1, 2), Point), lambda: positional(Base(), Base))


def accumulate(log, total=0):
    try:
        while total < 10:
            try:
                total += (yield total) or 1
            except KeyError as error:
                log(error)
                yield sys.exception()
                log(sys.exception())
        return total
    finally:
        log("closing", sys.exception())


@program
def generators(log):
    g = accumulate(log)
    log(g.__name__, g.__qualname__, next(g), g.send(3), g.throw(KeyError("k")), sys.exception())
    log(next(g))
    attempt(log, lambda: g.send(20), lambda: next(g), lambda: g.throw(OSError()))
    for value in accumulate(log, 8):
        log(value)
    return list(accumulate(log, 9))


@program
def closing_generators(log):
    def stubborn():
        try:
            yield
        except GeneratorExit:
            yield

    g = accumulate(log)
    next(g)
    g.close()
    accumulate(log).close()
    attempt(log, lambda: accumulate(log).throw(OSError()), lambda: accumulate(log).send(1))
    g = stubborn()
    next(g)
    attempt(log, g.close)
    return list(g)


def delegating(log):
    try:
        log((yield from accumulate(log, 5)))
        yield from [1, 2]
    except OSError as error:
        log(error)
        yield "recovered"


@program
def delegation(log):
    g = delegating(log)
    log(next(g), g.throw(KeyError("k")), next(g), g.send(9), g.throw(OSError("list")), list(g))
    g = delegating(log)
    log(next(g), g.throw(OSError("through")), list(g))
    g = delegating(log)
    next(g)
    g.close()
    g = delegating(log)
    next(g)
    g.throw(GeneratorExit())


@program
def delegate_returns_on_throw(log):
    def inner():
        try:
            yield 1
        except KeyError:
            return "done"

    def outer():
        yield (yield from inner())

    g = outer()
    return next(g), g.throw(KeyError()), list(g)


@program
def stop_iteration_escapes(log):
    def broken():
        yield 1
        next(iter(()))

    for value in broken():
        log(value)


@program
def stack_is_visible(log):
    def inner():
        log(sys._getframe(1).f_code.co_name, sys._getframe().f_back.f_lineno)

    def middle():
        inner()

    middle()


def inspects_locals(a, b=2):
    unused = [a]
    return sorted(locals().items()), lambda: a


def awaits():
    async def coroutine(x):
        return x + 1

    return coroutine(1)


@program
def needs_cpython(log):
    coroutine = awaits()
    attempt(log, lambda: coroutine.send(None))
    return inspects_locals(1)[0], coroutine.__qualname__


class BadIterable:
    def __iter__(self):
        raise KeyError("no iterator")


class BadMapping:
    def keys(self):
        raise AttributeError("no keys")


@program
def errors_before_a_loop_starts(log):
    number, bad = 1, BadIterable()
    attempt(log, lambda: list(n for n in number), lambda: list(n for n in bad))
    for mapping in (BadMapping(), types.SimpleNamespace(keys=int)):
        attempt(log, lambda: {**mapping}, lambda: echo(**mapping))


def _wide_program():
    """Has too many variables, constants and instructions for one-byte arguments."""
    assignments = "".join(f"        v{i} = {i + 1000}\n" for i in range(270))
    source = (
        f"def wide(log):\n    if not log:\n{assignments}    i, v0, v260, v269 = 0, 1, 2, 3.5\n"
        "    try:\n        log(echo(k=v269), v0 / i)\n    finally:\n        log(v260)\n"
    )
    namespace = {}
    exec(compile(source, __file__, "exec"), globals(), namespace)
    return namespace["wide"]


program(_wide_program())
