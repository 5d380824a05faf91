"""Random programs, and random changes to their state, as Python source.

A template names the kinds of expression that it needs with `$`:

    T  a tensor of n rows of 3     R  one row           Z  a scalar tensor    U  any tensor
    N  an int                      F  a float           B  a truth value      W  a string
    L  a list of ints              D  a dict of ints    K  a key              S  a set of ints
    Q  a deque of ints             O  an object         P  one with slots     I  an iterator
    V  anything                    H  a hashable        E  an error class     C  a callable on T

`$BLOCK` on a line of its own stands for statements. In each table the first list is not recursive.
"""

import functools
import random
import re
import textwrap
from typing import NamedTuple

PARAMETERS = "x, y, k, z, v, a, b, d, e, o, p"


def _each(text):
    return tuple(part.strip() for part in re.split(r";;|\n", text) if part.strip())


@functools.cache
def _matching(theme, templates):
    return [template for template in templates if re.search(theme, template)]


EXPRESSIONS = {
    "T": (
        "x;; y;; x;; y;; x",
        """
        ($T + $T);; ($T * $R);; ($T - $N);; ($T * $F);; $T.sin();; torch.relu($T);; (-$T)
        ($T + $Z);; torch.where($T > 0, $T, $R);; $T.clone();; $T.detach();; $T.contiguous()
        $T[:];; $T.view(-1, 3);; $T.t().t();; $T.flip(0);; $T.float();; $T.cumsum(0);; $C($T)
        torch.rand_like($T);; (torch.randn(x.shape[0], 3) + $T);; $T.add_($N);; $T.mul_(0.5)
        torch.cat([$T, $T])[: len(x)];; $T.reshape(x.size(0), 3);; ($T if $B else $T)
        torch.nn.functional.dropout($T, 0.5, NET.training);; ($T @ torch.eye(3, dtype=x.dtype))
        sum(t * n for n, t in enumerate([$T, $T]));; $T.roll($N, 1);; torch.full(x.shape, $F)
        torch.stack([$T, $T]).unbind()[1];; $T.clamp(min=$F);; paused($T);; $T.to(y.dtype)
        $R.expand(len(x), 3).clone();; $T.data;; $T[None][0];; ($T / ($U.numel() + 1));; $T.tril($N)
        $T.repeat(2, 1)[x.shape[0] :];; torch.add($T, $T, alpha=$N);; $T.masked_fill($T > 0, $F)
        torch.add(x.detach(), 1, out=y);; ($T * torch.arange(len(x))[:, None]);; $T.sort(0).values
        """,
    ),
    "R": (
        "ROW;; o.row;; NET.scale;; ROWS[0];; ROWS[-1];; Base.row",
        """
        $T.sum(0);; $T[0];; $T[$N];; ($R + $R);; ($R * $N);; torch.rand(3);; $O.row;; $R.tanh()
        torch.tensor([$F, 1.0, 2.0]);; torch.arange(3.0);; $R[INDEX];; $R.gather(0, INDEX)
        NET.linear.bias;; $R.add_(1);; $T[: $N].sum(0);; torch.zeros(3);; $T[$T[:, 0] > 0].sum(0)
        """,
    ),
    "Z": (
        "x.sum();; ROW[0];; y.sum()",
        """
        $T.sum();; $R.max();; $T.max();; $U.sum();; $R[$N % 3];; torch.tensor($F)
        torch.linalg.cholesky($R.float().diag()).sum();; torch.rand(())
        """,
    ),
    "U": (
        "x;; INDEX;; ROW",
        """
        $T;; $R;; $Z;; $T.nonzero();; $T[$T > 0];; $T[1:];; $T[:, 0];; $T.t();; $T.squeeze()
        torch.ones($N % 4);; $T.flatten();; $T.split(2)[-1];; $T.chunk(2)[0];; $R.unique()
        torch.arange(($T > 0).sum().item());; torch.multinomial($R.float().exp(), 2);; $T[::2]
        $T[$N:];; $U.view(-1);; $T.narrow(0, 0, $N);; $T.topk($N % 3, 0).indices;; $U.unsqueeze(0)
        x.new_zeros($U.shape);; $T.view($N, -1);; ($U + $U);; $U.long();; $U.squeeze(0);; ($U > $F)
        torch.tensor($L);; $T.mean(0, keepdim=bool($B));; $T.sum($N % 2);; $T[$L];; $U.contiguous()
        """,
    ),
    "N": (
        "k;; k;; COUNT;; o.n;; p.n;; Base.level;; 0;; 1;; 2;; -1;; NET.steps;; read_cell()",
        """
        ($N + $N);; ($N - 1);; ($N * 2 % 7);; ($N // 2);; (6 // $N);; max($N, $N);; abs($N)
        len($L);; len($D);; len($S);; len($Q);; $L[0];; $L[-1];; $L[$N];; $Q[0];; $Q[-1];; sum($L)
        $D.get($K, $N);; $D[$K];; $D.pop($K, 0);; $D.setdefault($K, $N);; sum($D.values())
        $O.n;; $P.n;; $O.level;; type($O).level;; getattr($O, 'extra', $N);; $O.doubled;; $O.bump()
        getattr($P, 'extra', 3);; next($I, -1);; next($I);; $L.pop();; $Q.popleft();; int($B)
        $T.shape[0];; $U.numel();; $U.dim();; len($T);; $T.stride(0);; INDEX[0].item();; len($W)
        ($T > 0).sum().item();; len($T[$T > 0]);; bump_cell();; shifted($N);; random.randint(0, 3)
        $L.count($N);; min($S, default=0);; TALLY[$K];; paused($N);; ($N if $B else $N);; len(BAG)
        MARKS.get($H, 0);; SETTING.get();; vars($O).get('extra', 0);; Pair($N, $N).left
        $U.shape[-1];; len($U.shape);; len($T.split(2));; ($T.size(0) // 2);; $T.storage_offset()
        $L.index($N);; len({id(o), id(OTHER), id(a), id(b)});; len({$H, $H})
        ($N ** 2 % 5);; int($F)
        (lambda *n, **m: len(n) + len(m))(*$L, **vars($O));; HELD.send(None);; cached($N % 3)
        """,
    ),
    "F": (
        "z;; z;; RATE;; 0.5;; -1.5;; o.rate",
        """
        ($F + $N);; ($F * 0.5);; (1 / $F);; float($N);; $Z.item();; float($Z);; random.random()
        math.sqrt($F);; min($F, 1.0);; round($F, 1);; math.copysign(1.0, $F);; $R.tolist()[1]
        """,
    ),
    "B": (
        "FLAG;; k;; o.flag;; NET.training;; v",
        """
        ($N > $N);; ($N == 1);; ($N % 2);; ($F < 0.7);; (not $B);; ($B and $B);; ($B or $B)
        bool($Z > 0);; bool(($T > 1).any());; (x.shape[0] > 2);; (len(x) == 1);; (v is None)
        bool($L);; bool($D);; bool($Q);; bool($S);; ($K in $D);; ($N in $S);; ($N in $L)
        ($L is $L);; ($D is $D);; ($O is $O);; ($T is $T);; ($L == $L);; ($D == $D);; ($H in MARKS)
        hasattr($O, 'extra');; hasattr($P, 'extra');; isinstance($O, Derived);; isinstance(v, int)
        ($T.dtype == torch.float32);; $T.requires_grad;; $T.is_contiguous();; ($W == 'a')
        torch.is_grad_enabled();; any(n > 1 for n in $L);; ('LATE' in globals());; (v is $L)
        ($U.shape == $U.shape);; ($U is $U);; $T.is_leaf;; (x.grad is None);; ($O in [o, OTHER])
        ($S <= $S);; ($D.keys() == $D.keys());; (random.random() < 0.5);; hasattr($T, 'tag')
        """,
    ),
    "W": (
        "NAME;; 'a';; 'b'",
        """
        f'{$N}';; f'{$F:.2f}';; str($L);; ($W + $W)[:4];; $W.upper();; repr($D);; str($N)
        ('%d %s' % ($F, $N));; type($O).__name__;; '-'.join(map(str, $L));; str(x.shape)
        """,
    ),
    "L": (
        "a;; b;; a;; b;; ITEMS;; o.items",
        """
        [$N, $N];; [];; $L[:2];; ($L[:2] + $L[-1:]);; list($Q);; sorted($S);; $O.items;; $P.items
        [n + $N for n in $L[:3]];; [n for n in $L if n > 0];; list($D.values());; sorted($L)
        list(x.shape);; list(itertools.islice($I, 2));; GROUPS[$K];; paused($L);; remembered()
        Base.shared;; $O.shared;; copy.deepcopy($L);; [*$L, *$Q][:4];; $L[::-1];; INDEX.tolist()
        """,
    ),
    "D": (
        "d;; e;; d;; e;; TABLE;; o.table",
        """
        {$K: $N, $K: $N};; {};; dict($D);; {**$D, $K: $N};; $O.table;; ORDERED;; $D.copy();; TALLY
        {key: n + 1 for key, n in $D.items()};; collections.OrderedDict(a=$N);; ($D | $D)
        dict(zip('abc', $L));; dict.fromkeys($D, $N);; collections.defaultdict(int, $D)
        """,
    ),
    "K": ("'a';; 'b';; 'c';; NAME;; 1", "($N % 3);; (1, $N % 2);; True;; 1.0;; $W"),
    "S": ("SEEN;; o.seen", "{$N, 1};; set($L);; ($S | $S);; ($S - {$N});; {n % 3 for n in $L}"),
    "Q": (
        "QUEUE;; o.queue",
        "collections.deque($L, maxlen=2);; collections.deque([$N]);; $O.queue",
    ),
    "O": (
        "o;; o;; OTHER;; o.peer",
        "Base($N);; Derived($N);; $O.peer;; copy.copy($O);; paused($O)",
    ),
    "P": ("p;; SLOTTED", "Slotted($N);; p"),
    "I": (
        "STREAM;; o.stream",
        """
        iter($L);; reversed($L);; iter(range($N % 4));; iter($D.values());; iter($Q);; counted($N)
        (n + 1 for n in $L);; map(shifted, $L);; iter(($N, $N));; (i for i, _ in enumerate($I))
        itertools.chain($L, $Q);; filter(None, $L);; iter($D.values());; tidy($L);; HELD
        """,
    ),
    "H": ("o;; OTHER;; x;; y;; p", "Key($N % 2);; ($O, 1);; $O;; shifted;; type($O);; Pair(1, $N)"),
    "V": (
        "v;; None;; k;; x;; a",
        """
        $T;; $U;; $N;; $F;; $B;; $W;; $L;; $D;; $S;; $Q;; $O;; $P;; $R;; ($V, $V);; [$V, $V];; $I
        {'v': $V};; Pair($V, $V);; $O.anything;; x.shape;; $O.bump;; $L.append;; Key($N);; ...
        (lambda q=$V: (q, k));; slice($N, None);; ValueError($V);; types.SimpleNamespace(v=$V)
        frozenset($S);; functools.partial(shifted, $N);; {Key($N): $V};; BAG[-1];; enumerate($L)
        vars($O);; $D.values();; zip($L, $I);; $T.max(1);; copy.deepcopy($O.table);; $T.grad
        """,
    ),
    "C": ("NET;; ACTIVATION;; NET.linear", "NET.layers;; o.apply;; (lambda t: t * $N);; NET"),
    "E": ("Exception", "LookupError;; (RuntimeError, IndexError);; ValueError;; Exception"),
}

STATEMENTS = _each(
    """
    x = $T;; y = $T;; x = $T;; y = y + $T;; x += $R;; y *= 0.5;; k = $N;; z = $F;; v = $V;; k += 1
    a = $L;; b = $L;; d = $D;; e = $D;; o = $O;; p = $P;; a, b = b, a;; k, *b = $L
    $T.add_($T);; $T[0] = $R;; $T[:, 1] = $F;; $R.mul_(0.5);; ROW.copy_($R);; $T.uniform_()
    $T[1:].zero_();; y[y > 1] = 0;; ROW = $R;; $O.row = $R;; ROWS.append($R);; NET.scale = $R
    COUNT = $N;; COUNT += 1;; RATE = $F;; FLAG = not FLAG;; NAME = $W;; ITEMS = $L;; TABLE = $D
    STREAM = $I;; $O.stream = $I;; OTHER = $O;; QUEUE = $Q;; globals()['LATE'] = $V;; bump_cell()
    $O.n = $N;; $O.n += 1;; $O.extra = $N;; del $O.extra;; $O.items = $L;; $O.table = $D
    $O.peer = $O;; $O.anything = $V;; $O.level = $N;; $O.doubled = $N;; vars($O)['n'] = $N
    $P.n = $N;; $P.extra = $N;; del $P.extra;; $P.items = $L;; Base.level += 1;; Derived.level = $N
    $L.append($N);; $L.append($N);; $L.extend($L[:2]);; $L.insert(0, $N);; $L[0] = $N;; $L.pop()
    $L.reverse();; $L.sort();; del $L[:1];; $L.clear();; a += [$N];; $L[1:] = $L[:2];; $L[-1] += 1
    $D[$K] = $N;; $D[$K] = $N;; del $D[$K];; $D.update($D);; $D.clear();; $D.popitem()
    TALLY[$K] += 1;; GROUPS[$K].append($N);; ORDERED.move_to_end($K);; MARKS[$H] = $N
    $S.add($N);; $S.discard($N);; $S.update($L);; $S.clear();; MARKS.pop($H, None)
    $Q.append($N);; $Q.appendleft($N);; $Q.rotate();; $Q.extend($L);; next($I, None)
    BAG.append($V);; BAG.append($V);; v = [v]; v.append(v);; BAG.append(a); a.append($N)
    NET.steps += 1;; NET.train(not NET.training);; NET.scale.add_(1);; SETTING.set($N)
    print($N, $W);; print($U);; print($L, $F, sep='|');; print(f'{$Z.item():.3f}');; print($D)
    warnings.warn($W);; LOGGER.warning('%s %s', $N, $L);; torch.manual_seed($N % 5)
    magneto.graph_break();; magneto.graph_break();; opaque($L);; opaque($O);; opaque($D)
    $U.unsqueeze_(0);; $T.requires_grad_();; $Z.backward();; $T.tag = $V;; $T.data = $T.clone()
    x.grad = None;; torch.set_grad_enabled(bool($B));; $T.detach_();; $T[$T > 0] *= 2;; $U.zero_()
    $T.index_add_(1, INDEX, $T.clone());; $T[$N] = $F;; HELD = tidy($L);; HELD.close();; del v
    $O.shared = $L;; Base.shared = $L;; vars($O).update(extra=$N);; $L.remove($N);; v = iter($D)
    shifted.__defaults__ = ($N,);; NET.linear.bias = torch.nn.Parameter($R.detach());; d |= $D
    assert $B, $W;; out.append($V);; out.append($N);; out.append($B);; out.append($U)
    out.append($N);; out.append($T);; out.append(list($D));; out.append(tuple($L))
    """
)

_LOOP = "\n    fuel += 1\n    if fuel > 5: break\n    $BLOCK"
COMPOUNDS = (
    "if $B:\n    $BLOCK",
    "if $B:\n    $BLOCK\nelse:\n    $BLOCK",
    "if $Z > 0:\n    $BLOCK\nelse:\n    $BLOCK",
    "if $B:\n    raise ValueError($N)",
    "if $B:\n    return x, out, $V",
    "for k in range($N % 3):\n    $BLOCK",
    "for _ in range(2):\n    $BLOCK\n    if $B: continue\n    $BLOCK",
    "for k in $L:" + _LOOP,
    "for k in $I:" + _LOOP + "\nelse:\n    $BLOCK",
    "for v, k in $D.items():" + _LOOP,
    "for k, (_, v) in enumerate(zip($L, $Q)):" + _LOOP,
    "for v in x:" + _LOOP,
    "while $B:" + _LOOP,
    "try:\n    $BLOCK\nexcept $E as error:\n    out.append(error)\n    $BLOCK",
    "try:\n    $BLOCK\nexcept $E:\n    $BLOCK\n    raise",
    "try:\n    $BLOCK\nfinally:\n    $BLOCK",
    "with torch.no_grad():\n    $BLOCK",
    "with torch.set_grad_enabled(bool($B)):\n    $BLOCK",
    "with torch.autocast('cpu', enabled=bool($B)):\n    $BLOCK",
    "with torch.inference_mode():\n    $BLOCK",
    "with Scope($L) as k:\n    $BLOCK",
    "with setting($N):\n    $BLOCK",
    "with contextlib.suppress($E):\n    $BLOCK",
    "match $V:\n    case int(k):\n        $BLOCK\n    case [_, v]:\n        $BLOCK",
    "def inner():\n    $SCOPE\n    $BLOCK\n$CALL",
    "def inner():\n    $SCOPE\n    $BLOCK\n    yield $N\n    $BLOCK\n    yield $N\n"
    "for k in inner():\n    $STATEMENT",
)

# What happens between calls. The arguments are globals too, under their parameters' names.
CHANGES = _each(
    """
    x, y = rows($n), rows(None);; x, y = rows($n), rows(None);; x, y = rows($n), rows(None)
    y = x;; y = x[:];; x, y = overlapping($n);; x = x.detach().t().contiguous().t();; y = -y
    x, y = x.double(), y.double();; x = x.detach().requires_grad_();; x = -x;; y = rows(1)
    ROW = x.detach()[0];; ROW = -ROW;; ROW = ROW.double();; o.row = ROW;; ROWS.append(ROW)
    INDEX = torch.tensor([$n, 0, 1]);; NET.scale = ROW;; Base.row = torch.zeros(3)
    k = $i;; k = $i;; k = True;; z = $f;; z = $f;; z = $i;; v = $i;; v = None;; v = a;; v = [1, 2]
    COUNT = $i;; RATE = $f;; FLAG = not FLAG;; NAME = 'c';; NAME = 'b';; LATE = 1;; bump_cell()
    b = a;; a = ITEMS;; o.items = a;; p.items = b;; ITEMS = b;; OTHER.items = o.items
    a.append($i);; b.append($i);; a.clear();; b.pop();; a[0] = $i;; b[-1] = $i;; ITEMS.append($i)
    o.items.append($i);; ITEMS[0] = $i;; a = Stack(a);; remembered().append($i)
    e = d;; TABLE = d;; o.table = e;; d = ORDERED;; e = TALLY;; d = dict(reversed(d.items()))
    d[$k] = $i;; e[$k] = $i;; TABLE[$k] = $i;; o.table[$k] = $i;; d.pop($k);; e.clear()
    TALLY[$k] += 1;; GROUPS[$k] = a;; ORDERED[$k] = $i;; ORDERED.move_to_end('a');; TABLE.pop($k)
    MARKS[o] = $i;; MARKS[x] = $i;; MARKS[Key(1)] = $i;; MARKS.clear();; MARKS[OTHER, 1] = $i
    SEEN.add($i);; SEEN.clear();; o.seen = SEEN;; QUEUE.append($i);; QUEUE.clear();; o.queue = QUEUE
    QUEUE = collections.deque(QUEUE, maxlen=$n);; BAG.append(a);; SETTING.set($i)
    next(STREAM);; STREAM = iter(a);; STREAM = iter(ITEMS);; o.stream = STREAM;; STREAM = counted(1)
    HELD = tidy(a);; next(HELD);; Base.shared = b;; x.tag = 1;; x = x.detach().requires_grad_() * 1
    x = rows(1).expand(2, 3);; x, y = x.long(), y.long();; x, y = x[None], y[None];; o.shared = a
    STREAM = iter(d.values());; o.stream = reversed(b)
    OTHER = o;; o.peer = o;; o = Derived($i);; OTHER.__dict__ = o.__dict__;; o.__class__ = Derived
    o.n = $i;; o.extra = $i;; OTHER.extra = $i;; o.level = $i;; o.rate = $f;; o.flag = not o.flag
    del o.n;; o.bump = lambda: 7;; o.anything = d;; o.apply = torch.cos;; OTHER.n = $i
    SLOTTED = p;; p.n = $i;; p.extra = $i;; del p.n;; SLOTTED.extra = $i
    Base.level = $i;; Derived.level = $i;; Base.extra = $i;; Base.n = property(lambda self: 5)
    Base.bump = lambda self: 9;; shifted.__defaults__ = ($i,);; len = lambda sized: 2
    NET.eval();; NET.steps = $i;; NET.linear.bias.data.add_(1);; NET.requires_grad_(False)
    NET.layers.append(torch.nn.Tanh());; NET.layers[0] = torch.nn.Sigmoid();; ACTIVATION = torch.cos
    NET.linear.register_forward_hook(lambda module, args, result: result + 1);; ACTIVATION = NET
    NET.linear.bias = None;; GRAD = not GRAD;; AUTOCAST = not AUTOCAST;; spoil(RESULTS)
    """
)
_CHANGE_OPERANDS = {
    "n": ["0", "1", "2", "3", "4", "5"],
    "i": ["0", "1", "2", "3", "-1", "5", "1000"],
    "f": ["0.0", "-0.0", "0.25", "1.0", "2.5", "-0.75", "math.nan"],
    "k": ["'a'", "'b'", "'c'", "1", "0", "True"],
}
# Faults show where several statements and changes touch the same few objects.
THEMES = [
    r"\$L|\b[ab]\b(?!')|ITEMS|items\b(?!\()",
    r"\$D|\b[de]\b(?!')|TABLE|table",
    r"\$O|\bo\b|OTHER|level",
    r"\$O\.(n|extra|level)|'extra'|\.(n|extra|level|peer) =|OTHER = |o = ",
    r"\$P|\bp\b|SLOTTED",
    r"\$[SQ]|SEEN|QUEUE",
    r"\$I|STREAM|stream|HELD",
    r"\$H|MARKS",
    r"\$[TU]|\b[xy]\b|ROW",
    r"\$[TRZ]|\b[xykz]\b|INDEX",
    r"\$C|NET|ACTIVATION",
    r"",
    r"",
]
_GLOBALS = "global COUNT, RATE, FLAG, NAME, ITEMS, TABLE, STREAM, OTHER, QUEUE, ROW, HELD"
_HOLE = re.compile(r"\$([A-Za-z])\b")
_WORD = re.compile(r"[A-Za-z_]+")


class Case(NamedTuple):
    source: str  # defines `program`
    changes: list  # the statements to run before each call
    dynamic: bool | None

    def __str__(self):
        calls = "".join(f"{change or 'pass'}  # then a call\n" for change in self.changes)
        return f"{self.source}\n# dynamic={self.dynamic}\n{calls}"


class _Writer:
    """Each program draws on a random part of the grammar, so that its statements interact."""

    def __init__(self, rng, theme):
        self.rng, self.theme = rng, theme
        self.statements = rng.sample(STATEMENTS, rng.choice([2, 6, 30]))
        self.statements += [self.choose(STATEMENTS) for _ in range(8)]
        self.statements += ["magneto.graph_break()"] * rng.choice([0, 0, 2])
        self.statements += ["out.append($N)", "out.append($N)", "out.append($B)", "x = $T"]

    def choose(self, templates):
        on_theme = _matching(self.theme, templates) if self.rng.random() < 0.7 else None
        return self.rng.choice(on_theme or templates)

    def expression(self, kind, depth):
        simple, nested = _EXPRESSIONS[kind]
        deeper = depth > 0 and self.rng.random() < 0.6
        return self.fill(self.choose(nested if deeper else simple), depth - 1)

    def fill(self, template, depth=2):
        if "f'" not in template:
            return _HOLE.sub(lambda hole: self.expression(hole[1], depth), template)
        # Before 3.12, an f-string cannot hold its own quotes.
        return _HOLE.sub(
            lambda hole: f"({self.expression(hole[1], 0)})".replace("'", '"'), template
        )

    def statement(self, depth):
        rng = self.rng
        if depth > 0 and rng.random() < 0.3:
            return "\n".join(self.line(line, depth) for line in self.choose(COMPOUNDS).split("\n"))
        text = self.fill(rng.choice(self.statements))
        if rng.random() < 0.25:  # or few programs would get to their end
            return f"try:\n    {text}\nexcept Exception as error:\n    out.append(type(error))"
        return text

    def line(self, template, depth):
        text = template.lstrip()
        if text == "$BLOCK":
            text = self.block(self.rng.randint(1, 2), depth - 1)
        elif text == "$STATEMENT":
            text = self.statement(0)
        elif text == "$SCOPE":
            text = f"{_GLOBALS}\nnonlocal {PARAMETERS}, fuel"
        elif text == "$CALL":
            text = self.rng.choice(["inner()", "paused(inner)()", "[inner() for _ in 'ab']"])
        else:
            text = self.fill(text)
        return textwrap.indent(text, template[: len(template) - len(template.lstrip())])

    def block(self, count, depth):
        return "\n".join(self.statement(depth) for _ in range(count))

    def program(self):
        body = self.block(self.rng.randint(2, 7), 2)
        result = self.fill("return $T + 1, out, $V, $N, $B")
        lines = f"{_GLOBALS}\nout, fuel = [], 0\n{body}\n{result}"
        return f"def program({PARAMETERS}):\n{textwrap.indent(lines, '    ')}\n"


_EXPRESSIONS = {kind: tuple(map(_each, tables)) for kind, tables in EXPRESSIONS.items()}


def generate(seed, calls=10):
    rng = random.Random(seed)
    theme = rng.choice(THEMES)
    source = _Writer(rng, theme).program()
    # A change to what the program names is the likeliest to show a missing guard.
    named = set(_WORD.findall(re.sub(r"(def program|global |nonlocal ).*", "", source)))
    known = named | {"rows", "None", "overlapping", "append", "clear", "pop", *_CHANGE_OPERANDS}
    weights = [
        8 if known.issuperset(words) else 2 if words[0] in named else 0.3
        for words in map(_WORD.findall, CHANGES)
    ]
    favourites = rng.choices(CHANGES, weights, k=3)
    on_theme = _matching(theme, CHANGES)
    favourites += rng.choices(on_theme, [weights[CHANGES.index(each)] for each in on_theme], k=5)
    reset = rng.choice(["reset()", "reset(alike=True)"])
    changes = [reset] * (rng.random() < 0.7)
    while len(changes) < calls:
        chosen = rng.choices(favourites, k=rng.choice([0, 1, 1, 1, 2]))
        # A fresh state that differs in one thing leaves that thing's guard to stand alone.
        chosen = [reset] * (rng.random() < 0.6 or not changes) + chosen
        text = "; ".join(chosen)
        changes.append(_HOLE.sub(lambda hole: rng.choice(_CHANGE_OPERANDS[hole[1]]), text))
    return Case(source, changes, rng.choice([None, None, None, True, False]))
