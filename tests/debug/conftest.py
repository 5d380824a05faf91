import pytest

import magneto
from magneto._debug.comparing import Comparison


@pytest.fixture
def lenient(tmp_path):
    """Faults warn, and what they leave is in the folder that this gives."""
    with magneto.config.patch(strict=False, debug_dir=tmp_path / "debug"):
        yield tmp_path / "debug"


@pytest.fixture
def judged(monkeypatch):
    """The verdict on each run that was checked."""
    verdicts, difference = [], Comparison.difference

    def noting(self, *args):
        verdicts.append(difference(self, *args))
        return verdicts[-1]

    monkeypatch.setattr(Comparison, "difference", noting)
    return verdicts
