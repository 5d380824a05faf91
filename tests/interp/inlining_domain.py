"""A domain of raw objects that inlines Python functions and generators, and can stop anywhere."""

import sys
from operator import attrgetter
from types import BuiltinMethodType, CellType, FunctionType, GeneratorType, MethodType

from magneto._bytecode import instructions as ops
from magneto._bytecode import primitives, statements
from magneto._bytecode.decode import decode
from magneto._bytecode.instructions import NULL
from magneto._bytecode.liveness import live_after
from magneto._interp import generators, standins
from magneto._interp.binding import bind
from magneto._interp.frames import Frame, Position
from magneto._interp.handback import finish_frames
from magneto._interp.machine import Escaped, HandBack, Machine, Raised

INTERPRETED_PRIMITIVES = {
    primitives.advance,
    primitives.unpack,
    primitives.unpack_starred,
    primitives.update_dict,
    primitives.merge_keywords,
    primitives._keys_of,
    primitives._take,
}
LOOP = Machine._execute.__code__
OPERATIONS = (ops.APPLY, ops.CALL, ops.CALL_EX)


class Stop(BaseException):
    pass


class CountedFrame(Frame):
    """Sees each instruction begin, for the loop stores `pc` first."""

    def set_pc(self, pc):
        self._pc = pc
        if sys._getframe(1).f_code is LOOP and self.note is not None:
            self.note.count_step(pc, self)

    pc = property(attrgetter("_pc"), set_pc)


class Interpreter:
    """Interprets a call for `limit` instructions, then hands its frames back."""

    def __init__(self, filenames, limit=None, break_first=False):
        self.inlined_files = (*filenames, statements.__file__)
        self.limit = limit
        self.break_first = break_first  # make the next operation natively, as a graph break does
        self.steps = []
        self.hand_back_reason = None
        self.machine = Machine(self, [])
        self.chained = None

    def run(self, function, *args):
        frames = self.machine.frames
        frames.append(self.frame_for(function, list(args), {}))
        escaped = None
        try:
            return self.machine.run()
        except Escaped as error:
            escaped = error.exception
        except HandBack as error:
            self.hand_back_reason = str(error)
        except Stop:
            pass
        if escaped is not None:
            standins.raise_unchanged(escaped)
        outcome = {}
        top = frames[-1]
        if self.break_first and top.routine.instructions[top.pc].op in OPERATIONS:
            try:
                outcome["result"] = self.call_natively(*self.machine.take_operation())
            except Raised as raised:
                outcome["thrown"] = raised.exception
        for frame in frames:
            frame.note = None
            forget_dead_slots(frame)
        return finish_frames(frames, **outcome)

    def count_step(self, pc, frame):
        if len(self.steps) == self.limit:
            raise Stop
        self.steps.append(frame.routine.instructions[pc].op)

    def frame_for(self, function, args, kwargs):
        routine = decode(function.__code__)
        defaults = function.__defaults__ or ()
        slots = bind(
            routine,
            args,
            kwargs,
            lambda k: defaults[-k] if k <= len(defaults) else NULL,
            lambda name: (function.__kwdefaults__ or {}).get(name, NULL),
            tuple,
            dict,
        )
        if slots is None:
            return None
        if function.__closure__:
            slots[-len(function.__closure__) :] = function.__closure__
        frame = CountedFrame(routine, function, slots)
        frame.note = self
        return frame

    def apply(self, function, args):
        if function is primitives.call_with and type(args[1]) is tuple:
            keywords = dict(*args[2:])
            if all(type(name) is str for name in keywords):
                return self.call(args[0], list(args[1]), keywords)
        return self.call(function, args, {})

    def call(self, callee, args, kwargs):
        frame = None
        if type(callee) is MethodType:
            return self.call(callee.__func__, [callee.__self__, *args], kwargs)
        if type(callee) is FunctionType:
            if (
                callee in INTERPRETED_PRIMITIVES
                or callee.__code__.co_filename in self.inlined_files
            ):
                frame = self.frame_for(callee, args, kwargs)
        elif callee is super and not args:
            args = self.super_arguments()
        elif callee is locals:
            raise HandBack("locals()")
        elif callee is next and len(args) == 1:
            frame = self.resume(args[0], "send", None)
        elif type(callee) is BuiltinMethodType and type(callee.__self__) is GeneratorType:
            if callee.__name__ != "close":
                frame = self.resume(callee.__self__, callee.__name__, args[0])
        return frame or self.call_natively(callee, args, kwargs)

    def super_arguments(self):
        frame = self.machine.frames[-1]
        first, names = frame.locals[0], frame.routine.slot_names
        if names[0] in frame.routine.code.co_cellvars:
            first = first.cell_contents
        return [frame.locals[names.index("__class__")].cell_contents, first]

    def call_natively(self, callee, args, kwargs):
        if callee is super and not args:
            args = self.super_arguments()
        places = [
            (place, frame.function.__globals__)
            for frame in self.machine.frames
            if (place := standins.place_of(frame.routine, frame.pc))
        ]
        handled = self.machine.handled_exception()
        try:
            return standins.call_from(
                places, None if handled is NULL else handled, callee, args, kwargs
            )
        except BaseException as error:
            standins.drop_entries(error, 1)
            self.chained = error
        raise Raised(self.chained)

    def resume(self, generator, method, value):
        state = generators.state_of(generator)
        if state is None or not isinstance(state.position, Position):
            return None
        routine, pc, _ = state.position
        unstarted = routine.instructions[pc].op == ops.START
        if method == "send" and unstarted and value is not None:
            return None
        saved = Frame.unflatten(routine, pc, state.slots)
        frame = CountedFrame(routine, saved.function, saved.locals)
        frame.note, frame.generator, frame.pc = self, generator, pc
        frame.stack, frame.handled = saved.stack, saved.handled
        if method == "send":
            frame.stack.append(value)
            frame.pc += 1
        else:
            frame.thrown = statements.make_exception(value)
        state.position, state.slots = generators.RUNNING, ()
        return frame

    def constant(self, obj):
        return obj

    def is_object(self, value, obj):
        assert obj is not True or type(value) is bool
        return value is obj

    def items(self, value):
        assert type(value) is tuple
        return value

    def new_cell(self, contents):
        return CellType() if contents is NULL else CellType(contents)

    def new_error(self, error):
        return error

    def set_context(self, exception, context):
        if exception is not self.chained:  # CPython has chained what native code raised
            standins.set_context(exception, context)

    def set_outer_context(self, exception):
        pass

    def add_traceback(self, exception, frame):
        self.chained = None
        if place := standins.exact_place_of(frame.routine, frame.pc):
            exception.with_traceback(standins.add_frame(exception.__traceback__, place))

    def loop(self, frame):
        assert frame.routine.instructions[frame.pc].offset is not None

    def start_generator(self, frame):
        function = frame.function
        state = generators.GeneratorState()
        save(frame, state)
        return generators.new_generator(state, function.__name__, function.__qualname__)

    def suspend_generator(self, frame):
        state, frame.generator = generators.state_of(frame.generator), NULL
        save(frame, state)

    def generator_returned(self, frame, result):
        generators.state_of(frame.generator).position = generators.FINISHED
        return StopIteration() if result is None else StopIteration(result)

    def generator_raised(self, frame, exception):
        generators.state_of(frame.generator).position = generators.FINISHED
        if not isinstance(exception, StopIteration):
            return exception
        error = RuntimeError("generator raised StopIteration")
        error.__cause__ = error.__context__ = exception
        return error


def forget_dead_slots(frame):
    live = live_after(frame.routine, frame.pc)
    frame.locals = [value if slot in live else NULL for slot, value in enumerate(frame.locals)]


def save(frame, state):
    forget_dead_slots(frame)
    state.position, state.slots = Position(frame.routine, frame.pc, ()), tuple(frame.flatten())
