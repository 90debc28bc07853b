#include "runtime/timeline.h"

#include <algorithm>

namespace tilewire::runtime {
namespace {

std::mutex current_mutex;
std::atomic<bool> is_recording = false;

/// Never destroyed, since that could call a driver that has already shut down.
std::shared_ptr<Timeline>& the_timeline() {
  static auto& timeline = *new std::shared_ptr<Timeline>;
  return timeline;
}

}  // namespace

void Timeline::start() {
  const std::lock_guard lock(current_mutex);
  if (the_timeline()) {
    throw Error(ErrorKind::runtime,
                "A timeline is being recorded already. One covers every PE of the process, so "
                "start it around comm.run");
  }
  the_timeline() = std::make_shared<Timeline>();
  is_recording = true;
}

trace::Recorder::Contents Timeline::stop() {
  std::unique_lock lock(current_mutex);
  is_recording = false;
  const std::shared_ptr<Timeline> timeline = std::exchange(the_timeline(), nullptr);
  lock.unlock();
  if (!timeline) return {};
  const std::lock_guard logs_lock(timeline->mutex_);
  for (auto& [gpu, log] : timeline->logs_) log.collect(*timeline->recorder_);
  return timeline->recorder_->take();
}

std::shared_ptr<Timeline> Timeline::current() {
  if (!is_recording.load(std::memory_order_relaxed)) return nullptr;
  const std::lock_guard lock(current_mutex);
  return the_timeline();
}

trace::Recording Timeline::begin_launch(const Place& place, Arguments& arguments) {
  trace::Recording recording{recorder_, recorder_->next_launch()};
  if (!place.pe.world) return recording;
  for (std::size_t i = 0; i < arguments.values().size(); ++i) {
    for (const ir::ArrayArgument& array : arguments.arrays_of(i)) {
      if (array.symmetric == nullptr) continue;
      const comm::Allocation* found = place.pe.heap().find({static_cast<std::byte*>(array.data)});
      if (found == nullptr) continue;
      const std::int64_t id = place.pe.world->serial() << 32 | found->id;
      recording.allocations.push_back({found->data, found->bytes, id, found->peer_offsets});
    }
  }
  return recording;
}

GpuEventLog& Timeline::log_of(int gpu) {
  const std::lock_guard lock(mutex_);
  return logs_.try_emplace(gpu, driver::Gpu::get(gpu)).first->second;
}

}  // namespace tilewire::runtime
