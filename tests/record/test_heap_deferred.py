"""Output that waits for the graph."""

import contextlib
import io
import logging
import warnings

import pytest
import torch
from heap_helpers import agree, replayed


class Lines(io.TextIOBase):
    def __init__(self):
        self.parts = []

    def write(self, text):
        self.parts.append(text)

    def __eq__(self, other):
        return self.parts == other.parts


def test_a_stream_of_the_programs_own_is_written_to_at_once():
    def fn(x, stream):
        y = x + 1
        print("a", file=stream)
        return y, len(stream.parts)

    agree(fn, lambda: (Lines(),), recordings=1)


def test_the_stream_is_the_one_that_the_segment_has_put_in_place():
    def fn(x, stream, parts):
        y = x + 1
        with contextlib.redirect_stdout(stream):
            print("a")
        return y, len(parts)

    call = replayed(fn)
    for run in (call.record, call):
        assert run(torch.ones(1), text := io.StringIO(), [])[1] == 0
        assert text.getvalue() == "a\n"
    for run in (call.record, call):
        assert run(torch.ones(1), lines := Lines(), lines.parts)[1] == 2


def test_a_logger_that_the_segment_disables():
    logger = logging.Logger("quiet")

    def fn(x, disabled):
        logger.disabled = disabled
        y = x + 1
        return y, logger.isEnabledFor(logging.ERROR)

    call = replayed(fn)
    for run in (call.record, call):
        for disabled in (True, False, False, True):
            assert run(torch.ones(1), disabled)[1] is not disabled


def test_a_logged_exception_has_its_traceback_and_cause(caplog):
    def fn(x):
        try:
            raise ValueError("outer") from KeyError("inner")
        except ValueError:
            logging.exception("failed")
        return x + 1

    call = replayed(fn, fullgraph=True)
    for run in (call.record, call):
        caplog.clear()
        run(torch.ones(1))
        assert "KeyError: 'inner'" in caplog.text
        assert 'raise ValueError("outer")' in caplog.text


@pytest.mark.parametrize(
    "warn",
    [
        lambda: warnings.warn("a", UserWarning, category=UserWarning),
        lambda: warnings.warn("a", UserWarning, 1, None, "too many"),
    ],
)
def test_wrong_arguments_to_warn(warn):
    def fn(x):
        y = x + 1
        warn()
        return y

    agree(fn, recordings=1)
