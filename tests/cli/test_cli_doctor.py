"""`magneto doctor`."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from cli_helpers import call, command, write

from magneto._bytecode import versions
from magneto._cli import doctor

SOUND = {
    "torch": {"version": "2.13.0", "cuda": "13.0"},
    "capture": {"works": True},
    "extension": {"is_usable": True},
    "gpus": {"names": ["A GPU"]},
    "triton": {"version": "3.6.0"},
}
needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def findings(output):
    """The verdict and the text, remedy included, by subject."""
    found = re.findall(r"^(ok|note|PROBLEM) +(.+?)  +(.*(?:\n .*)?)", output, re.MULTILINE)
    return {subject: (verdict, text) for verdict, subject, text in found}


@pytest.fixture
def examine(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "true")

    def examine(**facts):
        monkeypatch.setattr(doctor, "_ask_torch", lambda: SOUND | facts)
        status, out, err = call(capsys, "doctor")
        assert not err
        return status, {key: value for key, value in findings(out).items() if value[0] != "ok"}

    return examine


@needs_a_compiler
def test_this_installation_is_sound(tmp_path):
    done = command("doctor", folder=tmp_path, MAGNETO_CACHE_DIR=str(tmp_path / "cache"))
    found = findings(done.stdout)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert found["torch"] == ("ok", torch.__version__)
    assert found["Capture"][0] == found["C++ compiler"][0] == found["Cache"][0] == "ok"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "source, message",
    [
        ("raise ModuleNotFoundError('gone', name='torch')", "not installed"),
        ("raise OSError('libtorch.so is missing')", "libtorch.so is missing"),
        ("import os; os.kill(os.getpid(), 9)", "status -9"),
        ("__version__ = '2.9.1'\nclass version: cuda = hip = None", "2.9.1 is older than 2.11"),
    ],
)
def test_a_torch_that_is_missing_or_broken(tmp_path, source, message):
    write(tmp_path / "torch.py", source)
    done = command("doctor", folder=tmp_path, CXX="true")
    verdict, text = (found := findings(done.stdout))["torch"]
    assert (done.returncode, done.stderr, verdict) == (1, "", "PROBLEM")
    assert message in text and "pip install" in text and "Cache" in found


@pytest.mark.parametrize(
    "facts, subject, verdict, remedy",
    [
        ({"torch": {"version": "3.0.0a0", "cuda": "13.0"}}, "torch", "note", "upgrade Magneto"),
        ({"torch": {"version": "2.13.0", "cuda": None}}, "GPU", "note", "CUDA build"),
        ({"gpus": {"names": []}}, "GPU", "note", "nvidia-smi"),
        ({"gpus": {"error": "no driver"}}, "GPU", "PROBLEM", "nvidia-smi"),
        ({"triton": {"error": "gone"}}, "Triton", "PROBLEM", "Reinstall torch"),
        ({"extension": {"error": "gone"}}, "C extension", "note", "C compiler"),
        ({"capture": {"error": "a fault"}}, "Capture", "PROBLEM", "Reinstall Magneto"),
    ],
)
def test_what_torch_tells(examine, facts, subject, verdict, remedy):
    status, found = examine(**facts)
    assert list(found) == [subject] and status == (verdict == "PROBLEM")
    assert found[subject][0] == verdict and remedy in found[subject][1]


@pytest.mark.parametrize(
    "variable, value, subject, remedy",
    [
        ("CXX", "absent++", "C++ compiler", "name one in CXX"),
        ("CXX", "false", "C++ compiler", "knows C++20"),
        ("MAGNETO_CACHE_DIR", __file__, "Cache", "Set MAGNETO_CACHE_DIR"),
        ("MAGNETO_CAHCE_DIR", "x", "Variables", "Did you mean MAGNETO_CACHE_DIR?"),
        ("MAGNETO_CACHE_MB", "doctored", "Variables", "a number of megabytes"),
    ],
)
def test_a_bad_variable(examine, monkeypatch, variable, value, subject, remedy):
    assert examine() == (0, {})
    monkeypatch.setenv(variable, value)
    status, found = examine()
    assert (status, list(found)) == (1, [subject]) and remedy in found[subject][1]


def test_an_unsupported_python(examine, monkeypatch):
    monkeypatch.setattr(versions, "SUPPORTED", False)
    status, found = examine()
    assert status == 1 and "Use CPython 3.11 to" in found["Python"][1]


def test_the_oldest_torch_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert "torch>={}.{}".format(*doctor.OLDEST_TORCH) in project["dependencies"]


@pytest.mark.parametrize("variable", ["MAGNETO_DISABLE", "TORCH_COMPILE_DISABLE"])
def test_a_variable_that_switches_compiling_off(examine, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    status, found = examine()
    assert status == 0 and found["Variables"][0] == "note" and variable in found["Variables"][1]
