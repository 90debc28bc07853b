#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "driver/block_pool.h"
#include "driver/library.h"

namespace tilewire::driver {

struct GpuProperties {
  std::string name;
  int sm = 0;  // compute capability, times ten
  int sm_count = 0;
};

int gpu_count();
GpuProperties gpu_properties(int ordinal);
/// The same in every process, whichever GPUs it sees.
Uuid uuid_of(int ordinal);
/// As sysfs spells it, such as "0000:3b:00.0".
std::string bus_id_of(int ordinal);

/// The GPU of the calling thread's context, or `fallback` if it has none.
int current_gpu_or(int fallback);
inline int current_gpu() { return current_gpu_or(0); }

/// Streams that each run on their own `sm_count` SMs.
struct Partitions {
  std::vector<Stream> streams;
  int sm_count = 0;
};

/// One GPU, through its primary context, which it shares with every other library of the process.
/// It lives as long as the process. Its members are thread-safe, and need no current context.
class Gpu {
 public:
  static Gpu& get(int ordinal);

  const int ordinal;
  const GpuProperties properties;
  const Context context;

  BlockPool pinned_blocks;  // kernels reach these at their host addresses
  BlockPool device_blocks;
  BlockPool zeroed_blocks;  // device memory that must be returned as zero as it was taken

  /// False too where the driver is too old to know of the feature.
  [[nodiscard]] bool offers(DeviceAttribute feature) const;

  /// Zeroed device memory, ready on return.
  void* allocate_zeroed(std::size_t bytes);
  void* allocate(std::size_t bytes);

  /// `cuMemFree` waits for every running kernel, and one that spins may be waiting for the caller.
  /// So while anyone holds a `put_off_frees` token, this only notes the address.
  void free(void* address) noexcept;
  /// Likewise for any other way to give memory back. `give_back` runs in the GPU's context.
  void release(std::function<void()> give_back) noexcept;
  [[nodiscard]] std::shared_ptr<void> put_off_frees();

  /// Waits for the GPU to be idle, and then frees what was put off.
  void free_pending();

  void synchronize();

  /// Lends `count` equal partitions, as large as can be; one is the whole GPU. They are
  /// reused and never destroyed, because torch's allocator remembers every stream it has seen.
  std::shared_ptr<const Partitions> borrow_partitions(int count);

  /// How many SMs serve a stream. For a stream that is being captured, the driver is not asked.
  int sm_count_of(Stream stream, bool capturing);

  /// A stream for short copies that belong to nobody.
  [[nodiscard]] Stream utility_stream() const { return utility_stream_; }

 private:
  explicit Gpu(int gpu_ordinal);
  Partitions make_partitions(int count);
  void run_pending_frees() noexcept;

  Stream utility_stream_ = nullptr;
  std::mutex mutex_;
  int free_blockers_ = 0;
  std::vector<std::function<void()>> pending_frees_;
  std::vector<Partitions> idle_partitions_;
  std::map<Stream, int> partition_sm_counts_;
};

/// Makes a GPU's context current for a scope.
class ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

/// A `ContextScope` for work that is no part of any graph. Without it, allocating or waiting would
/// spoil a capture that is under way, even another thread's.
class OutsideCapture {
 public:
  explicit OutsideCapture(const Gpu& gpu);
  ~OutsideCapture();

 private:
  ContextScope context_;
  CaptureMode mode_ = CaptureMode::relaxed;
};

/// The graph that `stream` is being captured into; null if there is none.
Graph capturing_graph(Stream stream);

/// Keeps `resource` until the graph and all that were made from it are gone. Its destructor must
/// not call CUDA.
void attach_to_graph(Graph graph, std::shared_ptr<const void> resource);

struct EventDeleter {
  void operator()(Event event) const { cuda().destroy_event.attempt(event); }
};
using OwnedEvent = std::unique_ptr<OpaqueEvent, EventDeleter>;

/// An event of the current context.
OwnedEvent make_event();

}  // namespace tilewire::driver
