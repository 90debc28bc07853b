#include "comm/gpu/graph_holds.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <vector>

#include "driver/gpu.h"

namespace tilewire::comm {
namespace {

std::mutex mutex;
auto& lingering = *new std::vector<std::shared_ptr<const void>>;  // a graph may outlast `main`

bool is_shared(const std::shared_ptr<const void>& held) { return held.use_count() > 1; }

}  // namespace

void GraphHolds::attach_to(driver::Graph graph) const { driver::attach_to_graph(graph, held_); }

bool GraphHolds::release() {
  std::shared_ptr<const void> held = std::move(held_);
  if (!is_shared(held)) return false;
  const std::lock_guard lock(mutex);
  lingering.push_back(std::move(held));
  return true;
}

void GraphHolds::free_unneeded() {
  // Dropped after the lock, since a buffer's owner may need Python's.
  std::vector<std::shared_ptr<const void>> all;
  const std::lock_guard lock(mutex);
  all.swap(lingering);
  std::ranges::copy_if(all, std::back_inserter(lingering), is_shared);
}

}  // namespace tilewire::comm
