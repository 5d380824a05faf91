"""`magneto.config`."""

from pathlib import Path

import pytest
import torch

import magneto
from magneto import config
from magneto._config import SETTINGS
from magneto._errors import forget_warnings


def test_assignment_beats_the_variable_which_beats_the_default(monkeypatch):
    assert config.recompile_limit == 24
    monkeypatch.setenv("MAGNETO_RECOMPILE_LIMIT", "5")
    assert config.recompile_limit == 5
    config.recompile_limit = 7
    try:
        assert config.recompile_limit == 7
        assert "recompile_limit=7" in repr(config)
    finally:
        del config.recompile_limit
    assert config.recompile_limit == 5


def test_patches_nest_and_are_undone_by_an_error():
    with config.patch(recompile_limit=3, debug_dir=Path("here")):
        with pytest.raises(KeyError), config.patch(recompile_limit=4):
            assert (config.recompile_limit, config.debug_dir) == (4, "here")
            raise KeyError
        assert config.recompile_limit == 3
    assert config.recompile_limit == 24


def test_a_patch_decorates():
    read = config.patch(recompile_limit=2)(lambda: config.recompile_limit)
    assert (read(), config.recompile_limit, read()) == (2, 24, 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda: config.recompile_limt,
        lambda: setattr(config, "recompile_limt", 1),
        lambda: config.patch(strict=False, recompile_limt=1),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(use):
    with pytest.raises(AttributeError, match="Did you mean 'recompile_limit'"):
        use()
    assert config.strict


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("recompile_limit", "8", TypeError, "must be a whole number"),
        ("recompile_limit", True, TypeError, "must be a whole number"),
        ("recompile_limit", -1, ValueError, "0 or more"),
        ("verify", 1, TypeError, "True or False"),
        ("cache_mb", float("nan"), ValueError, "megabytes"),
        ("log", "breaks,recompile", ValueError, "Did you mean 'recompiles'"),
    ],
)
def test_a_bad_value_is_refused(name, value, error, message):
    before = getattr(config, name)
    with pytest.raises(error, match=message):
        setattr(config, name, value)
    assert getattr(config, name) == before


def test_bad_and_misspelt_variables_warn(monkeypatch):
    forget_warnings()
    monkeypatch.setenv("MAGNETO_RECOMPILE_LIMIT", "many")
    with pytest.warns(magneto.MagnetoWarning, match="Set it to a whole number"):
        assert config.recompile_limit == 24
    monkeypatch.setenv("MAGNETO_DISABLED", "1")
    with pytest.warns(magneto.MagnetoWarning, match="Did you mean MAGNETO_DISABLE"):
        magneto.compile(torch.relu, backend="eager")


def test_the_recompile_limit_says_what_changed():
    compiled = magneto.compile(lambda x: x + 1, backend="eager")
    with config.patch(recompile_limit=1):
        compiled(torch.ones(2))
        with pytest.warns(magneto.MagnetoWarning, match="x.dtype changed from torch.float32"):
            assert compiled(torch.ones(2).long()).tolist() == [2, 2]
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).native_calls) == (1, 1)


def test_a_callable_can_have_a_limit_of_its_own():
    compiled = magneto.compile(lambda x: x + 1, backend="eager", dynamic=False, recompile_limit=3)
    with config.patch(recompile_limit=1), pytest.warns(magneto.MagnetoWarning, match="too often"):
        for size in range(2, 7):
            compiled(torch.ones(size))
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).native_calls) == (3, 2)
    with pytest.raises(ValueError, match="^recompile_limit must be a whole number, 0 or more"):
        magneto.compile(torch.relu, recompile_limit=-1)


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    assert [name for name in SETTINGS if f"| `{name}` |" not in page] == []
