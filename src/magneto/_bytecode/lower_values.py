"""Lowerings of the opcodes that move, combine and call values."""

from __future__ import annotations

import opcode
import operator
from collections.abc import Callable
from typing import Any, Final

from magneto._bytecode import instructions as ops
from magneto._bytecode import primitives, statements
from magneto._bytecode.builder import Builder
from magneto._bytecode.opcodes import LOWERINGS, Lowering, lowering_of, lowers
from magneto._bytecode.versions import VERSION

_NULL_BELOW_CALLEE: Final = VERSION < (3, 13)
_EAGER_IMPORT: Final = 2  # from 3.15, set on every import but those at the top level of a module


def _emits(op: int) -> Lowering:
    return lambda b, arg: b.emit(op)


def _emits_with_argument(op: int) -> Lowering:
    return lambda b, arg: b.emit(op, arg)


def _applies(function: Callable[..., Any], count: int) -> Lowering:
    return lambda b, arg: b.apply(function, count)


def _collects(function: Callable[..., Any], per_item: int = 1) -> Lowering:
    return lambda b, arg: b.apply(function, arg * per_item)


LOWERINGS.update(
    BINARY_SUBSCR=_applies(operator.getitem, 2),
    BUILD_LIST=_collects(primitives.build_list),
    BUILD_MAP=_collects(primitives.build_dict, 2),
    BUILD_SET=_collects(primitives.build_set),
    BUILD_SLICE=_collects(slice),
    BUILD_STRING=_collects(primitives.build_string),
    BUILD_TUPLE=_collects(primitives.build_tuple),
    COPY=_emits_with_argument(ops.COPY),
    FORMAT_WITH_SPEC=_applies(format, 2),
    INTRINSIC_LIST_TO_TUPLE=_applies(tuple, 1),
    INTRINSIC_PREP_RERAISE_STAR=_applies(statements.regroup, 2),
    INTRINSIC_UNARY_POSITIVE=_applies(operator.pos, 1),
    LIST_TO_TUPLE=_applies(tuple, 1),
    LOAD_CLOSURE=_emits_with_argument(ops.LOAD_RAW),
    LOAD_FAST=_emits_with_argument(ops.LOAD),
    LOAD_FAST_BORROW=_emits_with_argument(ops.LOAD),
    LOAD_FAST_CHECK=_emits_with_argument(ops.LOAD),
    LOAD_SMALL_INT=_emits_with_argument(ops.CONST),
    MAKE_CELL=_emits_with_argument(ops.MAKE_CELL),
    POP_EXCEPT=_emits(ops.POP_HANDLED),
    POP_TOP=_emits(ops.POP),
    PREP_RERAISE_STAR=_applies(statements.regroup, 2),
    PUSH_EXC_INFO=_emits(ops.PUSH_HANDLED),
    PUSH_NULL=_emits(ops.PUSH_NULL),
    RERAISE=_emits(ops.RERAISE),
    RETURN_VALUE=_emits(ops.RETURN),
    STORE_FAST=_emits_with_argument(ops.STORE),
    SWAP=_emits_with_argument(ops.SWAP),
    TO_BOOL=_applies(operator.truth, 1),
    UNARY_INVERT=_applies(operator.invert, 1),
    UNARY_NEGATIVE=_applies(operator.neg, 1),
    UNARY_NOT=_applies(operator.not_, 1),
    UNARY_POSITIVE=_applies(operator.pos, 1),
)


@lowers("COPY_FREE_VARS", "NOP", "NOT_TAKEN", "RESUME", "SET_FUNCTION_ATTRIBUTE")
def _nothing(b: Builder, arg: int) -> None:
    b.offset = None


@lowers("EXTENDED_ARG", "PRECALL")
def _prefix(b: Builder, arg: int) -> None:
    """Leaves its offset for the next instruction."""


@lowers("CALL_INTRINSIC_1")
def _intrinsic_1(b: Builder, arg: int) -> None:
    lowering_of(vars(opcode)["_intrinsic_1_descs"][arg])(b, 0)


@lowers("CALL_INTRINSIC_2")
def _intrinsic_2(b: Builder, arg: int) -> None:
    lowering_of(vars(opcode)["_intrinsic_2_descs"][arg])(b, 0)


# Constants and variables


@lowers("LOAD_CONST")
def _load_const(b: Builder, arg: int) -> None:
    b.emit(ops.CONST, b.constants[arg])


@lowers("RETURN_CONST")
def _return_const(b: Builder, arg: int) -> None:
    b.emit(ops.CONST, b.constants[arg])
    b.emit(ops.RETURN)


@lowers("LOAD_ASSERTION_ERROR")
def _load_assertion_error(b: Builder, arg: int) -> None:
    b.emit(ops.CONST, AssertionError)


@lowers("LOAD_COMMON_CONSTANT")
def _load_common_constant(b: Builder, arg: int) -> None:
    b.emit(ops.CONST, vars(opcode)["_common_constants"][arg])


def _pair(first: int, second: int) -> Lowering:
    def lower(b: Builder, arg: int) -> None:
        b.emit(first, arg >> 4)
        b.emit(second, arg & 15)

    return lower


LOWERINGS.update(
    LOAD_FAST_BORROW_LOAD_FAST_BORROW=_pair(ops.LOAD, ops.LOAD),
    LOAD_FAST_LOAD_FAST=_pair(ops.LOAD, ops.LOAD),
    STORE_FAST_LOAD_FAST=_pair(ops.STORE, ops.LOAD),
    STORE_FAST_STORE_FAST=_pair(ops.STORE, ops.STORE),
)


@lowers("LOAD_FAST_AND_CLEAR")
def _load_and_clear(b: Builder, arg: int) -> None:
    b.emit(ops.LOAD_RAW, arg)
    b.emit(ops.PUSH_NULL)
    b.emit(ops.STORE, arg)


@lowers("DELETE_FAST")
def _delete_fast(b: Builder, arg: int) -> None:
    b.emit(ops.LOAD, arg)
    b.emit(ops.PUSH_NULL)
    b.emit(ops.STORE, arg)
    b.emit(ops.POP)


@lowers("LOAD_DEREF")
def _load_deref(b: Builder, arg: int) -> None:
    b.emit(ops.LOAD_RAW, arg)
    b.apply(primitives.load_cell, 1, b.slot_names[arg], arg >= b.first_free)


@lowers("STORE_DEREF")
def _store_deref(b: Builder, arg: int) -> None:
    b.emit(ops.LOAD_RAW, arg)
    b.perform(primitives.store_cell, 2)


@lowers("DELETE_DEREF")
def _delete_deref(b: Builder, arg: int) -> None:
    b.emit(ops.LOAD_RAW, arg)
    b.perform(primitives.delete_cell, 1, b.slot_names[arg], arg >= b.first_free)


@lowers("LOAD_GLOBAL")
def _load_global(b: Builder, arg: int) -> None:
    if arg & 1 and _NULL_BELOW_CALLEE:
        b.emit(ops.PUSH_NULL)
    b.emit(ops.FUNCTION)
    b.apply(primitives.load_global, 1, b.names[arg >> 1])
    if arg & 1 and not _NULL_BELOW_CALLEE:
        b.emit(ops.PUSH_NULL)


@lowers("STORE_GLOBAL")
def _store_global(b: Builder, arg: int) -> None:
    b.emit(ops.FUNCTION)
    b.perform(primitives.store_global, 2, b.names[arg])


@lowers("DELETE_GLOBAL")
def _delete_global(b: Builder, arg: int) -> None:
    b.emit(ops.FUNCTION)
    b.perform(primitives.delete_global, 1, b.names[arg])


@lowers("LOAD_BUILD_CLASS")
def _load_build_class(b: Builder, arg: int) -> None:
    b.emit(ops.FUNCTION)
    b.apply(primitives.load_global, 1, "__build_class__")


@lowers("IMPORT_NAME")
def _import_name(b: Builder, arg: int) -> None:
    if VERSION >= (3, 15):
        if not arg & _EAGER_IMPORT:
            b.emit(ops.HAND_BACK, "an import that may be lazy")
            return
        arg >>= 2
    b.emit(ops.FUNCTION)
    b.apply(primitives.import_name, 3, b.names[arg])


@lowers("IMPORT_FROM")
def _import_from(b: Builder, arg: int) -> None:
    b.emit(ops.COPY, 1)
    b.apply(statements.import_from, 1, b.names[arg])


# Attributes and items


@lowers("LOAD_METHOD")
def _load_method(b: Builder, arg: int) -> None:
    b.apply(getattr, 1, b.names[arg])
    b.emit(ops.PUSH_NULL)
    if _NULL_BELOW_CALLEE:
        b.emit(ops.SWAP, 2)


@lowers("LOAD_ATTR")
def _load_attr(b: Builder, arg: int) -> None:
    if VERSION < (3, 12):
        b.apply(getattr, 1, b.names[arg])
    elif arg & 1:
        _load_method(b, arg >> 1)
    else:
        b.apply(getattr, 1, b.names[arg >> 1])


@lowers("LOAD_SUPER_ATTR")
def _load_super_attr(b: Builder, arg: int) -> None:
    # [the global `super`, class, self] is already a call of two arguments.
    if not arg & 2:  # but something else by that name gets none, as the source says
        b.emit(ops.COPY, 3)
        b.apply(operator.is_, 1, super)
        b.apply(operator.truth, 1)
        b.skip(True, True, 5)
        b.emit(ops.POP)
        b.emit(ops.POP)
        b.emit(ops.PUSH_NULL)
        b.emit(ops.CALL, (0, ()))
        b.emit(ops.JUMP, len(b.instructions) + 2)
    b.emit(ops.CALL, (1, ()))
    _load_attr(b, arg >> 2 << 1 | arg & 1)


@lowers("STORE_ATTR")
def _store_attr(b: Builder, arg: int) -> None:
    b.emit(ops.SWAP, 2)
    b.emit(ops.CONST, b.names[arg])
    b.emit(ops.SWAP, 2)
    b.perform(setattr, 3)


@lowers("DELETE_ATTR")
def _delete_attr(b: Builder, arg: int) -> None:
    b.perform(delattr, 1, b.names[arg])


@lowers("STORE_SUBSCR")
def _store_subscr(b: Builder, arg: int) -> None:
    b.emit(ops.SWAP, 2)
    b.emit(ops.SWAP, 3)
    b.perform(operator.setitem, 3)


@lowers("DELETE_SUBSCR")
def _delete_subscr(b: Builder, arg: int) -> None:
    b.perform(operator.delitem, 2)


@lowers("BINARY_SLICE")
def _binary_slice(b: Builder, arg: int) -> None:
    b.apply(slice, 2)
    b.apply(operator.getitem, 2)


@lowers("STORE_SLICE")
def _store_slice(b: Builder, arg: int) -> None:
    b.apply(slice, 2)
    _store_subscr(b, arg)


# Operators

_ARITHMETIC: Final = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor"
_BINARY: Final = [
    *(getattr(operator, f"__{kind}{name}__") for kind in ("", "i") for name in _ARITHMETIC.split()),
    operator.getitem,
]
_COMPARISONS: Final = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
_COMPARISON_SHIFT: Final = {(3, 11): 0, (3, 12): 4}.get(VERSION, 5)
_CONVERSIONS: Final[dict[int, Callable[[Any], str]]] = {1: str, 2: repr, 3: ascii}


@lowers("BINARY_OP")
def _binary_op(b: Builder, arg: int) -> None:
    b.apply(_BINARY[arg], 2)


@lowers("COMPARE_OP")
def _compare_op(b: Builder, arg: int) -> None:
    b.apply(_COMPARISONS[arg >> _COMPARISON_SHIFT], 2)
    if VERSION >= (3, 13) and arg & 16:
        b.apply(operator.truth, 1)


@lowers("IS_OP")
def _is_op(b: Builder, arg: int) -> None:
    b.apply(operator.is_not if arg else operator.is_, 2)


@lowers("CONTAINS_OP")
def _contains_op(b: Builder, arg: int) -> None:
    b.emit(ops.SWAP, 2)
    b.apply(operator.contains, 2)
    if arg:
        b.apply(operator.not_, 1)


@lowers("CONVERT_VALUE")
def _convert_value(b: Builder, arg: int) -> None:
    b.apply(_CONVERSIONS[arg], 1)


@lowers("FORMAT_SIMPLE")
def _format_simple(b: Builder, arg: int) -> None:
    b.apply(format, 1, "")


@lowers("FORMAT_VALUE")
def _format_value(b: Builder, arg: int) -> None:
    conversion, has_spec = arg & 3, arg & 4
    if conversion and has_spec:
        b.emit(ops.SWAP, 2)
        _convert_value(b, conversion)
        b.emit(ops.SWAP, 2)
    elif conversion:
        _convert_value(b, conversion)
    if has_spec:
        b.apply(format, 2)
    else:
        _format_simple(b, 0)


# Containers


@lowers("BUILD_CONST_KEY_MAP")
def _build_const_key_map(b: Builder, arg: int) -> None:
    for key in b.take_constant():
        b.emit(ops.CONST, key)
    b.arrange([*range(1, 2 * arg, 2), *range(0, 2 * arg, 2)], range(2 * arg))
    b.apply(primitives.build_dict, 2 * arg)


def _adds_with(function: Callable[..., Any]) -> Lowering:
    def lower(b: Builder, arg: int) -> None:
        b.emit(ops.COPY, arg + 1)
        b.emit(ops.SWAP, 2)
        b.perform(function, 2)

    return lower


LOWERINGS.update(
    DICT_UPDATE=_adds_with(primitives.update_dict),
    LIST_APPEND=_adds_with(list.append),
    SET_ADD=_adds_with(set.add),
    SET_UPDATE=_adds_with(set.update),
)


@lowers("LIST_EXTEND")
def _list_extend(b: Builder, arg: int) -> None:
    _test_type_flag(b, primitives.LIST_OR_TUPLE_FLAGS)  # spares the usual case a helper's frame
    b.apply(operator.truth, 1)
    b.skip(True, True, 1)
    b.apply(statements.require_starrable, 1)
    _adds_with(list.extend)(b, arg)


@lowers("MAP_ADD")
def _map_add(b: Builder, arg: int) -> None:
    b.emit(ops.COPY, arg + 2)
    b.emit(ops.SWAP, 3)
    b.emit(ops.SWAP, 2)
    b.perform(dict.__setitem__, 3)


@lowers("DICT_MERGE")
def _dict_merge(b: Builder, arg: int) -> None:
    b.emit(ops.COPY, arg + 1)
    b.emit(ops.SWAP, 2)
    b.emit(ops.COPY, arg + (4 if _NULL_BELOW_CALLEE else 5))  # the callee, for error messages
    b.perform(primitives.merge_keywords, 3)


@lowers("UNPACK_SEQUENCE")
def _unpack_sequence(b: Builder, arg: int) -> None:
    b.apply(primitives.unpack, 1, arg)
    b.emit(ops.SPREAD, arg)


@lowers("UNPACK_EX")
def _unpack_ex(b: Builder, arg: int) -> None:
    before, after = arg & 255, arg >> 8
    b.apply(primitives.unpack_starred, 1, before, after)
    b.emit(ops.SPREAD, before + 1 + after)


# Functions and calls


@lowers("KW_NAMES")
def _kw_names(b: Builder, arg: int) -> None:
    b.keyword_names = b.constants[arg]


@lowers("CALL")
def _call(b: Builder, arg: int) -> None:
    b.emit(ops.CALL, (arg, b.keyword_names))
    b.keyword_names = ()


@lowers("CALL_KW")
def _call_kw(b: Builder, arg: int) -> None:
    b.emit(ops.CALL, (arg, b.take_constant()))


@lowers("CALL_FUNCTION_EX")
def _call_function_ex(b: Builder, arg: int) -> None:
    b.emit(ops.CALL_EX, 2 if VERSION >= (3, 14) or arg & 1 else 1)


_FUNCTION_PARTS: Final = (1, 2, 4, 8, 16)  # CPython's flags, in `make_function`'s order


@lowers("MAKE_FUNCTION")
def _make_function(b: Builder, arg: int) -> None:
    if VERSION < (3, 13):
        parts = [flag for flag in _FUNCTION_PARTS if arg & flag]
    else:  # the parts are attached by the instructions that follow, which we absorb
        parts = []
        offset = b.end
        while b.raw[offset] == opcode.opmap["SET_FUNCTION_ATTRIBUTE"]:
            parts.insert(0, b.raw[offset + 1])
            offset += 2
    passed = [flag for flag in _FUNCTION_PARTS if flag <= max(parts, default=0)]
    absent = [flag for flag in passed if flag not in parts]
    b.emit(ops.FUNCTION)
    for _ in absent:
        b.emit(ops.CONST, None)
    b.arrange([*parts, "code", "enclosing", *absent], ["code", "enclosing", *passed])
    trailing = [None] * (len(_FUNCTION_PARTS) - len(passed))
    b.apply(primitives.make_function, 2 + len(passed), *trailing)


# Pattern matching


def _test_type_flag(b: Builder, flag: int) -> None:
    b.emit(ops.COPY, 1)
    b.apply(primitives.has_type_flag, 1, flag)


@lowers("MATCH_SEQUENCE")
def _match_sequence(b: Builder, arg: int) -> None:
    _test_type_flag(b, primitives.SEQUENCE_FLAG)


@lowers("MATCH_MAPPING")
def _match_mapping(b: Builder, arg: int) -> None:
    _test_type_flag(b, primitives.MAPPING_FLAG)


@lowers("GET_LEN")
def _get_len(b: Builder, arg: int) -> None:
    b.emit(ops.COPY, 1)
    b.apply(len, 1)


@lowers("MATCH_KEYS")
def _match_keys(b: Builder, arg: int) -> None:
    b.emit(ops.COPY, 2)
    b.emit(ops.COPY, 2)
    b.apply(statements.match_keys, 2)


@lowers("MATCH_CLASS")
def _match_class(b: Builder, arg: int) -> None:
    b.apply(statements.match_class, 3, arg)
