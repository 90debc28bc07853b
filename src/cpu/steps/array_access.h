#pragma once

#include "cpu/atomics.h"
#include "cpu/block.h"
#include "cpu/world_state.h"

/// Accesses to an array that may be any PE's copy.
namespace tilewire::cpu {

/// Null if the array's addresses are this process's own.
inline RemoteMemory* remote_memory_of(const Block& block, const ArrayView& array) {
  const LaunchContext& launch = *block.launch;
  if (array.pe == launch.pe || launch.world->peers == nullptr) return nullptr;
  return launch.world->peers->memory_of(array.pe);
}

/// The PE whose memory was written may be asleep, waiting for just that.
inline void wake_owner(const Block& block, const ArrayView& array) {
  if (block.launch->world != nullptr) block.launch->world->wake(array.pe);
}

/// The part of a release that no fence of this processor covers.
inline void complete_remote_writes(const Block& block) {
  if (block.launch->world != nullptr) block.launch->world->quiet();
}

/// As `apply`, to elements of `array`.
inline void update(const Block& block, const ArrayView& array, Atomic operation, DType dtype,
                   std::span<AtomicAccess> accesses) {
  if (RemoteMemory* remote = remote_memory_of(block, array)) {
    return remote->update(array.pe, operation, dtype, accesses);
  }
  apply(operation, dtype, accesses);
  if (operation != Atomic::read) wake_owner(block, array);
}

}  // namespace tilewire::cpu
