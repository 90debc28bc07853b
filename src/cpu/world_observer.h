#pragma once

#include <cstddef>
#include <memory>

#include "support/array_view.h"

namespace tilewire::cpu {

/// The world's PEs `start`, `start + stride` and so on, `size` in all.
struct PeRange {
  int start = 0;
  int stride = 1;
  int size = 0;
};

/// Hears what the PEs of a checked or seeded world do outside their kernels. A member that takes
/// `pe` is called by that PE, with no lock held.
class WorldObserver {
 public:
  virtual ~WorldObserver() = default;

  /// This PE's copy of a new symmetric array. If it is `blank` it is yet to be filled, and the
  /// observer may write to it. The observer forgets it once `memory` has no owner.
  virtual void allocated(int pe, const std::shared_ptr<std::byte>& memory, std::size_t bytes,
                         bool blank) = 0;

  /// These come before the copy, and throw if it is a race.
  virtual void host_reads(int pe, const ArrayView& view) = 0;
  virtual void host_writes(int pe, const ArrayView& view) = 0;

  /// Before and after every meeting of PEs on the host.
  virtual void arrives(int pe, PeRange members) = 0;
  virtual void departs(int pe, PeRange members) = 0;

  /// No PE runs and no wait is over. Ends the sleep of a PE that the observer itself holds back,
  /// and returns it; or returns -1, which makes this a deadlock. Called with the world locked.
  virtual int release_one() = 0;
};

}  // namespace tilewire::cpu
