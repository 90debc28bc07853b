#include "comm/memory_handles.h"

#include "comm/message.h"

namespace tilewire::comm {

using driver::VirtualMemory;

World::Offer export_memory(const VirtualMemory& memory, driver::HandleType shared_by) {
  World::Offer offer{.handle = to_bytes(memory.bytes())};
  if (shared_by == driver::HandleType::fabric) {
    offer.handle += to_bytes(memory.export_fabric_handle());
  } else {
    offer.descriptor = Descriptor(memory.export_descriptor());
  }
  return offer;
}

VirtualMemory::Pointer import_memory(driver::Gpu& gpu, std::string_view handle,
                                     const Descriptor& descriptor) {
  const auto bytes = take<std::size_t>(handle);
  return handle.empty() ? VirtualMemory::import(gpu, bytes, descriptor.get())
                        : VirtualMemory::import(gpu, bytes, take<driver::FabricHandle>(handle));
}

}  // namespace tilewire::comm
