"""`magneto cache`."""

import re
from pathlib import Path

import pytest
import torch
from cli_helpers import assert_refused, call, command, write

import magneto
from magneto._store import folder, upkeep

RELEASED = Path(__file__).parents[1] / "store" / "release_0_1_0.pack"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MAGNETO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def wave(x):
    return x.sin() + 1


def fill():
    compiled = magneto.compile(wave, backend="eager", dynamic=False)
    compiled(torch.ones(2)), compiled(torch.ones(3))
    settings = {"backend": "eager", "mode": "max-autotune", "fullgraph": True}
    magneto.compile(torch.nn.Linear(2, 2), **settings)(torch.ones(2))
    magneto.wait()
    return compiled


def test_list_goes_by_function(capsys, tmp_path):
    fill()
    magneto.compile(type("Odd\x1b[2J} (", (torch.nn.ReLU,), {})(), backend="eager")(torch.ones(2))
    magneto.wait()
    folder.write("kernels", "key", bytes(3000))
    status, _, err = call(capsys, "cache", "load", RELEASED)
    assert (status, err.count("\n")) == (0, 1) and "only that release uses them" in err

    write(tmp_path / "torch.py", "raise SystemExit('torch was imported')")
    done = command("cache", "list", folder=tmp_path)
    _, *lines, _, total = done.stdout.splitlines()
    rows = {title: rest for title, *rest in (re.split("  +", line) for line in lines)}
    assert rows.pop("test_cli_cache.py:wave")[:2] == ["eager, dynamic=False", "2"]
    linear = rows.pop("torch.nn.modules.linear.Linear")
    assert linear[:2] == ["eager, max-autotune, fullgraph", "1"]
    assert linear[-1].endswith(f"torch {torch.__version__}")
    assert rows.pop("model.py:wave")[-1] == "another release of Magneto"
    assert rows.pop("(kernels, shared by all)")[0] == "3.0 kB"
    assert list(rows) == [r"test_cli_cache.Odd\x1b[2J} ("]
    assert f"({len(upkeep.items())} entries)" in total
    assert call(capsys, "cache", "size") == (0, total + "\n", "")


def test_pack_clear_and_load(capsys, cache, tmp_path):
    compiled, pack = fill(), tmp_path / "a.pack"
    others = [write(cache / name, "") for name in ("notes.txt", "magneto-entries/notes.entry")]
    assert call(capsys, "cache", "pack", pack) == (0, f"Packed 5 entries into {pack}\n", "")
    assert "(5 entries)" in call(capsys, "cache", "clear")[1]
    assert upkeep.items() == [] and all(path.exists() for path in others)
    assert_refused(call(capsys, "cache", "pack", pack), 1, "is empty")
    magneto.reset()
    assert call(capsys, "cache", "load", pack) == (0, f"Loaded 5 entries into {cache}\n", "")
    compiled(torch.ones(3))
    assert (magneto.stats().recordings, magneto.stats().graph_runs) == (0, 1)


def test_a_failure_gets_one_line(capsys, cache, tmp_path, monkeypatch):
    folder.write("sample", "key", b"data")
    assert_refused(call(capsys, "cache", "load", tmp_path / "absent"), 1, "absent: No such file")
    assert_refused(call(capsys, "cache", "load", __file__), 1, "is no cache pack")
    assert_refused(call(capsys, "cache", "pack", tmp_path), 1, "is a folder")
    assert_refused(call(capsys, "cache", "pack", tmp_path / "a" / "b"), 1, "Cannot write the pack")
    monkeypatch.setattr(upkeep, "_remove", lambda path: None)
    assert_refused(call(capsys, "cache", "clear"), 1, "could not delete 1 entry")
    cache.chmod(0o777)
    assert_refused(call(capsys, "cache", "list"), 1, "chmod 700")
    monkeypatch.setenv("MAGNETO_CACHE", "0")
    assert_refused(call(capsys, "cache", "size"), 1, "switched off")
