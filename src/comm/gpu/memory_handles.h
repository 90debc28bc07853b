#pragma once

#include "comm/world.h"
#include "driver/virtual_memory.h"

/// How a piece of the driver's virtual memory travels from one process to another.
namespace tilewire::comm {

/// Fills the offer's handle and, unless it is a fabric handle, its descriptor.
World::Offer export_memory(const driver::VirtualMemory& memory, driver::HandleType shared_by);

/// `handle` and `descriptor` are those of a peer's offer.
driver::VirtualMemory::Pointer import_memory(driver::Gpu& gpu, std::string_view handle,
                                             const Descriptor& descriptor);

}  // namespace tilewire::comm
