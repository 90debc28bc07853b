#include "comm/host_world.h"

#include <cstdlib>
#include <cstring>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {

void HostWorld::read(int pe, const ArrayView& from, std::byte* to) {
  if (!closed()) throw_if_failed(pe);
  for_each_run(from, [&](const std::byte* run, std::size_t bytes) {
    std::memcpy(to, run, bytes);
    to += bytes;
  });
}

void HostWorld::write(int pe, const ArrayView& to, const std::byte* from) {
  if (!closed()) throw_if_failed(pe);
  for_each_run(to, [&](std::byte* run, std::size_t bytes) {
    std::memmove(run, from, bytes);
    from += bytes;
  });
}

void HostWorld::zero(int /*pe*/, std::byte* address, std::size_t bytes) {
  std::memset(address, 0, bytes);
}

World::Offer HostWorld::allocate_memory(int /*pe*/, std::size_t bytes) {
  void* memory = std::aligned_alloc(256, bytes);
  if (!memory) throw Error(ErrorKind::out_of_memory, format("cannot allocate {} bytes", bytes));
  return {{static_cast<std::byte*>(memory), [](std::byte* address) { std::free(address); }}};
}

std::shared_ptr<World> make_host_world(int n_pes, double timeout_seconds) {
  return std::make_shared<HostWorld>(make_thread_rendezvous(n_pes, timeout_seconds));
}

}  // namespace tilewire::comm
