#include "runtime/gpu_event_log.h"

#include <algorithm>
#include <queue>

#include "cuda/launch/interface.h"

namespace tilewire::runtime {
namespace {

using device::Event;
using trace::Span;

/// The count of reserved events has the place of the first.
constexpr std::size_t kLogBytes = std::size_t{64} << 20;
constexpr std::size_t kCapacity = (kLogBytes / sizeof(Event) - 1) / 16 * 16;

/// Thread blocks that each run one block come and go, so each takes the first track that is free.
void pack_into_tracks(std::vector<Span>& spans) {
  struct Lifetime {
    std::int64_t begin;
    std::int64_t end;
    std::int64_t track;
  };
  std::map<std::int64_t, Lifetime> lifetimes;
  for (const Span& span : spans) {
    Lifetime& lifetime = lifetimes.try_emplace(span.block, span.begin, span.end, 0).first->second;
    lifetime.end = std::max(lifetime.end, span.end);
  }
  std::vector<Lifetime*> by_start;
  by_start.reserve(lifetimes.size());
  for (auto& [block, lifetime] : lifetimes) by_start.push_back(&lifetime);
  std::ranges::sort(by_start, {}, &Lifetime::begin);

  using Busy = std::pair<std::int64_t, std::int64_t>;  // until, and the track
  std::priority_queue<Busy, std::vector<Busy>, std::greater<>> busy;
  for (Lifetime* lifetime : by_start) {
    lifetime->track = std::ssize(busy);
    if (!busy.empty() && busy.top().first <= lifetime->begin) {
      lifetime->track = busy.top().second;
      busy.pop();
    }
    busy.emplace(lifetime->end, lifetime->track);
  }
  for (Span& span : spans) span.worker = lifetimes.at(span.block).track;
}

/// `events` are those of one launch, in the log's order, which for each role is that of time.
std::vector<Span> spans_of(std::span<const Event> events, const trace::Recording& recording,
                           const cuda::Program& program, int pe) {
  const std::vector<cuda::Interface::Mark>& marks = program.interface->marks;
  std::vector<std::int64_t> sources;
  sources.reserve(marks.size());
  for (const auto& mark : marks) {
    sources.push_back(mark.source ? recording.recorder->number_of(*mark.source) : -1);
  }
  const bool is_direct = program.schedule == ir::Schedule::direct;
  std::map<std::pair<std::uint32_t, ir::Role>, std::int64_t> latest;  // by CTA and role
  std::vector<Span> spans;
  for (const Event& event : events) {
    const ir::Role role = marks.at(event.mark).role;
    const auto end = static_cast<std::int64_t>(event.time_ns);
    const std::uint32_t cta = is_direct ? event.block : event.cta;
    const std::int64_t begin =
        std::exchange(latest.try_emplace({cta, role}, end).first->second, end);
    if (sources[event.mark] < 0) continue;
    Span& span = spans.emplace_back(
        Span{.begin = begin,
             .end = end,
             .since = begin,
             .source = sources[event.mark],
             .pe = pe,
             .worker = cta,
             .role = static_cast<int>(role) - static_cast<int>(ir::Role::consumer),
             .launch = recording.launch,
             .block = event.block,
             .value = event.value,
             .seen = event.seen});
    recording.locate(span, reinterpret_cast<const std::byte*>(event.address));
  }
  if (is_direct) pack_into_tracks(spans);
  return spans;
}

}  // namespace

GpuEventLog::GpuEventLog(driver::Gpu& gpu) : gpu_(gpu), memory_(gpu.device_blocks.take(kLogBytes)) {
  const driver::OutsideCapture scope(gpu);
  driver::cuda().fill_bytes(memory_.get(), 0, kLogBytes, gpu.utility_stream());
  driver::cuda().synchronize_stream(gpu.utility_stream());
}

device::Observation GpuEventLog::memory() const {
  return {.reserved = reinterpret_cast<device::u64*>(memory_.get()),
          .events = reinterpret_cast<Event*>(memory_.get()) + 1,
          .capacity = kCapacity};
}

device::Observation GpuEventLog::admit(trace::Recording recording,
                                       std::shared_ptr<const cuda::Program> program, int pe,
                                       driver::Graph graph) {
  if (graph != nullptr) driver::attach_to_graph(graph, memory_);
  device::Observation observation = memory();
  observation.launch = static_cast<std::uint32_t>(recording.launch);
  const std::lock_guard lock(mutex_);
  launches_[observation.launch] = {std::move(recording), std::move(program), pe};
  return observation;
}

void GpuEventLog::collect(trace::Recorder& recorder) {
  gpu_.synchronize();
  const driver::OutsideCapture scope(gpu_);
  const auto read = [this](void* to, const void* from, std::size_t bytes) {
    if (bytes > 0) driver::cuda().copy_to_host(to, from, bytes, gpu_.utility_stream());
    driver::cuda().synchronize_stream(gpu_.utility_stream());
  };
  std::uint64_t reserved = 0;
  read(&reserved, memory().reserved, sizeof(reserved));
  std::vector<Event> events(std::min<std::uint64_t>(reserved, kCapacity));
  read(events.data(), memory().events, events.size() * sizeof(Event));
  recorder.add({}, static_cast<std::int64_t>(reserved - events.size()));

  std::erase_if(events, [](const Event& event) { return event.time_ns == 0; });
  std::ranges::stable_sort(events, {}, &Event::launch);
  const std::lock_guard lock(mutex_);
  for (const auto& [number, launch] : launches_) {
    const auto own = std::ranges::equal_range(events, number, {}, &Event::launch);
    recorder.add(spans_of({own.begin(), own.end()}, launch.recording, *launch.program, launch.pe));
  }
}

}  // namespace tilewire::runtime
