"""`magneto run`, beside `python`."""

import json
import os
import sys
import zipfile

import pytest
from cli_helpers import assert_refused, call, command, python, write

import magneto

LOOKS_AROUND = """
    import atexit, pickle, sys, threading

    class Point:
        pass

    def late():
        threading.main_thread().join()
        print("a thread")

    print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
    print(sorted(globals()), type(pickle.loads(pickle.dumps(Point()))), sys.stdin.read())
    print(sys.flags, sys.stdout.write_through, sys.warnoptions, "torch" in sys.modules)
    atexit.register(print, "at exit")
    threading.Thread(target=late).start()
"""
COMPILES = """
    import os, sys
    assert "torch" not in sys.modules  # so variables that a script sets still count
    import torch

    @torch.compile(backend="eager")
    def wave(x):
        return x.sin() + 1

    def work(name):
        x = torch.ones(3)
        assert torch.equal(wave(x), x.sin() + 1) and torch.equal(wave(x), x.sin() + 1)
        counts = sys.modules["magneto"].stats()
        os.write(1, f"{name} {counts.graph_runs} {'torch._dynamo' in sys.modules}\\n".encode())
"""


def assert_as_python(*program, flags=(), **settings):
    want = python(*flags, *program, **settings)
    got = python(*flags, "-m", "magneto", "run", *program, **settings)
    assert (got.returncode, got.stdout, got.stderr) == (want.returncode, want.stdout, want.stderr)
    return got


@pytest.mark.parametrize(
    "program",
    ["app/main.py", "app", "app.zip", "-m app", "-m app.main", "-mapp", "-- -odd.py"],
)
def test_a_program_sees_what_python_shows_it(tmp_path, program):
    for name in ("app/main.py", "app/__main__.py", "-odd.py"):
        source = write(tmp_path / name, LOOKS_AROUND)
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.write(source, "__main__.py")
    arguments = "--help", "--report", "--", "-m", "", "a b"
    done = assert_as_python(*program.split(), *arguments, folder=tmp_path, input="typed")
    assert done.stdout.endswith("False\na thread\nat exit\n"), done.stderr


def test_pythons_own_flags_are_kept(tmp_path):
    write(tmp_path / "main.py", LOOKS_AROUND)
    flags = "-O", "-W", "ignore", "-X", "utf8", "-u"
    want = assert_as_python("main.py", flags=flags, folder=tmp_path)
    got = python(*flags[:-1], "-um", "magneto", "run", "main.py", folder=tmp_path)
    assert got.stdout == want.stdout and "optimize=1" in got.stdout


@pytest.mark.parametrize(
    "source, status",
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('a message')", 1),
        ("def fail():\n    {}[0]\nfail()", 1),
        ("not Python", 1),
        ("def (", 1),
        ("import signal\nsignal.raise_signal(signal.SIGINT)", -2),
        ("import signal\nsignal.raise_signal(signal.SIGTERM)", -15),
    ],
)
def test_a_program_ends_as_under_python(tmp_path, source, status):
    write(tmp_path / "main.py", source)
    assert assert_as_python("main.py", folder=tmp_path).returncode == status


def test_another_sitecustomize_still_runs(tmp_path):
    write(tmp_path / "site" / "sitecustomize.py", "print('customised')\nname = 'theirs'")
    write(tmp_path / "main.py", "import sitecustomize; print(sitecustomize.name)")
    paths = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    done = command("run", "main.py", folder=tmp_path, PYTHONPATH=paths)
    assert done.stdout.endswith("customised\ntheirs\n") and not done.stderr


def test_a_child_with_another_magneto_is_left_alone(tmp_path):
    write(tmp_path / "other" / "magneto" / "__init__.py", "print('imported')")
    source = """
        import os, subprocess, sys

        os.environ["PYTHONPATH"] = "other" + os.pathsep + os.environ["PYTHONPATH"]
        subprocess.run([sys.executable, "-c", "print('a child')"])
    """
    done = command("run", write(tmp_path / "main.py", source), folder=tmp_path)
    assert (done.stdout, done.stderr) == ("a child\n", "")


def test_the_program_and_its_children_are_served(tmp_path):
    source = """
    if __name__ == "__main__":
        import multiprocessing

        work("parent")
        child = multiprocessing.get_context("spawn").Process(target=work, args=["child"])
        child.start(), child.join()
    """
    script = write(tmp_path / "main.py", COMPILES + source)
    done = command("run", script, folder=tmp_path, MAGNETO_CACHE="0")
    assert (done.returncode, done.stdout) == (0, "parent 1 False\nchild 1 False\n"), done.stderr


def test_the_report_and_the_trace_of_a_program_that_fails(tmp_path):
    source = """
    import subprocess, threading

    def late():
        threading.main_thread().join()
        work("a thread")

    os.chdir("elsewhere")
    subprocess.run([sys.executable, "-c", "pass"])
    threading.Thread(target=late).start()
    sys.exit(5)
    """
    write(tmp_path / "elsewhere" / "main.py", COMPILES + source)
    flags = "--report", "out.html", "--trace=out.json"
    done = command("run", *flags, "elsewhere/main.py", folder=tmp_path, MAGNETO_CACHE="0")
    assert (done.returncode, done.stdout) == (5, "a thread 1 False\n"), done.stderr
    assert done.stderr.count("magneto: wrote") == 2
    assert "wave" in (tmp_path / "out.html").read_text()
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert any("wave" in event["name"] for event in events)


def test_an_interrupted_program_gets_its_report_and_keeps_its_status(tmp_path):
    write(tmp_path / "main.py", "import signal\nsignal.raise_signal(signal.SIGINT)")
    done = command("run", "--report", "out.html", "main.py", folder=tmp_path)
    assert done.returncode == -2 and (tmp_path / "out.html").stat().st_size


@pytest.mark.parametrize("flag", ["--report", "--trace"])
def test_a_file_that_cannot_be_written_stops_the_program_from_starting(tmp_path, flag):
    write(tmp_path / "main.py", "import sys; print('torch' in sys.modules)")
    done = command("run", flag, "absent/out", "main.py", folder=tmp_path)
    assert_refused((done.returncode, done.stdout, done.stderr), 2, "absent/out")
    assert command("run", flag, "out", "main.py", folder=tmp_path).stdout == "False\n"
    assert (tmp_path / "out").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("is_outside", [False, True])
def test_two_ranks_under_torchrun(tmp_path, is_outside):
    source = """
    torch.distributed.init_process_group("gloo")
    work(f"rank {torch.distributed.get_rank()} {sys.argv[1:]}")
    torch.distributed.destroy_process_group()
    """
    write(tmp_path / "main.py", COMPILES + source)
    ours = ["-m", "magneto", "run", "--trace", "out.json"]
    torchs = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchs += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = ours + torchs if is_outside else torchs + ours
    done = python(*launch, "main.py", "--flag", folder=tmp_path, MAGNETO_CACHE="0")
    want = [f"rank {rank} ['--flag'] 1 False" for rank in range(2)]
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, want), done.stderr
    written = sorted(path.name for path in tmp_path.glob("out*"))
    assert written == (["out.json"] if is_outside else ["out.rank0.json", "out.rank1.json"])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("", "name a command"),
        ("walk", "invalid choice: 'walk'"),
        ("--verbose", "unrecognized arguments: --verbose"),
        ("run", "needs a script"),
        ("run absent.py", "'absent.py': there is no such file"),
        ("run timeit", "write -m timeit"),
        ("run --fast here.py", "unrecognized arguments: --fast"),
        ("run -u here.py", "python -u -m magneto run"),
        ("run --trace ./tool tool", "would replace the program"),
        ("run --report", "--report: expected one argument"),
        ("run --report here.py", "needs a script"),
        ("run -m", "-m needs the name"),
        ("run -m absent.part", "'absent.part': there is no such module"),
        ("run -m .here", "no such module"),
        ("cache", "list, size, clear, pack, load"),
        ("cache pack", "required: FILE"),
        ("doctor now", "unrecognized arguments: now"),
    ],
)
def test_a_mistake_gets_one_line(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(os, "execve")  # it would replace pytest
    write(tmp_path / "here.py", ""), write(tmp_path / "tool", "")
    assert_refused(call(capsys, *arguments.split()), 2, message)


def test_a_missing_submodule_gets_one_line(tmp_path):
    done = command("run", "-m", "json.absent", folder=tmp_path)
    assert done.returncode == 1 and done.stderr.endswith("No module named json.absent\n")
    assert done.stderr.count("\n") == 1


def test_a_python_that_would_ignore_us_is_refused(tmp_path):
    script = write(tmp_path / "main.py", "")
    home = os.path.dirname(magneto.__path__[0])
    done = python("-E", "-m", "magneto", "run", script, folder=home)
    assert_refused((done.returncode, done.stdout, done.stderr), 2, "-E", "magneto.install()")


def test_help_version_and_the_cache_need_no_torch(tmp_path):
    write(tmp_path / "torch.py", "raise SystemExit('torch was imported')")
    for arguments, start in [
        ("--version", f"magneto {magneto.__version__}\n"),
        ("--help", "usage: magneto"),
        ("run --help", "usage: magneto run"),
        ("cache list", "0 B (0 entries)"),
        ("cache clear", "Deleted 0 B"),
    ]:
        done = command(*arguments.split(), folder=tmp_path, MAGNETO_CACHE_DIR=str(tmp_path))
        assert (done.returncode, done.stderr) == (0, "") and done.stdout.startswith(start)
