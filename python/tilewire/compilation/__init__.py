"""Compiles a kernel ahead of time, for arguments that are described instead of given."""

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
from tilewire.compilation._export import ExportedKernel, export_kernel
from tilewire.compilation._mangling import demangle_kernel_name, mangle_kernel_name
from tilewire.compilation._signature import CallingConvention, KernelSignature

__all__ = [
    "ArrayConstraint",
    "CallingConvention",
    "ConstantConstraint",
    "ConstantValue",
    "DataclassConstraint",
    "ExportedKernel",
    "KernelSignature",
    "ListConstraint",
    "ParameterConstraint",
    "ScalarConstraint",
    "TupleConstraint",
    "demangle_kernel_name",
    "export_kernel",
    "mangle_kernel_name",
]
