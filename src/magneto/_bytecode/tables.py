"""CPython's binary formats: instructions, the exception table and the location table."""

from __future__ import annotations

import opcode
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, Final, NamedTuple


def _cache_bytes() -> list[int]:
    entries: Any = getattr(opcode, "_inline_cache_entries", {})
    if not isinstance(entries, list):
        entries = [entries.get(name, 0) for name in opcode.opname[:256]]
    return [2 * count for count in entries]


CACHE_BYTES: Final = _cache_bytes()  # by opcode: the padding that follows the instruction


def assemble(name: str, arg: int = 0) -> bytes:
    number = opcode.opmap[name]
    prefix = b""
    for shift in (24, 16, 8):
        if arg >> shift:
            prefix += bytes((opcode.EXTENDED_ARG, arg >> shift & 255))
    return prefix + bytes((number, arg & 255)) + bytes(CACHE_BYTES[number])


class Protected(NamedTuple):
    """An entry of the exception table, in byte offsets."""

    start: int
    end: int
    target: int
    depth: int
    push_offset: bool


def read_exception_table(code: CodeType) -> Iterator[Protected]:
    numbers = []
    number = 0
    for byte in code.co_exceptiontable:
        number = number << 6 | byte & 63
        if not byte & 64:
            numbers.append(number)
            number = 0
    for index in range(0, len(numbers), 4):
        start, size, target, packed = numbers[index : index + 4]
        yield Protected(2 * start, 2 * (start + size), 2 * target, packed >> 1, bool(packed & 1))


def write_exception_table(entries: Iterable[Protected]) -> bytes:
    table = bytearray()
    for start, end, target, depth, push_offset in entries:
        first = len(table)
        for number in (start // 2, (end - start) // 2, target // 2, depth << 1 | push_offset):
            table.extend(64 | number >> shift & 63 for shift in (24, 18, 12, 6) if number >> shift)
            table.append(number & 63)
        table[first] |= 128
    return bytes(table)


_LINE_ONLY, _FULL_LOCATION, _NO_LOCATION = 13, 14, 15


def write_locations(
    size: int, line_step: int | None, span: tuple[int, int, int] | None = None
) -> bytes:
    """Locates `size` bytes of code `line_step` lines after the previous entry, or nowhere.

    `span` is the number of further lines, the first column and the end column.
    """
    table = bytearray()
    for remaining in range(size // 2, 0, -8):
        kind = _NO_LOCATION if line_step is None else _FULL_LOCATION if span else _LINE_ONLY
        table.append(128 | kind << 3 | min(remaining, 8) - 1)
        if line_step is None:
            continue
        numbers = [abs(line_step) << 1 | (line_step < 0)]
        if span:
            numbers += span[0], span[1] + 1, span[2] + 1
        for number in numbers:
            while number >= 64:
                table.append(64 | number & 63)
                number >>= 6
            table.append(number)
        line_step = 0
    return bytes(table)


def relocate(
    code: CodeType,
    filename: str,
    name: str,
    qualname: str,
    line: int,
    first_line: int = 0,
    span: tuple[int, int, int] | None = None,
) -> CodeType:
    """A copy of the code that claims to be all at one place in another function."""
    first_line = first_line or line
    return code.replace(
        co_filename=filename,
        co_name=name,
        co_qualname=qualname,
        co_firstlineno=first_line,
        co_linetable=write_locations(len(code.co_code), line - first_line, span),
    )
