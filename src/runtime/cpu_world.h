#pragma once

#include "comm/world.h"
#include "cpu/world_state.h"

namespace tilewire::runtime {

/// PEs that run kernels on the CPU. A launch there returns when it is done, so nothing here has to
/// be ordered or awaited.
class CpuWorld : public comm::World {
 public:
  explicit CpuWorld(std::unique_ptr<sync::Rendezvous> pes, cpu::DebugOptions debug = {})
      : World(std::move(pes)), state_(rendezvous(), debug) {}

  [[nodiscard]] cpu::WorldState& state() { return state_; }

  [[nodiscard]] Device device(int /*pe*/) const override { return {}; }
  void read(int pe, const ArrayView& from, std::byte* to) override;
  void write(int pe, const ArrayView& to, const std::byte* from) override;
  void zero(int pe, std::byte* address, std::size_t bytes) override;

 private:
  std::unique_ptr<comm::Allocator> attach(const comm::Team& everyone) override;

  cpu::WorldState state_;
};

}  // namespace tilewire::runtime
