import logging
import sys
import traceback
import warnings
import weakref

import pytest

from magneto._bytecode import primitives
from magneto._bytecode.decode import decode
from magneto._interp.standins import Place, add_frame, call_from, place_of, raise_unchanged

OUTER = Place("outer.py", "outer", "outer", 3)
INNER = Place("inner.py", "forward", "Model.forward", 70)
PLACES = [(OUTER, dict(globals())), (INNER, dict(globals()))]


class Thing:
    pass


def names_in(error):
    return [entry.name for entry in traceback.extract_tb(error.__traceback__)]


def test_magnetos_own_code_has_no_place():
    assert place_of(decode(primitives.unpack.__code__), 0) is None
    line = names_in.__code__.co_firstlineno + 1
    place = place_of(decode(names_in.__code__), 0)
    assert place[:5] == (__file__, "names_in", "names_in", line, line - 1)


def test_native_code_sees_the_users_frames(caplog):
    frame = call_from(PLACES, None, sys._getframe, (), {})
    assert (frame.f_code.co_qualname, frame.f_lineno) == ("Model.forward", 70)
    assert frame.f_globals is PLACES[1][1]
    with pytest.warns(UserWarning) as caught:
        operands = warnings.warn, ("w",), {"stacklevel": 2}
        call_from(PLACES, None, primitives.call_with, operands, {})
    assert (caught[0].filename, caught[0].lineno) == ("outer.py", 3)
    call_from(PLACES, None, logging.getLogger("standins").error, ("e",), {})
    assert (caplog.records[0].funcName, caplog.records[0].lineno) == ("forward", 70)


def test_the_handled_exception_is_visible_and_untouched():
    handled = KeyError()
    try:
        raise OSError
    except OSError:
        assert call_from(PLACES, handled, sys.exception, (), {}) is handled
    assert (handled.__traceback__, handled.__context__) == (None, None)


def test_stand_ins_leave_no_traceback_entries():
    def fail():
        raise ValueError

    handled = KeyError()
    with pytest.raises(ValueError) as caught:
        call_from(PLACES, handled, fail, (), {})
    assert names_in(caught.value)[1:] == ["fail"]
    assert caught.value.__context__ is handled


def test_globals_are_not_kept_alive():
    namespace = {"thing": Thing()}
    thing = weakref.ref(namespace["thing"])
    assert call_from([(OUTER, namespace)], None, abs, (-1,), {}) == 1
    del namespace
    assert thing() is None


def test_an_added_frame_is_printed_and_has_no_caller():
    entry = add_frame(add_frame(None, INNER), OUTER)
    assert traceback.format_tb(entry) == [
        '  File "outer.py", line 3, in outer\n',
        '  File "inner.py", line 70, in forward\n',
    ]
    assert entry.tb_frame.f_back is None


@pytest.mark.parametrize("context", [None, KeyError()])
def test_raise_unchanged_chains_only_an_exception_without_context(context):
    error, outer = ValueError(), OSError()
    error.__context__ = context
    with pytest.raises(ValueError):
        try:
            raise outer
        except OSError:
            raise_unchanged(error)
    assert error.__context__ is (context or outer)
    assert len(names_in(error)) == 1
