#pragma once

#include "cpu/block.h"
#include "cpu/world_state.h"
#include "sync/atomics.h"

/// Accesses to an array that may be any PE's copy.
namespace tilewire::cpu {

/// Null if the array's addresses are this process's own.
inline sync::RemoteMemory* remote_memory_of(const Block& block, const ArrayView& array) {
  const LaunchContext& launch = *block.launch;
  if (array.pe == launch.pe || launch.world->transport == nullptr) return nullptr;
  return launch.world->transport->memory_of(array.pe);
}

/// The PE whose memory was written may be asleep, waiting for just that.
inline void wake_owner(const Block& block, const ArrayView& array) {
  if (block.launch->world != nullptr) block.launch->world->rendezvous.wake(array.pe);
}

/// The part of a release that no fence of this processor covers.
inline void complete_remote_writes(const Block& block) {
  if (block.launch->world != nullptr) block.launch->world->quiet();
}

/// As `sync::apply`, to elements of `array`.
inline void update(const Block& block, const ArrayView& array, sync::Atomic operation, DType dtype,
                   std::span<sync::AtomicAccess> accesses) {
  if (sync::RemoteMemory* remote = remote_memory_of(block, array)) {
    return remote->update(array.pe, operation, dtype, accesses);
  }
  sync::apply(operation, dtype, accesses);
  if (operation != sync::Atomic::read) wake_owner(block, array);
}

}  // namespace tilewire::cpu
