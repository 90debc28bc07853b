#pragma once

#include "driver/gpu.h"
#include "support/array_view.h"

/// Copies between a view of a GPU's memory and packed host memory. They have ended on return.
///
/// A copy of pageable memory may wait inside the driver, where it would stop other PEs from
/// launching. So these go through a pinned bounce buffer, a piece at a time.
namespace tilewire::comm {

void copy_to_host(driver::Gpu& gpu, driver::Stream stream, const ArrayView& from, std::byte* to);
void copy_to_device(driver::Gpu& gpu, driver::Stream stream, const ArrayView& to,
                    const std::byte* from);

}  // namespace tilewire::comm
