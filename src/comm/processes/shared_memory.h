#pragma once

#include <cstddef>
#include <memory>

#include "support/descriptor.h"

/// Memory that processes share. It has no name in any file system: only a process that is handed
/// the descriptor can map it, and the kernel frees it with the last mapping, however that ends.
namespace tilewire::comm {

/// It starts as zeros.
Descriptor make_shared_memory(std::size_t bytes);

/// The mapping outlives the descriptor.
std::shared_ptr<std::byte> map_shared_memory(const Descriptor& memory, std::size_t bytes);

}  // namespace tilewire::comm
