#include "comm/gpu/memory_handles.h"

#include "support/packing.h"

namespace tilewire::comm {

using driver::VirtualMemory;

ExportedMemory export_memory(const VirtualMemory& memory, driver::HandleType shared_by) {
  ExportedMemory exported{.handle = pack(memory.bytes())};
  if (shared_by == driver::HandleType::fabric) {
    exported.handle += pack(memory.export_fabric_handle());
  } else {
    exported.descriptor = Descriptor(memory.export_descriptor());
  }
  return exported;
}

VirtualMemory::Pointer import_memory(driver::Gpu& gpu, std::string_view handle,
                                     const Descriptor& descriptor) {
  Unpacker fields(handle);
  const auto bytes = fields.value<std::size_t>();
  if (fields.rest().empty()) return VirtualMemory::import(gpu, bytes, descriptor.get());
  return VirtualMemory::import(gpu, bytes, fields.value<driver::FabricHandle>());
}

}  // namespace tilewire::comm
