from magneto._bytecode import instructions as ops
from magneto._bytecode.decode import decode
from magneto._bytecode.liveness import is_protected, live_after


def places(routine, op):
    return [pc for pc, instruction in enumerate(routine.instructions) if instruction.op == op]


def live_at_first(op, function):
    routine = decode(function.__code__)
    return {routine.slot_names[slot] for slot in live_after(routine, places(routine, op)[0])}


def test_a_slot_is_dead_after_its_last_read_and_before_a_store():
    def f(g, before, overwritten, after, deleted):
        g(before)
        overwritten = 1
        del deleted
        return overwritten, after

    assert live_at_first(ops.CALL, f) == {"after", "deleted"}


def test_loops_and_handlers_keep_slots_live():
    def f(g, items, next_time, on_error, never):
        try:
            for _ in items:
                g(next_time)
        except ValueError:
            return on_error

    assert live_at_first(ops.CALL, f) == {"g", "next_time", "on_error"}


def test_cells_and_the_receiver_of_super_are_always_live():
    class Child:
        def f(self, g, shared):
            g(lambda: shared)
            return super().f

    assert live_at_first(ops.RETURN, Child.f) == {"self", "shared", "__class__"}


def test_everything_is_live_in_code_that_inspects_its_frame():
    def f(a, b):
        return locals()

    assert live_at_first(ops.CALL, f) == {"a", "b"}


def test_what_cpython_goes_on_to_read_is_live():
    async def f(used, unused):
        await used

    assert live_at_first(ops.HAND_BACK, f) == {"used"}


def test_only_the_users_own_handlers_protect_a_yield():
    def f(manager):
        yield
        yield from ()
        with manager:
            yield
            yield from ()
        try:
            yield from ()
        finally:
            pass

    routine = decode(f.__code__)
    suspensions = places(routine, ops.START) + places(routine, ops.YIELD)
    assert [is_protected(routine, pc) for pc in suspensions] == [False] * 3 + [True] * 3
