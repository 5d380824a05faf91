"""`str.format` and `%`, for objects that format themselves."""

from __future__ import annotations

import _string  # type: ignore[import-not-found]
import re
from typing import Any

from magneto._record.polyfills.protocols import call_natively

_PERCENT = re.compile(r"%[-#0 +]*\d*(?:\.\d*)?(.?)", re.DOTALL)


def format_by_fields(template: str, /, *args: Any, **kwargs: Any) -> str:
    fields = format_fields(template, len(args), tuple(kwargs))
    if fields is None:
        return call_natively(_format_natively, template, args, kwargs)  # type: ignore[no-any-return]
    parts = []
    for literal, key, path, conversion, spec in fields:
        parts.append(literal)
        if key is None:
            continue
        value = args[key] if type(key) is int else kwargs[key]
        for is_attribute, name in path:
            value = getattr(value, name) if is_attribute else value[name]
        if conversion is not None:
            value = str(value) if conversion == "s" else repr(value)
        parts.append(format(value, spec))
    return "".join(parts)


def _format_natively(template: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return template.format(*args, **kwargs)


def format_fields(template: str, count: int, names: tuple[str, ...]) -> tuple[Any, ...] | None:
    """None if the template is faulty, or has nested fields."""
    fields: list[Any] = []
    automatic, numbered = 0, False
    try:
        for literal, field, spec, conversion in _string.formatter_parser(template):
            if field is None:
                fields.append((literal, None, (), None, ""))
                continue
            key, path = _string.formatter_field_name_split(field)
            numbered |= type(key) is int
            if key == "":
                key, automatic = automatic, automatic + 1
            given = key < count if type(key) is int else key in names
            if not given or (numbered and automatic) or "{" in spec:
                return None
            if conversion not in (None, "s", "r"):
                return None
            fields.append((literal, key, tuple(path), conversion, spec))
    except ValueError:
        return None
    return tuple(fields)


def looks_inside(template: str) -> bool:
    """Whether it may name an attribute or item of an argument, as `{0.grad}` does."""
    try:
        parts = list(_string.formatter_parser(template))
    except ValueError:
        return False
    fields = [(field, spec) for _, field, spec, _ in parts if field is not None]
    return any("." in field or "[" in field or "{" in spec for field, spec in fields)


def format_by_percent(template: str, operand: Any, /) -> str:
    is_tuple = issubclass(type(operand), tuple)
    values = list(tuple.__iter__(operand)) if is_tuple else [operand]
    plain_template, conversions = percent_fields(template)
    if plain_template is None or len(conversions) != len(values):
        return call_natively(str.__mod__, template, operand)  # type: ignore[no-any-return]
    for value, conversion in zip(values, conversions, strict=False):
        if conversion not in "sr" and type(value) not in (int, float, bool):
            return call_natively(str.__mod__, template, operand)  # type: ignore[no-any-return]
    for index, conversion in enumerate(conversions):
        if conversion in "sr":
            text = str(values[index]) if conversion == "s" else repr(values[index])
            values[index] = text if type(text) is str else call_natively(str.__str__, text)
    return plain_template % tuple(values)


def percent_fields(template: str) -> tuple[str | None, str]:
    """The template with `%s` for each `%r`, or None if it is unusual; and its conversions."""
    found = [match[1] for match in _PERCENT.finditer(template) if match[0] != "%%"]
    if not all(conversion and conversion in "srdifeEgGxXo" for conversion in found):
        return None, ""
    plain = _PERCENT.sub(lambda m: m[0][:-1] + "s" if m[1] == "r" else m[0], template)
    return plain, "".join(found)
