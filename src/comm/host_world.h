#pragma once

#include "comm/world.h"

namespace tilewire::comm {

/// PEs that run kernels on the CPU. A launch there returns when it is done, so nothing here has to
/// be ordered or awaited.
class HostWorld : public World {
 public:
  using World::World;

  [[nodiscard]] Device device(int /*pe*/) const override { return {}; }

  void read(int pe, const ArrayView& from, std::byte* to) override;
  void write(int pe, const ArrayView& to, const std::byte* from) override;
  void zero(int pe, std::byte* address, std::size_t bytes) override;

 protected:
  Offer allocate_memory(int pe, std::size_t bytes) override;
};

}  // namespace tilewire::comm
