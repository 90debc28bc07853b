#include "driver/gpu.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <utility>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::driver {
namespace {

int handle_of(int ordinal) {
  int device = 0;
  cuda().device_get(&device, ordinal);
  return device;
}

Context retain_context(int ordinal) {
  Context context = nullptr;
  cuda().retain_primary_context(&context, handle_of(ordinal));
  return context;
}

/// The largest equal groups of SMs of which the GPU has `count`; none if it is too small.
std::vector<Resource> split_sms(const Resource& whole, unsigned count, unsigned step) {
  for (unsigned size = whole.sm_count / count / step * step; size >= step; size -= step) {
    // Groups that keep large clusters whole come first, but uneven GPCs may yield too few.
    for (const unsigned flags : {0U, kSplitIgnoringClusters}) {
      unsigned found = 0;
      if (cuda().split_sms.attempt(nullptr, &found, &whole, nullptr, flags, size) != kSuccess ||
          found < count) {
        continue;
      }
      std::vector<Resource> groups(count);
      found = count;
      cuda().split_sms(groups.data(), &found, &whole, nullptr, flags, size);
      if (found == count) return groups;
    }
  }
  return {};
}

/// `cuGreenCtxStreamCreate` does the same, but the driver has it only from release 555 on.
Stream create_stream_in(GreenContext green) {
  Context context = nullptr;
  cuda().context_from_green(&context, green);
  cuda().push_context(context);
  Stream stream = nullptr;
  const int result = cuda().create_stream.attempt(&stream, kStreamNonBlocking);
  cuda().pop_context(&context);
  cuda().create_stream.check(result);
  return stream;
}

}  // namespace

int gpu_count() {
  int count = 0;
  cuda().device_count(&count);
  return std::min(count, kMaxGpus);
}

GpuProperties gpu_properties(int ordinal) {
  const int device = handle_of(ordinal);
  const auto attribute = [&](DeviceAttribute which) {
    int value = 0;
    cuda().device_attribute(&value, which, device);
    return value;
  };
  std::array<char, 256> name{};
  cuda().device_name(name.data(), name.size() - 1, device);
  return {name.data(), attribute(DeviceAttribute::major) * 10 + attribute(DeviceAttribute::minor),
          attribute(DeviceAttribute::sm_count)};
}

Uuid uuid_of(int ordinal) {
  Uuid uuid{};
  cuda().device_uuid(&uuid, handle_of(ordinal));
  return uuid;
}

std::string bus_id_of(int ordinal) {
  std::array<char, 32> name{};
  cuda().device_bus_id(name.data(), name.size() - 1, handle_of(ordinal));
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return name.data();
}

int current_gpu_or(int fallback) {
  Context context = nullptr;
  cuda().current_context(&context);
  int device = fallback;
  if (context) cuda().context_device(&device);
  return device;
}

Gpu& Gpu::get(int ordinal) {
  static std::array<std::atomic<Gpu*>, kMaxGpus> gpus;
  static std::mutex mutex;
  if (ordinal >= 0 && ordinal < kMaxGpus) {
    if (Gpu* gpu = gpus[ordinal].load(std::memory_order_acquire)) return *gpu;
  }
  if (ordinal < 0 || ordinal >= gpu_count()) {
    throw Error(ErrorKind::argument_value,
                format("There is no GPU {}: {} can be seen", ordinal, gpu_count()));
  }
  const std::lock_guard lock(mutex);
  if (!gpus[ordinal]) gpus[ordinal] = new Gpu(ordinal);
  return *gpus[ordinal];
}

Gpu::Gpu(int gpu_ordinal)
    : ordinal(gpu_ordinal),
      properties(gpu_properties(ordinal)),
      context(retain_context(ordinal)),
      pinned_blocks([this](std::size_t bytes) {
        const OutsideCapture scope(*this);
        void* address = nullptr;
        cuda().allocate_pinned(&address, bytes, kPinnedPortableAndMapped);
        return address;
      }),
      device_blocks([this](std::size_t bytes) { return allocate(bytes); }),
      zeroed_blocks([this](std::size_t bytes) { return allocate_zeroed(bytes); }) {
  const OutsideCapture scope(*this);
  cuda().create_stream(&utility_stream_, kStreamNonBlocking);
  // Zeroing a slab waits on a hardware queue that a spinning kernel may share later, so do it now.
  zeroed_blocks.take(BlockPool::kSmallestBlock);
}

bool Gpu::offers(DeviceAttribute feature) const {
  int value = 0;
  return cuda().device_attribute.attempt(&value, feature, handle_of(ordinal)) == kSuccess &&
         value != 0;
}

void* Gpu::allocate(std::size_t bytes) {
  const OutsideCapture scope(*this);
  void* address = nullptr;
  cuda().allocate(&address, bytes);
  return address;
}

void* Gpu::allocate_zeroed(std::size_t bytes) {
  const OutsideCapture scope(*this);
  void* address = allocate(bytes);
  cuda().fill_bytes(address, 0, bytes, utility_stream_);
  cuda().synchronize_stream(utility_stream_);
  return address;
}

void Gpu::free(void* address) noexcept {
  release([address] { cuda().free(address); });
}

void Gpu::release(std::function<void()> give_back) noexcept {
  {
    const std::lock_guard lock(mutex_);
    pending_frees_.push_back(std::move(give_back));
    if (free_blockers_ > 0) return;
  }
  run_pending_frees();
}

std::shared_ptr<void> Gpu::put_off_frees() {
  const std::lock_guard lock(mutex_);
  ++free_blockers_;
  return {nullptr, [this](void*) {
            std::unique_lock guard(mutex_);
            if (--free_blockers_ > 0) return;
            guard.unlock();
            run_pending_frees();
          }};
}

void Gpu::run_pending_frees() noexcept {
  // What one of them holds may add more as it goes.
  while (true) {
    std::unique_lock lock(mutex_);
    const auto batch = std::exchange(pending_frees_, {});
    lock.unlock();
    if (batch.empty()) return;
    for (const auto& give_back : batch) {
      try {
        const OutsideCapture scope(*this);
        give_back();
      } catch (const Error&) {
        // The context has failed or the process is ending. Either way the memory is gone.
      }
    }
  }
}

void Gpu::free_pending() {
  {
    const std::lock_guard lock(mutex_);
    if (pending_frees_.empty()) return;
  }
  synchronize();
  run_pending_frees();
}

void Gpu::synchronize() {
  const OutsideCapture scope(*this);
  cuda().synchronize_context();
}

Partitions Gpu::make_partitions(int count) {
  const OutsideCapture scope(*this);
  Partitions made{std::vector<Stream>(count), properties.sm_count};
  if (count == 1) {
    cuda().create_stream(made.streams.data(), kStreamNonBlocking);
    return made;
  }
  const int device = handle_of(ordinal);
  const int step = properties.sm >= 90 ? 8 : 4;
  Resource whole{};
  cuda().device_resource(device, &whole, ResourceType::sms);
  std::vector<Resource> groups = split_sms(whole, count, step);
  if (groups.empty()) {
    throw Error(ErrorKind::argument_value,
                format("The {} SMs of {} cannot be split among {} PEs, which need {} each",
                       properties.sm_count, properties.name, count, step));
  }
  made.sm_count = static_cast<int>(groups.front().sm_count);
  for (int i = 0; i < count; ++i) {
    ResourceDescription description = nullptr;
    GreenContext green = nullptr;
    cuda().describe_resources(&description, &groups[i], 1);
    cuda().create_green_context(&green, description, device, kGreenContextDefaultStream);
    made.streams[i] = create_stream_in(green);
  }
  return made;
}

std::shared_ptr<const Partitions> Gpu::borrow_partitions(int count) {
  Partitions lent;
  std::unique_lock lock(mutex_);
  const auto idle = std::ranges::find_if(
      idle_partitions_, [&](const Partitions& set) { return std::ssize(set.streams) == count; });
  if (idle != idle_partitions_.end()) {
    lent = std::move(*idle);
    idle_partitions_.erase(idle);
  } else {
    lock.unlock();
    lent = make_partitions(count);
    lock.lock();
    for (Stream stream : lent.streams) partition_sm_counts_[stream] = lent.sm_count;
  }
  lock.unlock();
  return {new Partitions(std::move(lent)), [this](Partitions* returned) {
            const std::unique_ptr<Partitions> owned(returned);
            const std::lock_guard guard(mutex_);
            idle_partitions_.push_back(std::move(*owned));
          }};
}

int Gpu::sm_count_of(Stream stream, bool capturing) {
  {
    const std::lock_guard lock(mutex_);
    const auto ours = partition_sm_counts_.find(stream);
    if (ours != partition_sm_counts_.end()) return ours->second;
  }
  if (capturing) return properties.sm_count;
  const ContextScope scope(*this);
  GreenContext green = nullptr;
  if (cuda().stream_green_context.attempt(stream, &green) != kSuccess || !green) {
    return properties.sm_count;
  }
  Resource resource{};
  cuda().green_context_resource(green, &resource, ResourceType::sms);
  return static_cast<int>(resource.sm_count);
}

ContextScope::ContextScope(const Gpu& gpu) {
  Context current = nullptr;
  cuda().current_context(&current);
  if (current == gpu.context) return;
  cuda().push_context(gpu.context);
  pushed_ = true;
}

ContextScope::~ContextScope() {
  Context popped = nullptr;
  if (pushed_) cuda().pop_context.attempt(&popped);
}

OutsideCapture::OutsideCapture(const Gpu& gpu) : context_(gpu) {
  cuda().exchange_capture_mode(&mode_);
}

OutsideCapture::~OutsideCapture() { cuda().exchange_capture_mode.attempt(&mode_); }

Graph capturing_graph(Stream stream) {
  CaptureStatus status{};
  Graph graph = nullptr;
  cuda().capture_info(stream, &status, nullptr, &graph, nullptr, nullptr);
  return status == CaptureStatus::active ? graph : nullptr;
}

void attach_to_graph(Graph graph, std::shared_ptr<const void> resource) {
  using Owner = std::shared_ptr<const void>;
  auto owner = std::make_unique<Owner>(std::move(resource));
  UserObject object = nullptr;
  cuda().create_user_object(
      &object, owner.get(), [](void* data) { delete static_cast<Owner*>(data); }, 1,
      kUserObjectWithoutSync);
  std::ignore = owner.release();
  cuda().retain_user_object(graph, object, 1, kMoveUserObject);
}

OwnedEvent make_event() {
  Event event = nullptr;
  cuda().create_event(&event, kEventWithoutTiming);
  return OwnedEvent(event);
}

}  // namespace tilewire::driver
