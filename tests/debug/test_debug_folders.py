"""A fault of Magneto's own leaves a folder that reproduces it."""

import abc
import collections
import datetime
import functools
import logging
import os
import re
import runpy
import stat
import subprocess
import sys
import threading
import typing
import weakref
from pathlib import Path

import pytest
import torch
from debug_helpers import messages

import magneto
from magneto._debug import folders, freezing, thawing
from magneto._errors import report_fault
from magneto._trace.source import GuardFailed
from support import assert_same, run_python

# The recorder fails at one operation, and only for a tensor of one shape and type.
FAULT = """
from magneto._record.tensors import builder
def add(self, r, kind, target, args, *rest, original=builder.GraphBuilder.add, **more):
    if target == "erf" and args[0].result[:2] == ((5, 6), torch.float64):
        raise KeyError("the injected fault")
    return original(self, r, kind, target, args, *rest, **more)
"""

LIBRARY = """
import torch
WIDTH = 6
def widen(x):
    return x.new_ones(x.shape[0], WIDTH) * x.sum()
"""

PROGRAM = """
import collections, dataclasses, enum, threading, typing
import library, magneto, torch
from torch import nn
{fault}
builder.GraphBuilder.add = add

class Mode(enum.Enum):
    PLAIN = 1
    FANCY = 2

@dataclasses.dataclass(frozen=True)
class Options:
    mode: Mode
    activation: str = "erf"
    names: list = dataclasses.field(default_factory=list)

class Batch(typing.NamedTuple):
    tokens: torch.Tensor
    text: str

class Base(nn.Module):
    def forward(self, x):
        return library.widen(x)

class Model(Base):
    def __init__(self, options):
        super().__init__()
        self.options, self.lock = options, threading.Lock()
        self.embedding = nn.Embedding(1000, 2000)
        self.seen = collections.defaultdict(int)

    def forward(self, batch, *, scale):
        self.seen["calls"] += 1
        x = super().forward(self.embedding(batch.tokens)).double() * scale
        if self.options.mode is Mode.FANCY and self.options.activation == "erf":
            x = x.erf()  # the line that fails
        return x

model = Model(Options(Mode.FANCY))
batch = Batch(torch.arange(5), "my pass" + "word is hunter".upper())
result = magneto.compile(model, backend="eager")(batch, scale=0.5)
print(torch.equal(result, model(batch, scale=0.5)))
"""


def folder_in(message):
    found = re.search(r"reproduce this is in (.*)", message)
    assert found, message
    return Path(found[1])


@pytest.fixture
def fault(monkeypatch):
    names = {"torch": torch}
    exec(FAULT, names)
    monkeypatch.setattr(names["builder"].GraphBuilder, "add", names["add"])


def failing(x, other=None):
    return x.erf()


def folder_after(fn, *args):
    x = torch.full((5, 6), 0.25, dtype=torch.float64)
    with messages() as said:
        assert_same(magneto.compile(fn, backend="eager")(x, *args), x.erf())
    [message] = said
    return folder_in(message)


def test_the_folder_alone_reproduces_the_fault(tmp_path):
    (home := tmp_path / "program").mkdir()
    (home / "library.py").write_text(LIBRARY)
    variables = {"MAGNETO_STRICT": None, "MAGNETO_DEBUG_DIR": str(tmp_path / "debug")}
    done = run_python(PROGRAM.format(fault=FAULT), home, PYTHONDONTWRITEBYTECODE="1", **variables)
    assert done.stdout == "True\n", done.stderr
    folder = folder_in(done.stderr)
    for name in ("library.py", "script.py"):
        (home / name).unlink()

    report = (folder / "report.txt").read_text()
    assert re.search(r"> +\d+ +x = x.erf\(\)  # the line that fails", report)
    assert re.search(r"in Model.forward, at bytecode offset [1-9]", report)
    for part in ("the injected fault", torch.__version__, "script.py", "recompile_limit = 24"):
        assert part in report
    everything = b"".join(path.read_bytes() for path in folder.iterdir())
    assert b"HUNTER" not in everything and len(everything) < 200_000
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    repeat = f"runpy.run_path({str(folder / 'repro.py')!r})\n"
    source = f"import runpy, magneto, torch\n{repeat}{FAULT}\nbuilder.GraphBuilder.add = add\n"
    source += f"magneto.reset()\nmagneto.config.cache = False\n{repeat}"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stdout == "The fault does not show.\n", done.stderr
    assert done.stderr.rstrip().endswith("KeyError: 'the injected fault'")


def test_real_values_are_kept_only_on_request(lenient, fault):
    secrets = ["a secret text", list(range(100)), b"key"]
    x, kept = thawing.thaw(folder_after(failing, secrets))["args"]
    assert x.shape == (5, 6) and not (x == 0.25).any()
    assert [len(each) for each in kept] == [13, 100, 3]
    assert not any(a == b for a, b in zip(kept, secrets))
    magneto.reset()
    with magneto.config.patch(repro=True):
        x, kept = thawing.thaw(folder_after(failing, secrets))["args"]
    assert (x == 0.25).all() and kept == secrets


def test_no_code_of_the_users_runs_and_nothing_changes(lenient, fault):
    ran = []

    class Meta(type):
        def __getattr__(cls, name):
            ran.append(name)
            raise AttributeError(name)

    class Touchy(dict, metaclass=Meta):
        __slots__ = ("__dict__", "slot")

        def note(self, *args):
            ran.append(args)

        __reduce__ = __reduce_ex__ = __getstate__ = __repr__ = __iter__ = __len__ = items = note
        __getattr__ = note

    touchy = Touchy(key=1)
    touchy.slot, touchy.myself = 2, touchy
    state = torch.get_rng_state()
    folder = folder_after(failing, touchy)
    assert not ran and torch.equal(torch.get_rng_state(), state)
    twin = thawing.thaw(folder)["args"][1]
    assert (twin["key"], twin.slot) == (1, 2) and twin.myself is twin


def test_a_fault_in_a_guard(lenient, monkeypatch):
    def fail(*args):
        raise GuardFailed from ZeroDivisionError()

    compiled = magneto.compile(failing, backend="eager")
    compiled(torch.ones(2))
    [replay] = compiled._magneto_compilation.dispatcher.program.entry.replays
    replay.run = fail
    with messages() as said:
        assert_same(compiled(torch.ones(2)), torch.ones(2).erf())
    folder = folder_in(said[0])
    assert "A guard of Magneto's failed" in (folder / "report.txt").read_text()
    assert thawing.thaw(folder)["args"][0].shape == (2,)


def test_compiled_parts_caches_and_loggers_come_along(lenient, fault):
    inner = magneto.compile(torch.nn.Identity(), backend="eager")
    same = magneto.compile(lambda x: x, backend="eager")
    one, log = functools.cache(lambda: 1), logging.getLogger("quiet")

    def fn(x):
        y = same(inner(x)).erf()
        log.debug("done")
        return y * one()

    call = thawing.thaw(folder_after(fn))
    assert_same(call["fn"](*call["args"]), call["args"][0].erf())
    magneto.reset()
    with pytest.raises(KeyError, match="injected"), magneto.config.patch(strict=True):
        magneto.compile(call["fn"], **call["settings"])(*call["args"])


def test_a_call_that_is_too_large_leaves_the_report(lenient, fault, monkeypatch):
    monkeypatch.setattr(freezing, "_MOST_OBJECTS", 1000)
    folder = folder_after(failing, [[] for _ in range(2000)])
    assert os.listdir(folder) == ["report.txt"]
    assert "over 1000 objects" in (folder / "report.txt").read_text()


def test_a_folder_that_cannot_be_written_costs_nothing(lenient, fault):
    lenient.write_text("a file")
    with messages() as said:
        x = torch.ones(5, 6, dtype=torch.float64)
        assert_same(magneto.compile(failing, backend="eager")(x), x.erf())
    assert "Set MAGNETO_DEBUG_DIR" in said[0]


def test_one_folder_for_a_kind_and_twenty_in_all(lenient):
    def report():
        for number in range(25):
            for _ in range(2):
                report_fault(f"Fault {number}", KeyError(), "Nothing is lost.")

    (lenient / "mine").mkdir(parents=True)
    with messages() as said:
        (thread := threading.Thread(target=report)).start()
        thread.join()
    assert len(said) == 25 and len(os.listdir(lenient)) == 21 and (lenient / "mine").exists()
    assert "No call was under way" in (folder_in(said[-1]) / "report.txt").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
def test_the_default_place(monkeypatch, tmp_path):
    monkeypatch.delenv("MAGNETO_DEBUG_DIR")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert folders.debug_root() == tmp_path / "magneto-debug"


def thawed(value):
    return thawing.thaw(folder_after(failing, value))["args"][1]


def test_weak_references_still_lead_to_their_objects(lenient, fault):
    rnn = torch.nn.LSTM(2, 2)
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(rnn.parameters(), 0.5), 1, 0.5)
    references = weakref.WeakMethod(rnn.forward), weakref.ref(set())
    rnn, schedule, (method, dead) = thawed((rnn, schedule, references))
    rnn(torch.ones(1, 2))[0].sum().backward()
    schedule.optimizer.step(), schedule.step()
    assert schedule.get_last_lr() == [0.25] and method().__self__ is rnn and dead() is None


@pytest.mark.parametrize("real", [False, True])
def test_tensors_share_memory_as_they_did(lenient, fault, real):
    memory = torch.arange(1000.0)
    given = memory[500:504], memory[502:510:2], memory[503].expand(2), torch.ones(4)
    with magneto.config.patch(repro=real):
        first, second, third, apart = made = thawed(given)
    assert all(map(torch.equal, made, given)) is real
    first.copy_(torch.tensor([-1, -2, -3, -4]))
    assert second[0] == -3 and second[1] > 0 and third.tolist() == [-4, -4] and apart.min() > 0
    assert first.untyped_storage().nbytes() < 100


def test_classes_whose_bases_make_demands(lenient, fault):
    class Base(abc.ABC, typing.Generic[typing.AnyStr]):
        def __init_subclass__(cls, *, key):
            cls.key = key

    class Child(Base[str], key="child"):
        pass

    child = thawed(Child())
    assert child.key == "child" and isinstance(child, abc.ABC) and isinstance(child, typing.Generic)


def test_objects_of_libraries_that_refuse_made_up_data(lenient, fault):
    numpy = pytest.importorskip("numpy")
    given = torch.Generator(), datetime.date.today(), numpy.float32(2.5), collections.deque([3], 4)
    generator, date, number, queue = thawed(given)
    assert torch.rand(2, generator=generator).shape == (2,) and type(date) is thawing.Missing
    assert (number, queue, queue.maxlen) == (2.5, given[3], 4)


def test_subscripts_are_kept(lenient, fault):
    subscripts = ["ij,jk->ik", "...i,i", "b (h d) -> b h d"]
    assert thawed(subscripts) == subscripts


def test_the_script_says_if_made_up_data_will_not_do(lenient, fault, capsys):
    def fn(x, text):
        return x.erf() * (text.index(" ") > 0)

    script = folder_after(fn, "two words") / "repro.py"
    magneto.reset()
    with pytest.raises(KeyError, match="injected"):
        runpy.run_path(str(script))
    assert "raises even uncompiled: ValueError" in capsys.readouterr().err
