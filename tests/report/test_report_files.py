"""Which files are written, where and when."""

import json
import os
import stat

import pytest
from report_helpers import run_program, words

from magneto import _journal
from magneto._report import collecting, page
from support import run_python


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("html", "trace", "error", "message"),
    [
        ("absent/out.html", None, FileNotFoundError, "the report .* folder does not exist"),
        ("old.html", ".", IsADirectoryError, "the trace .* it is a folder"),
        ("new/", None, IsADirectoryError, "it is a folder"),
        ("old.html/out.html", None, NotADirectoryError, "Give another path"),
        ("x" * 300, None, OSError, "too long"),
        ("", None, ValueError, "no file name"),
        ("a\0\n", None, ValueError, "no file name"),
        ("train.py", None, ValueError, "would replace a Python file"),
        ("old.html", "./old.html", ValueError, "Give each its own file"),
    ],
)
def test_a_bad_path_is_refused_on_entry(html, trace, error, message, tmp_path):
    (tmp_path / "old.html").write_text("old")
    with pytest.raises(error, match=message) as raised, collecting(html, trace):
        pytest.fail("the program ran")
    assert "\n" not in str(raised.value) and not _journal.listeners
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("old.html", "old")]


@pytest.mark.parametrize("outcome", [SystemExit(3), KeyboardInterrupt(), ZeroDivisionError()])
def test_files_replace_the_old_ones_however_the_program_ends(outcome, tmp_path):
    (old := tmp_path / "old.html").write_text("old")
    old.chmod(0o600)
    (tmp_path / "link.html").symlink_to(old)
    (tmp_path / "logs").mkdir()
    with pytest.raises(type(outcome)) as raised, collecting("link.html", "logs/out.json"):
        run_program(tmp_path)
        assert old.read_text() == "old"
        os.rmdir("logs")
        os.chdir(tmp_path.parent)
        raise outcome
    assert raised.value is outcome and not _journal.listeners
    assert "2 graph breaks" in words(old) and stat.S_IMODE(old.stat().st_mode) == 0o600
    assert json.loads((tmp_path / "logs/out.json").read_text())["traceEvents"]
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_failure_to_write_loses_nothing_else(tmp_path, monkeypatch, capsys):
    (tmp_path / "out.html").write_text("old")
    monkeypatch.setattr(page, "render", lambda collection: 1 / 0)
    with pytest.raises(SystemExit, match="3"), collecting("out.html", "out.json"):
        raise SystemExit(3)
    failure, success = capsys.readouterr().err.splitlines()
    assert "could not write the report" in failure and "ZeroDivisionError" in failure
    assert "wrote the trace" in success and (tmp_path / "out.html").read_text() == "old"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with collecting(None, "pipe"):
            pass
        assert "traceEvents" in json.load(reader) and (tmp_path / "pipe").is_fifo()


def test_each_rank_has_its_own_files(tmp_path, monkeypatch):
    for rank, size in [("0", "2"), ("1", "2"), ("0", "1")]:
        monkeypatch.setenv("RANK", rank), monkeypatch.setenv("WORLD_SIZE", size)
        with collecting("out.html", None):
            pass
    assert sorted(os.listdir()) == ["out.html", "out.rank0.html", "out.rank1.html"]
    assert ", rank 1" in words(tmp_path / "out.rank1.html")


def test_torch_is_not_imported_and_a_fork_writes_nothing(tmp_path):
    source = """
        import os, sys
        from magneto._report import collecting

        with collecting("out.html", "out.json"):
            if not os.fork():
                sys.exit()
            os.wait()
            print(os.listdir())
        print([name for name in ("torch", "magneto._runtime") if name in sys.modules])
    """
    done = run_python(source, tmp_path, MAGNETO_DISABLE="1")
    assert done.stdout == "['script.py']\n[]\n", done.stderr
    for part in ("Nothing was compiled", "never imported torch", "Magneto is turned off"):
        assert part in words(tmp_path / "out.html")


def test_a_link_to_a_python_file_is_refused(tmp_path):
    (tmp_path / "out.html").symlink_to("train.py")
    with pytest.raises(ValueError, match="replace a Python file"), collecting("out.html", None):
        pytest.fail("the program ran")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with collecting("~/out.html", None):
        pass
    assert os.listdir() == ["out.html"]
