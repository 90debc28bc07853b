#pragma once

#include "comm/heap/allocator.h"
#include "driver/virtual_memory.h"

/// How a piece of the driver's virtual memory travels from one process to another.
namespace tilewire::comm {

/// Fills the handle and, unless it is a fabric handle, its descriptor.
ExportedMemory export_memory(const driver::VirtualMemory& memory, driver::HandleType shared_by);

/// `handle` and `descriptor` are what a peer exported.
driver::VirtualMemory::Pointer import_memory(driver::Gpu& gpu, std::string_view handle,
                                             const Descriptor& descriptor);

}  // namespace tilewire::comm
