"""The element types, and their NumPy and torch equivalents."""

import sys

from tilewire._core import DType as DType

bool_ = DType["bool_"]  # The stub generator takes a trailing underscore for private.
int8 = DType.int8
int16 = DType.int16
int32 = DType.int32
int64 = DType.int64
uint8 = DType.uint8
uint16 = DType.uint16
uint32 = DType.uint32
uint64 = DType.uint64
float16 = DType.float16
bfloat16 = DType.bfloat16
float32 = DType.float32
float64 = DType.float64
tfloat32 = DType.tfloat32
float8_e4m3fn = DType.float8_e4m3fn
float8_e5m2 = DType.float8_e5m2
float8_e8m0fnu = DType.float8_e8m0fnu
float8_e5m3fnu = DType.float8_e5m3fnu
float4_e2m1fn = DType.float4_e2m1fn

_BY_NAME = {**DType.__members__, "bool": bool_}


def as_dtype(value: object) -> DType | None:
    """Our dtype for one of ours, NumPy's, ml_dtypes' or torch's; None for anything else."""
    if isinstance(value, DType):
        return value
    # A library that was never imported cannot have made the value.
    if (numpy := sys.modules.get("numpy")) is not None:
        if isinstance(value, numpy.dtype):
            return _BY_NAME.get(value.name) if value.isnative else None
        if isinstance(value, type) and issubclass(value, numpy.generic):
            return _BY_NAME.get(value.__name__)
    if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.dtype):
        return _BY_NAME.get(str(value).removeprefix("torch."))
    return None
