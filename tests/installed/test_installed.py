"""The package as a user gets it: built, and installed in a new environment outside the checkout.

That environment borrows this one's torch, pip and setuptools, so nothing is downloaded.
"""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from magneto._store import environment

CHECKOUT = Path(__file__).parents[2]
BUILT = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so", "*.pyd", ".*")
HAS_C_COMPILER = bool(shutil.which(sysconfig.get_config_var("CC").split()[0]))
PROGRAM = """
import json, sys, torch

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU()).requires_grad_(False)
compiled = torch.compile(model, backend=sys.argv[1])
for x in torch.randn(3, 2, 4):
    torch.testing.assert_close(compiled(x), model(x))

import magneto
from magneto._guards import extension
from magneto._store import environment

counts = magneto.stats(compiled)
facts = [counts.recordings, counts.graph_runs], extension.native is not None
print(json.dumps([magneto.__path__[0], environment.release(), *facts]))
"""


def run(*command, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=folder, env=inherited | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, so that no build leaves anything in the checkout or finds anything there."""
    shutil.copytree(CHECKOUT / "src", tmp_path / "source" / "src", ignore=BUILT)
    for path in CHECKOUT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, tmp_path / "source")
    return tmp_path / "source"


def build(kind, source):
    call = f"from setuptools import build_meta; build_meta.build_{kind}('../dist')"
    run(sys.executable, "-c", call, folder=source)
    [built] = (source.parent / "dist").iterdir()
    return built


def files_in(package):
    paths = [path for path in package.rglob("*") if path.is_file()]
    return {
        path.relative_to(package) for path in paths if path.suffix not in (".pyc", ".so", ".pyd")
    }


def check_installed(
    requirement, source, has_extension=HAS_C_COMPILER, backend="eager", **variables
):
    folder, want = source.parent, files_in(source / "src" / "magneto")
    venv.create(home := folder / "venv", symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    install = "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    install += "--ignore-installed", "--no-cache-dir", "--no-compile", requirement
    run(home / "bin" / "python", *install, folder=folder, **variables)
    shutil.rmtree(source)
    assert files_in(packages / "magneto") == want

    (folder / "program.py").write_text(PROGRAM)
    launch = home / "bin" / "magneto", "run", "--report", "out.html", "program.py", backend
    output = run(*launch, folder=folder, MAGNETO_CACHE_DIR=str(folder / "cache"))
    # With the checkout's fingerprint, a pack serves however Magneto was installed.
    expected = [str(packages / "magneto"), environment.release(), [1, 2], has_extension]
    assert json.loads(output) == expected
    page = (folder / "out.html").read_text()
    assert 'id="trace-1"' in page and "color-scheme" in page


def test_from_a_wheel(source):
    check_installed(build("wheel", source), source)


@pytest.mark.slow
def test_from_the_sdist_with_inductor(source):
    check_installed(build("sdist", source), source, backend="inductor")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url(source):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *author, *arguments, folder=source)
    check_installed(f"git+{source.as_uri()}", source)


@pytest.mark.slow
def test_with_no_c_compiler(source):
    check_installed(build("sdist", source), source, has_extension=False, CC="absent-cc")
