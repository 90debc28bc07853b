#include "comm/gpu/memory_handles.h"

#include "support/packing.h"

namespace tilewire::comm {

using driver::VirtualMemory;

World::Offer export_memory(const VirtualMemory& memory, driver::HandleType shared_by) {
  World::Offer offer{.handle = pack(memory.bytes())};
  if (shared_by == driver::HandleType::fabric) {
    offer.handle += pack(memory.export_fabric_handle());
  } else {
    offer.descriptor = Descriptor(memory.export_descriptor());
  }
  return offer;
}

VirtualMemory::Pointer import_memory(driver::Gpu& gpu, std::string_view handle,
                                     const Descriptor& descriptor) {
  Unpacker fields(handle);
  const auto bytes = fields.value<std::size_t>();
  if (fields.rest().empty()) return VirtualMemory::import(gpu, bytes, descriptor.get());
  return VirtualMemory::import(gpu, bytes, fields.value<driver::FabricHandle>());
}

}  // namespace tilewire::comm
