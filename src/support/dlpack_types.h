#pragma once

#include <dlpack/dlpack.h>

#include <optional>

#include "tilewire/dtype.h"
#include "tilewire/place.h"

namespace tilewire {

/// These two throw for what no kernel can take.
DType from_dlpack(DLDataType type);
Device from_dlpack(DLDevice device);

/// Nothing if DLPack has no name for it.
std::optional<DLDataType> to_dlpack(DType dtype);

}  // namespace tilewire
