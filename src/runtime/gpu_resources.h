#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <unordered_map>

#include "cuda/launch/invocation.h"
#include "driver/gpu.h"

namespace tilewire::runtime {

/// A kernel's code on one GPU.
struct LoadedFunction {
  driver::Function function = nullptr;
  int blocks_per_sm = 0;
};

/// What launches on one GPU share. It lives as long as the process, and is thread-safe. Its members
/// need the GPU's context to be current.
class GpuResources {
 public:
  static GpuResources& get(int ordinal);

  driver::Gpu& gpu;

  /// Does all that could block a first launch. Equal programs share one module, and none is ever
  /// unloaded, since that would wait for spinning kernels and a graph may hold it.
  const LoadedFunction& load(const cuda::Program& program);

  /// A zero word that no other launch uses while one on `stream` runs; or, with a graph, while
  /// that graph lives.
  std::uint32_t* counter(driver::Stream stream, driver::Graph graph);

  /// Likewise `bytes` of any content, for a launch that does not start before the last has ended.
  void* workspace(std::size_t bytes, driver::Stream stream, driver::Graph graph);

  /// Device memory that the stream fills with `words`. It is given back when all that hold it are
  /// gone, so it must go to `keep`.
  std::shared_ptr<const void> upload(std::span<const std::int64_t> words, driver::Stream stream);

  /// Holds `memory` until the stream has done what is on it now; or, with a graph, while that
  /// lives.
  void keep(std::shared_ptr<const void> memory, driver::Stream stream, driver::Graph graph);

  /// See `cuda::LaunchResources::nowhere`.
  [[nodiscard]] std::byte* nowhere() const { return nowhere_.get(); }

 private:
  explicit GpuResources(driver::Gpu& its_gpu);

  /// With programmatic dependent launch the kernels of one stream overlap, so they rotate through
  /// several counters.
  struct CounterRing {
    driver::Block words;
    unsigned launches = 0;
  };

  /// Each thread has a per-thread stream of its own, under one handle.
  using StreamKey = std::pair<driver::Stream, std::thread::id>;
  static StreamKey key_of(driver::Stream stream);

  struct InFlight {
    driver::OwnedEvent done;
    std::shared_ptr<const void> memory;
  };

  driver::Block nowhere_;
  std::mutex load_mutex_;  // apart, since a load may block for as long as kernels run
  std::unordered_map<std::string, LoadedFunction> functions_;
  std::mutex mutex_;
  std::map<StreamKey, CounterRing> counters_;
  std::map<std::pair<StreamKey, std::size_t>, driver::Block> workspaces_;  // by size
  std::deque<InFlight> in_flight_;
};

/// `cuTensorMapEncodeTiled`, behind a small cache of the calling thread's.
void encode_tensor_map(const cuda::TensorMapRequest& request, device::TensorMap& map);

}  // namespace tilewire::runtime
