#include <cstdlib>
#include <cstring>

#include "comm/world.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

/// A launch on the CPU returns when it is done, so nothing here has to be ordered or awaited.
class HostWorld final : public World {
 public:
  using World::World;

  [[nodiscard]] Device device(int /*pe*/) const override { return {}; }

  void read(int pe, const ArrayView& from, std::byte* to) override {
    if (!closed()) throw_if_failed(pe);
    for_each_run(from, [&](const std::byte* run, std::size_t bytes) {
      std::memcpy(to, run, bytes);
      to += bytes;
    });
  }

  void write(int pe, const ArrayView& to, const std::byte* from) override {
    if (!closed()) throw_if_failed(pe);
    for_each_run(to, [&](std::byte* run, std::size_t bytes) {
      std::memmove(run, from, bytes);
      from += bytes;
    });
  }

  void zero(int /*pe*/, std::byte* address, std::size_t bytes) override {
    std::memset(address, 0, bytes);
  }

 private:
  Offer allocate_memory(int /*pe*/, std::size_t bytes) override {
    void* memory = std::aligned_alloc(256, bytes);
    if (!memory) throw Error(ErrorKind::out_of_memory, format("cannot allocate {} bytes", bytes));
    return {{static_cast<std::byte*>(memory), [](std::byte* address) { std::free(address); }}};
  }
};

}  // namespace

std::shared_ptr<World> make_host_world(int n_pes, double timeout_seconds) {
  return std::make_shared<HostWorld>(make_thread_rendezvous(n_pes, timeout_seconds));
}

}  // namespace tilewire::comm
