#pragma once

#include "driver/gpu.h"
#include "tilewire/device/abi.h"

namespace tilewire::comm {

/// The part of NVSHMEM's heap through which a PE's tiles pass to unmapped peers: locks, the words
/// of `device::flush_writes_to`, and then the slots.
class NvshmemStaging {
  static constexpr std::size_t kFlushWordAt = device::kStagingSlots * sizeof(std::uint32_t);
  static constexpr std::size_t kSlotsAt = kFlushWordAt + 256;

 public:
  static constexpr std::size_t kBytes =
      kSlotsAt + std::size_t{device::kStagingSlots} * device::kStagingSlotBytes;

  /// It is ready for what is put on `stream` later.
  static device::Network prepare(std::byte* memory, int my_pe, bool flushes,
                                 driver::Stream stream) {
    driver::cuda().fill_bytes(memory, 0, kSlotsAt, stream);
    if (flushes) driver::cuda().fill_bytes(memory + kFlushWordAt, 1, sizeof(std::uint32_t), stream);
    return {my_pe, reinterpret_cast<std::uint32_t*>(memory),
            reinterpret_cast<char*>(memory + kSlotsAt)};
  }
};

/// On most machines a NIC's writes are consistent only for the GPU that they go to.
inline bool orders_nic_writes_for_peers(const driver::Gpu& gpu) {
  constexpr int kForAllDevices = 200;
  int ordering = 0;
  driver::cuda().device_attribute.attempt(&ordering, driver::DeviceAttribute::rdma_writes_ordering,
                                          gpu.ordinal);
  return ordering >= kForAllDevices;
}

}  // namespace tilewire::comm
