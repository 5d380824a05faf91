"""Damage, failing disks, deaths and races cost a recording at most."""

import json
import os

import pytest

from support import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="each run is a forked process")

# The parent never calls compiled code, so each child starts as a new process does.
SCRIPT = """
import builtins, errno, json, os, pathlib, resource, sys, traceback, warnings
import torch, magneto
import magneto._runtime, magneto._record.session
from magneto._store import environment

torch.set_num_threads(1)
ROOT = pathlib.Path(sys.argv[0]).parent


def fn(x):
    y = x.sin() * 2
    return y.cos() if y.sum() > 0 else y


def start(before=None, sizes=(3,), **settings):
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        return pid, reading
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", magneto.MagnetoWarning)
            before and before()
            compiled = magneto.compile(fn, **{"backend": "eager", **settings})
            for size in sizes * 2:
                assert torch.equal(compiled(torch.ones(size)), fn(torch.ones(size)))
            magneto.wait()
        counts = magneto.stats()
        assert counts.graph_runs
        said = [str(each.message) for each in caught if each.category is magneto.MagnetoWarning]
        os.write(writing, json.dumps([counts.recordings, *said]).encode())
    except BaseException:
        os.write(writing, json.dumps(traceback.format_exc()).encode())
    os._exit(0)


def finish(pid, reading):
    with open(reading) as pipe:
        text = pipe.read()
    status = os.waitpid(pid, 0)[1]
    return json.loads(text) if text else f"signal {os.WTERMSIG(status)}"


def run(*args, **kwargs):
    return finish(*start(*args, **kwargs))


def cache(name):
    os.environ["MAGNETO_CACHE_DIR"] = str(ROOT / name)


def entries(kind):
    return sorted(pathlib.Path(os.environ["MAGNETO_CACHE_DIR"]).glob(f"*/{kind}-*"))


found = {}
for kind in ("index", "traces"):
    for name, damage in {
        "truncated": lambda data: data[: len(data) // 2],
        "flipped": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        "lost": None,
    }.items():
        cache(f"{name} {kind}")
        run()
        for path in entries(kind):
            path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
        found[f"{name} {kind}"] = run(), run()

for survived in range(3):  # two segments are written, and then the index

    def die_while_writing(left=[survived], replace=os.replace):
        def replace_or_die(*paths):
            left[0] -= 1
            return replace(*paths) if left[0] >= 0 else os.kill(os.getpid(), 9)

        os.replace = replace_or_die

    cache(f"killed {survived}")
    found[f"killed {survived}"] = run(die_while_writing), run(), run()


def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def forbid_writes(real=os.open):
    def read_only(path, flags, *rest, **named):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, flags, *rest, **named)

    os.open = read_only


cache("full")
found["full"] = run(fill_disk), len(entries("partial")), run(), run(fill_disk)
cache("read-only")
found["read-only"] = run(forbid_writes), run(), run(forbid_writes)

cache("shared")
run()
(ROOT / "shared").chmod(0o777)
found["shared"] = run()

cache("eight")
children = [start(sizes=(2 + number % 4,), dynamic=False) for number in range(8)]
found["eight"] = [finish(*child) for child in children], run(sizes=(2, 3, 4, 5), dynamic=False)

cache("keys")
run()
for part in ("python", "torch", "magneto", "hardware"):
    found[f"other {part}"] = run(lambda: environment._fixed_parts().update({part: "other"}))
found["other backend"] = run(backend=lambda gm, examples: gm.forward)
found["other dynamic"] = run(dynamic=False)
found["other grad mode"] = run(lambda: torch.set_grad_enabled(False))
found["switched off"] = run(lambda: os.environ.update(MAGNETO_CACHE="0"))
found["same key"] = run()

cache("history")
run(sizes=(3, 4))
found["history"] = run(lambda: torch.set_grad_enabled(False), sizes=(5, 6, 7))
cache("no history")
found["no history"] = run(lambda: torch.set_grad_enabled(False), sizes=(5, 6, 7))


def call_and_reset():
    magneto.reset()
    magneto.compile(fn, backend="eager")(torch.ones(3))
    assert magneto.stats().recordings == 0
    magneto.reset()


cache("reset")
found["reset"] = run(), run(call_and_reset), run()

cache("capped")
os.environ["MAGNETO_CACHE_MB"] = "0.02"
found["capped"] = run(sizes=tuple(range(2, 12)), dynamic=False), run(sizes=(2,), dynamic=False)
found["capped size"] = sum(path.stat().st_size for path in entries("*")) / 2**20
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """A run gives its number of recordings, then its warnings."""
    done = run_python(SCRIPT, tmp_path_factory.mktemp("mishaps"))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("kind", ["index", "traces"])
@pytest.mark.parametrize("damage", ["truncated", "flipped", "lost"])
def test_a_damaged_entry_is_recorded_again_and_mended(found, damage, kind):
    assert found[f"{damage} {kind}"] == [[1], [0]]


@pytest.mark.parametrize("survived", range(3))
def test_a_process_is_killed_while_it_writes(found, survived):
    assert found[f"killed {survived}"] == ["signal 9", [1], [0]]


def test_a_full_disk_warns_once_and_is_still_read(found):
    [recordings, warning], leftovers, *later = found["full"]
    assert (recordings, leftovers, later) == (1, 0, [[1], [0]])
    assert "cannot write to its cache" in warning


def test_a_read_only_disk_warns_once_and_is_still_read(found):
    [recordings, warning], *later = found["read-only"]
    assert (recordings, later) == (1, [[1], [0]])
    assert "Read-only" in warning


def test_traces_that_others_could_have_written_are_not_loaded(found):
    recordings, warning = found["shared"]
    assert recordings == 1 and "can be written by others" in warning


def test_eight_processes_at_once_lose_nothing(found):
    racing, later = found["eight"]
    assert all(each in ([0], [1]) for each in racing) and later == [0], racing


@pytest.mark.parametrize(
    "part", ["python", "torch", "magneto", "hardware", "backend", "dynamic", "grad mode"]
)
def test_the_key_covers(found, part):
    assert (found[f"other {part}"], found["same key"]) == ([1], [0])


def test_the_cache_can_be_switched_off(found):
    assert found["switched off"] == [1]


def test_a_new_trace_starts_from_the_sizes_that_varied_in_an_earlier_process(found):
    assert (found["history"], found["no history"]) == ([1], [2])


def test_reset_records_again_and_leaves_the_disk_alone(found):
    assert found["reset"] == [[1], [1], [0]]


def test_the_oldest_traces_make_room(found):
    assert found["capped"] == [[10], [1]] and 0 < found["capped size"] <= 0.02
