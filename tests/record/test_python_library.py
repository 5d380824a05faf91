"""The standard library is captured in one graph, and follows outside state on replay.

Each program takes a tensor and a `State`. It runs on a series of states, natively and compiled.
"""

import abc
import bisect
import collections
import collections.abc
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import itertools
import math
import operator
import types
import typing
import weakref

import pytest
import torch
from torch.utils import _pytree as pytree

import magneto
from support import CountingBackend, assert_same

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


class Color(enum.Enum):
    RED = 1
    BLUE = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass
class Config:
    width: int
    sizes: list = dataclasses.field(default_factory=list)
    name: str = "net"

    def __post_init__(self):
        self.double = 2 * self.width


@dataclasses.dataclass(frozen=True, order=True)
class Frozen:
    rank: int
    color: Color = Color.RED


SHARED = Config(1)
Pair = collections.namedtuple("Pair", "left right", defaults=[0])


class Typed(typing.NamedTuple):
    count: int
    label: str = "t"


@functools.total_ordering
class Key:
    def __init__(self, rank):
        self.rank = rank

    def __hash__(self):
        return hash(self.rank % 2)

    def __eq__(self, other):
        return isinstance(other, Key) and self.rank == other.rank

    def __lt__(self, other):
        return self.rank < other.rank

    def __repr__(self):
        return f"Key({self.rank})"


class Slotted:
    __slots__ = ("__second", "first", "unset")

    def __init__(self, first, second):
        self.first, self.__second = first, second

    def total(self):
        return self.first + self.__second


class Lazy:
    def __init__(self, base):
        self.base = base

    @functools.cached_property
    def square(self):
        return self.base**2


class Table(collections.abc.MutableMapping):
    def __init__(self, entries):
        self.entries = dict(entries)

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Row(collections.abc.Sequence):
    def __init__(self, items):
        self.items = items

    def __getitem__(self, index):
        return self.items[index]

    def __len__(self):
        return len(self.items)


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


class Square(Shape):
    def area(self):
        return 4


T = typing.TypeVar("T")


class Box(typing.Generic[T]):
    def __init__(self, item):
        self.item = item


class State:
    def __init__(self, n, numbers, text):
        self.n, self.numbers, self.text = n, numbers, text
        self.table = {letter: index for index, letter in enumerate(text)}
        self.color = Color(n % 2 + 1)
        self.config = Config(n, list(numbers))
        self.keyed = {Key(number): number for number in numbers}
        self.queue = collections.deque(numbers, maxlen=4)
        self.ordered = collections.OrderedDict(self.table)
        self.lazy = Lazy(n)
        self.weak = weakref.WeakKeyDictionary({self.lazy: n})
        self.function = (lambda a, b=2: 0) if n % 2 else (lambda a, *rest, c=n, **more: 0)

    def visible(self):
        return {name: value for name, value in vars(self).items() if name not in _OPAQUE}


_OPAQUE = ("function", "weak")
STATES = [(3, [3, 1, 2], "abca"), (4, [3, 1, 2], "abca"), (3, [5, 3, 4, 3, 1], "b c,a")]


@program
def builtin_functions(x, s):
    n = s.numbers
    found = [min(n), max(n, key=lambda v: -v), sum(n), sorted(n, reverse=True), any(n), all(n)]
    found += [list(zip(n, s.text)), list(zip(n, n, strict=True)), list(enumerate(reversed(n), 1))]
    found += [list(map(pow, n, n)), list(filter(None, n)), divmod(s.n, 2), round(s.n / 7, 2)]
    return found, list(enumerate(v for v in n)), list(iter(list(n).pop, 3)), hex(s.n), abs(-s.n)


@program
def list_methods(x, s):
    n = s.numbers
    n.insert(1, s.n), n.remove(1), n.extend([7, 8]), n.sort(key=operator.neg), n.reverse()
    n[1:2] = [0, 0]
    return n.index(7), n.count(3), n.pop(), n[::2], n * 2, 2 * (x,), 2 * [x], n.copy(), 8 in n


@program
def dict_methods(x, s):
    t = s.table
    t.setdefault("z", s.n), t.update(q=1), t.update([("r", 2)])
    merged = t | {"a": x}
    return t.pop("a"), t.popitem(), merged, dict.fromkeys(t, 0), ("b", 1) in t.items(), t == merged


@program
def set_methods(x, s):
    a, b = set(s.numbers), {1, s.n, 9}
    a.add(6), a.discard(1)
    parts = a | b, a & b, a - b, a ^ b, frozenset(a), s.table.keys() & {"a", "z"}
    return [sorted(part) for part in parts], a <= b, a.isdisjoint(b), {frozenset(b): 1}


@program
def string_methods(x, s):
    t = s.text
    found = t.upper(), t.split(","), t.partition("c"), t.startswith(("a", "z")), t.encode(), t[1:]
    return found, "-".join(reversed(t)), t.replace("a", "o").center(9, "*"), t * 2, "c" in t


@program
def string_formats(x, s):
    key, n = Key(s.n), s.n
    plain = f"{n:03d} {s.text!r:>9} {n / 3:.2f} {n=}", "%d %s" % (n, s.numbers), "{k}".format(k=n)
    return plain, f"{key} {s.color}", "{0!r:>8} {0.rank} {k}".format(key, k=s.color), "%r%%" % key


@program
def dataclass_functions(x, s):
    made = dataclasses.replace(s.config, width=s.n + 1)
    names = [field.name for field in dataclasses.fields(made)]
    return made, names, dataclasses.asdict(made), dataclasses.astuple(made), made == s.config


@program
def dataclass_methods(x, s):
    key = Frozen(s.n, s.color)
    SHARED.width = s.n
    return repr(SHARED), {key: x}[Frozen(s.n, s.color)], key < Frozen(5), Config(1).double


@program
def named_tuples(x, s):
    pair = Pair(x)._replace(right=s.n)
    left, right = pair
    return pair._asdict(), Pair._make([left, right]), Typed(s.n), repr(Typed(s.n)), pair._fields


@program
def enums(x, s):
    looked_up = Color(s.n % 2 + 1), Color["RED"], list(Color), len(Color), s.color in Color
    flags = Access.READ | Access.WRITE
    return looked_up, s.color.name, s.color.value, {s.color: 1}, Access.READ in flags, Level.LOW + 1


@program
def wrapping(x, s):
    def scale(value, by=1):
        """Scales."""
        return value * by

    @functools.wraps(scale)
    def wrapper(*args, **kwargs):
        return scale(*args, **kwargs) + 1

    step = functools.partial(wrapper, by=s.n)
    total = functools.reduce(operator.add, s.numbers, x)
    return step(total), wrapper.__name__, wrapper.__doc__, wrapper.__wrapped__ is scale


@functools.singledispatch
def describe(value):
    return "other"


describe.register(collections.abc.Sequence, lambda value: len(value))
describe.register(int, lambda value: -value)


@program
def single_dispatch(x, s):
    return [describe(value) for value in (x, s.n, s.numbers, s.color)]


@functools.lru_cache(maxsize=32)
def cube(n, power=3):
    return n**power


@program
def caches(x, s):
    return cube(s.n), cube(s.n, power=2), s.lazy.square, Lazy(x).square


@program
def orderings(x, s):
    keys = [Key(number) for number in s.numbers]
    backward = sorted(s.numbers, key=functools.cmp_to_key(lambda a, b: b - a))
    return sorted(keys), max(keys), keys[0] >= keys[1], keys[0] <= keys[1], backward


@program
def hand_written_keys(x, s):
    s.keyed[Key(s.n)] = "set"
    return s.keyed.get(Key(1)), Key(5) in s.keyed, len({Key(s.n), Key(3)}), s.keyed.pop(Key(3))


@program
def weak_lookups(x, s):
    return s.weak[s.lazy], s.weak.get(s, "none"), s.lazy in s.weak


@program
def slicing_iterators(x, s):
    n, it = s.numbers, itertools
    lazy = it.chain(n, [x]), it.chain.from_iterable([n, n]), it.islice(it.cycle(n), 1, 7, 2)
    lazy += zip(it.count(s.n), it.repeat(x, 2)), it.accumulate(n), it.pairwise(n), *it.tee(n)
    return [list(each) for each in lazy]


@program
def choosing_iterators(x, s):
    n, it, odd = s.numbers, itertools, lambda v: v % 2
    lazy = it.starmap(pow, zip(n, n)), it.compress(n, [1, 0, 1]), it.filterfalse(odd, n)
    lazy += it.takewhile(odd, n), it.dropwhile(odd, n), it.zip_longest(n, "ab", fillvalue=0)
    lazy += it.product(n, "ab"), it.combinations(n, 2), it.permutations(n[:3])
    return [list(each) for each in lazy], [(k, list(g)) for k, g in it.groupby(n, odd)]


@program
def operators(x, s):
    got = operator.itemgetter(0, -1)(s.numbers), operator.attrgetter("config.width")(s)
    found = operator.countOf(s.numbers, 3), operator.indexOf(s.numbers, 1)
    return got, found, operator.methodcaller("add", s.n)(x), operator.concat(s.numbers, [x])


@program
def counters(x, s):
    counts = collections.Counter(s.text)
    counts.update("ab")
    both = counts + collections.Counter(a=s.n)
    return counts.most_common(2), counts.most_common(), both, sorted(counts.elements())


@program
def heaps(x, s):
    heapq.heapify(heap := s.numbers)
    heapq.heappush(heap, s.n)
    taken = heapq.heappop(heap), heapq.heappushpop(heap, 4), heapq.heapreplace(heap, 0)
    return taken, heapq.nsmallest(2, heap), list(heapq.merge([1, 4], sorted(heap)))


@program
def bisection(x, s):
    ordered = sorted(s.numbers)
    bisect.insort(ordered, s.n)
    return ordered, bisect.bisect(ordered, 3), bisect.bisect_left(ordered, 6, key=lambda v: 2 * v)


@program
def chained_maps(x, s):
    chain = collections.ChainMap({"a": x}, s.table)
    child = chain.new_child({"b": s.n})
    child["c"] = 0
    return dict(child), len(chain), "c" in chain, child.parents["b"], chain.get("z", 1)


@program
def ordered_and_default_dicts(x, s):
    s.ordered.move_to_end("b")
    groups = collections.defaultdict(list)
    for number in s.numbers:
        groups[number % 2].append(x * number)
    return s.ordered.popitem(last=False), s.ordered != s.ordered.copy(), s.ordered | {0: 1}, groups


@program
def deques(x, s):
    q = s.queue
    q.append(s.n), q.appendleft(7), q.rotate(1), q.extend([8, 9]), q.remove(8)
    return q.popleft(), list(q), q[0], len(q), q.copy(), 9 in q


@program
def abstract_mixins(x, s):
    table, row = Table(s.table), Row(s.numbers)
    table.update(z=s.n), table.setdefault("y", 1), table.pop("a")
    tests = isinstance(row, collections.abc.Sequence), isinstance(Square(), Shape)
    return list(table.items()), "b" in table, list(reversed(row)), row.index(1), 4 in row, tests


@contextlib.contextmanager
def noting(log, name):
    log.append(name)
    try:
        yield name
    finally:
        log.append(f"/{name}")


@program
def context_managers(x, s):
    with contextlib.ExitStack() as stack, contextlib.nullcontext(s.n) as n:
        names = [stack.enter_context(noting(s.numbers, letter)) for letter in s.text[:2]]
        stack.callback(s.numbers.append, n)
        with contextlib.suppress(KeyError):
            names.append(s.table[" "])
    return names, noting(s.numbers, "call")(lambda: x * 2)()


@program
def shallow_copies(x, s):
    things = s.numbers, s.table, s.config, s.ordered, s.queue, Pair(x, s.n), {1, s.n}
    copies = [copy.copy(thing) for thing in things]
    return copies, copies[2].sizes is s.config.sizes, copy.copy(Slotted(x, s.n)).total()


@program
def deep_copies(x, s):
    loop = [s.numbers, s.numbers, s.config, (s.table, s.color), Pair([s.n]), {1, s.n}, s.ordered]
    loop += [s.queue, types.SimpleNamespace(a=[1]), Slotted(1, s.n), loop]
    made = copy.deepcopy(loop)
    made[0].append(0)
    return made[:-2], made[-2].total(), made[-1] is made, made[2].sizes is s.config.sizes


@program
def mathematics(x, s):
    n = s.n
    return x * math.sqrt(n), math.ceil(n / 2), math.prod(s.numbers), math.gcd(n, 6), math.isinf(n)


@program
def signatures(x, s):
    signature = inspect.signature(s.function)
    bound = signature.bind(x)
    bound.apply_defaults()
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    return dict(bound.arguments), kinds, list(inspect.signature(s.visible).parameters)


@program
def pytrees(x, s):
    tree = {"a": [x, (x * 2, s.numbers)], "b": Pair(x, s.n), "c": s.ordered}
    leaves, spec = pytree.tree_flatten(tree)
    doubled = pytree.tree_map_only(torch.Tensor, lambda t: t * 2, tree)
    return pytree.tree_unflatten(leaves[::-1], spec), doubled, pytree.tree_leaves(tree)


@program
def annotations(x, s):
    def inner(
        a: typing.Optional[torch.Tensor],
        b: typing.List[typing.Tuple[int, ...]] | None = None,
        c: collections.abc.Callable[[int], dict[str, int | None]] = abs,
        d: typing.Union[Box[int], "Key", typing.Literal[1], collections.abc.Sequence[T]] = 1,
    ) -> typing.Dict[str, typing.Any]:
        return a * c(-s.n)

    return inner(typing.cast(typing.List[int], x)), isinstance(s.n, int | str), Box[int] is None


@program
def generic_classes(x, s):
    return Box[int](s.n).item


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_one_graph_follows_the_state(function):
    def both(x, state):
        return x + 1, function(x, state)

    backend = CountingBackend()
    compiled = magneto.compile(both, backend=backend, fullgraph=True)

    def compare(settings):
        outcomes = []
        for call in (compiled, both):
            state = State(*copy.deepcopy(settings))
            outcomes.append((call(torch.arange(3.0), state), state.visible()))
        assert_same(*outcomes)

    compare(STATES[0])  # the library's own caches fill here
    for settings in STATES:
        compare(settings)
        recordings, runs = magneto.stats(compiled).recordings, backend.runs
        compare(settings)
        assert (magneto.stats(compiled).recordings, backend.runs) == (recordings, runs + 1)
