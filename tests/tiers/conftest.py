import pytest
from tier_helpers import watch


@pytest.fixture(autouse=True)
def in_the_background(monkeypatch):
    monkeypatch.delenv("MAGNETO_BACKGROUND")


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """With an empty cache of Magneto's."""
    watched = watch(monkeypatch)
    monkeypatch.setenv("MAGNETO_CACHE_DIR", str(tmp_path / "cache"))
    yield watched
    watched.gate.set()
