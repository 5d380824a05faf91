"""Binds a call's arguments to a routine's slots."""

from __future__ import annotations

from collections.abc import Callable
from inspect import CO_VARARGS, CO_VARKEYWORDS

from magneto._bytecode.instructions import NULL, Routine
from magneto._interp.frames import V


def bind(
    routine: Routine,
    args: list[V],
    kwargs: dict[str, V],
    default: Callable[[int], V],
    keyword_default: Callable[[str], V],
    pack_tuple: Callable[[list[V]], V],
    pack_dict: Callable[[dict[str, V]], V],
) -> list[V] | None:
    """Gives all the slots, with NULL beyond the parameters, or None for a TypeError.

    `default(k)` is the kth default from the end. It and `keyword_default` give NULL for none.
    """
    code, names = routine.code, routine.slot_names
    positional, given = code.co_argcount, len(args)
    named = positional + code.co_kwonlyargcount
    variadic = code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
    if given == positional == named and not kwargs and not variadic:
        return args + [NULL] * (len(names) - given)
    if given > positional and not variadic & CO_VARARGS:
        return None

    slots = args[:positional]
    slots += [NULL] * (len(names) - len(slots))
    extra: dict[str, V] = {}
    if kwargs:
        first_keyword = code.co_posonlyargcount
        keywords = names[first_keyword:named]
        for name, value in kwargs.items():
            if name in keywords:
                slot = first_keyword + keywords.index(name)
                if slots[slot] is not NULL:
                    return None
                slots[slot] = value
            elif variadic & CO_VARKEYWORDS:
                extra[name] = value
            else:
                return None

    for slot in range(min(given, positional), named):
        if slots[slot] is NULL:
            value = (
                default(positional - slot) if slot < positional else keyword_default(names[slot])
            )
            if value is NULL:
                return None
            slots[slot] = value

    if variadic & CO_VARARGS:
        slots[named] = pack_tuple(args[positional:])
        named += 1
    if variadic & CO_VARKEYWORDS:
        slots[named] = pack_dict(extra)
    return slots
