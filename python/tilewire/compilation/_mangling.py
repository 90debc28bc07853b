"""Symbols that spell a signature, as cuTile spells them. docs/export.md has the grammar."""

from __future__ import annotations

import enum
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from tilewire._dtypes import DType, int32, int64, uint32
from tilewire._enums import MemoryOrder, MemoryScope, PaddingMode, RoundingMode
from tilewire.compilation._constraints import (
    ArrayConstraint,
    ConstantConstraint,
    ConstantValue,
    DataclassConstraint,
    ListConstraint,
    ParameterConstraint,
    ScalarConstraint,
    TupleConstraint,
)
from tilewire.compilation._signature import CallingConvention, KernelSignature


def _dtype_code(name: str) -> str:
    """Such as "b8", "u16", "bf16" and, for float8_e4m3fn, "f8m3fn"."""
    return "b8" if name == "bool_" else re.sub(r"(?<=u)int|(?<=i)nt|loat|_e\d", "", name)


_DTYPES = {_dtype_code(name): dtype for name, dtype in DType.__members__.items()}
_DTYPE = "|".join(sorted(_DTYPES, key=len, reverse=True))
_INDEX_DTYPES = {"": int32, "u": uint32, "w": int64}
_NUMBER = r"_?[0-9]+"
_GROUPS = r"(?:g[0-9a-f]+)*"

# In the order of a symbol: each promise about an axis, and the value that promises nothing.
_AXIS_FIELDS = {
    "s": ("shape_constant", None),
    "i": ("shape_divisible_by", 1),
    "t": ("stride_constant", None),
    "v": ("stride_divisible_by", 1),
    "l": ("stride_lower_bound_incl", None),
}

_CUTILE_MODULES: dict[type, str] = {
    MemoryOrder: "cuda.tile._memory_model",
    MemoryScope: "cuda.tile._memory_model",
    PaddingMode: "cuda.tile._numeric_semantics",
    RoundingMode: "cuda.tile._numeric_semantics",
}

# A K is escaped too, so that the last `_K` of a symbol is always the one after the function's name.
_PLAIN = "a-zA-JL-Z0-9"
_ESCAPES = {"_": "__", "K": "_k"}
_ESCAPE = "_(?:[_k]|[0-9a-f]{2}|u[0-9a-f]{4}|w[0-9a-f]{8})"

# The classes that a symbol may name, or a function from a module's and a qualified name to one.
Allowed = Iterable[type] | Callable[[str, str], type]


def _escape(found: re.Match[str]) -> str:
    code = ord(found[0])
    if code > 0xFF:
        return f"_u{code:04x}" if code <= 0xFFFF else f"_w{code:08x}"
    return _ESCAPES.get(found[0], f"_{code:02x}")


def _spell_string(text: str) -> str:
    return re.sub(f"[^{_PLAIN}]", _escape, text) + "_z"


def _unescape(found: re.Match[str]) -> str:
    named = [character for character, escape in _ESCAPES.items() if escape == found[0]]
    return named[0] if named else chr(int(found[0].lstrip("_uw"), 16))


def _names_of(cls: type) -> tuple[str, str]:
    return _CUTILE_MODULES.get(cls, cls.__module__), cls.__qualname__


def _spell_class(cls: type) -> str:
    return "".join(map(_spell_string, _names_of(cls)))


def _class_finder(allowed: Allowed, parameter: str) -> Callable[[str, str], Any]:
    """A symbol may come from anywhere, so nothing is imported on its word."""
    if callable(allowed):
        return allowed
    classes = {_names_of(cls): cls for cls in allowed}

    def find(module: str, name: str) -> type:
        if (module, name) not in classes:
            raise ValueError(f"the symbol names {module}.{name}, which is not in {parameter}")
        return classes[module, name]

    return find


def _spell_constant(value: ConstantValue) -> str:
    match value:
        case None:
            return "Cn_"
        case DType():
            return f"Cd_{_dtype_code(value.name)}"
        case enum.Enum():
            return f"Ce_{_spell_class(type(value))}{_spell_string(value.name)}"
        case str():
            return f"Cs_{_spell_string(value)}"
        case bool():
            return f"B{value:d}"
        case int():
            return f"I{_spell_number(value)}"
    return f"F{struct.pack('>d', value).hex()}"


def _spell_number(number: int) -> str:
    return f"{number:d}".replace("-", "_")


def _read_number(text: str) -> int:
    return int(text.replace("_", "-"))


class _Writer:
    def __init__(self) -> None:
        self._group_numbers: dict[str, int] = {}

    def constraint(self, constraint: ParameterConstraint) -> str:
        match constraint:
            case ScalarConstraint(dtype):
                return f"S{_dtype_code(dtype.name)}"
            case ConstantConstraint(value):
                return _spell_constant(value)
            case DataclassConstraint(cls, fields):
                return f"D{_spell_class(cls)}{len(fields)}" + "".join(map(self.constraint, fields))
            case TupleConstraint(items):
                return f"T{len(items)}" + "".join(map(self.constraint, items))
            case ListConstraint(element, groups, may_alias):
                return f"L{self._aliasing(groups, may_alias)}{self._array(element)}"
        return self._array(constraint)

    def _aliasing(self, groups: tuple[str, ...], with_itself: bool) -> str:
        known = self._group_numbers
        numbers = sorted(known.setdefault(group, len(known)) for group in groups)
        return "".join(f"g{number:x}" for number in numbers) + "i" * with_itself

    def _array(self, array: ArrayConstraint) -> str:
        promises: dict[int, str] = defaultdict(str)  # by the mask of the axes that make them
        for letter, (field, nothing) in _AXIS_FIELDS.items():
            values = getattr(array, field)
            for value in set(values) - {nothing}:
                mask = sum(1 << axis for axis, other in enumerate(values) if other == value)
                promises[mask] += letter + _spell_number(value)
        parts = [f"A{array.ndim}{_dtype_code(array.dtype.name)}"]
        parts += [f"{mask:x}{text}" for mask, text in sorted(promises.items())]
        parts.append(
            (f"p{array.base_addr_divisible_by}" if array.base_addr_divisible_by > 1 else "")
            + self._aliasing(array.alias_groups, array.may_alias_internally)
            + next(code for code, dtype in _INDEX_DTYPES.items() if dtype == array.index_dtype)
        )
        return "_".join(filter(None, parts))


class _Reader:
    def __init__(self, symbol: str, position: int, dataclasses: Allowed, enums: Allowed) -> None:
        self._symbol, self._position = symbol, position
        self._find_dataclass = _class_finder(dataclasses, "allowed_dataclasses")
        self._find_enum = _class_finder(enums, "allowed_enums")

    def accept(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._symbol, self._position):
            self._position = found.end()
        return found

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        if found := self.accept(pattern):
            return found
        raise ValueError(f"{self._symbol!r} should have {what} at offset {self._position}")

    def constraint(self) -> object:
        if found := self.accept(f"S({_DTYPE})"):
            return ScalarConstraint(_DTYPES[found[1]])
        if found := self.accept("B([01])"):
            return found[1] == "1"
        if found := self.accept(f"I({_NUMBER})"):
            return _read_number(found[1])
        if found := self.accept("F([0-9a-f]{16})"):
            return struct.unpack(">d", bytes.fromhex(found[1]))[0]
        if self.accept("Cn_"):
            return None
        if self.accept("Cs_"):
            return self._string()
        if found := self.accept(f"Cd_({_DTYPE})"):
            return _DTYPES[found[1]]
        if self.accept("Ce_"):
            cls, name = self._find_enum(self._string(), self._string()), self._string()
            if name not in cls.__members__:
                raise ValueError(f"{self._symbol!r} names {name!r}, which is no {cls.__name__}")
            return cls[name]
        if self.accept("D"):
            cls = self._find_dataclass(self._string(), self._string())
            count = int(self.expect("[0-9]+", "a number of fields")[0])
            return DataclassConstraint(cls, [self.constraint() for _ in range(count)])
        if found := self.accept("T([0-9]+)"):
            return TupleConstraint([self.constraint() for _ in range(int(found[1]))])
        if found := self.accept(f"L({_GROUPS})(i?)"):
            groups, may_alias = found[1].split("g")[1:], bool(found[2])
            return ListConstraint(self._array(), alias_groups=groups, elements_may_alias=may_alias)
        return self._array()

    def _string(self) -> str:
        spelled = self.expect(f"((?:[{_PLAIN}]|{_ESCAPE})*)_z", "a string")[1]
        return re.sub(_ESCAPE, _unescape, spelled)

    def _array(self) -> ArrayConstraint:
        head = self.expect(f"A([0-9]{{1,2}})({_DTYPE})", "a parameter")
        ndim = int(head[1])
        fields: dict[str, Any] = {name: [nothing] * ndim for name, nothing in _AXIS_FIELDS.values()}
        promise = f"([{''.join(_AXIS_FIELDS)}])({_NUMBER})"
        while found := self.accept(f"_([0-9a-f]+)((?:{promise})+)"):
            mask = int(found[1], 16)
            if mask >> ndim:
                raise ValueError(f"{self._symbol!r} names an axis that its array does not have")
            for letter, number in re.findall(promise, found[2]):
                for axis in range(ndim):
                    if mask >> axis & 1:
                        fields[_AXIS_FIELDS[letter][0]][axis] = _read_number(number)
        tail = self.accept(f"_(?=[pgiuw])(?:p([0-9]+))?({_GROUPS})(i?)([uw]?)")
        alignment, groups, may_alias, index = tail.groups("") if tail else ("",) * 4
        return ArrayConstraint(
            _DTYPES[head[2]],
            ndim,
            index_dtype=_INDEX_DTYPES[index],
            alias_groups=groups.split("g")[1:],
            may_alias_internally=bool(may_alias),
            base_addr_divisible_by=int(alignment or 1),
            **fields,
        )


def mangle_kernel_name(function_name: str, kernel_signature: KernelSignature) -> str:
    """The symbol under which `export_kernel` puts a signature that names none."""
    parameters = map(_Writer().constraint, kernel_signature.parameters)
    return "_".join([function_name, f"K{kernel_signature.calling_convention.code}", *parameters])


def demangle_kernel_name(
    symbol: str, *, allowed_dataclasses: Allowed = (), allowed_enums: Allowed = ()
) -> tuple[str, KernelSignature]:
    """The function's name and the signature that `symbol` spells. Alias groups get new names.

    A class that it names must be allowed: by a list of classes, or by a function that finds one
    from its module's name and its qualified name.
    """
    function_name, marker, _ = symbol.rpartition("_K")
    if not marker:
        raise ValueError(f"{symbol!r} is not a mangled name: it has no '_K'")
    reader = _Reader(symbol, len(function_name + marker), allowed_dataclasses, allowed_enums)
    convention = CallingConvention.from_code(reader.expect("[^_]+", "a calling convention")[0])
    parameters = []
    while reader.accept("_"):
        parameters.append(reader.constraint())
    reader.expect(r"\Z", "'_' or its end")
    return function_name, KernelSignature(parameters, convention, symbol)
