#include "trace/recorder.h"

#include <chrono>

namespace tilewire::trace {

Source Source::of(Activity activity, std::string kernel, ir::OpCode code,
                  const ir::Attributes& attributes, std::string array, const Location& location) {
  Source source{activity, std::move(kernel), std::string(ir::info(code).name), std::move(array)};
  using enum ir::OpCode;
  const bool combines = code == signal || (code == atomic && activity == Activity::signal);
  if (combines || code == wait || code == wait_any || code == test) {
    const ir::Attr how = combines ? ir::Attr::combine : ir::Attr::compare;
    source.how = ir::info(how).choices.at(attributes.get(how));
  }
  if (location) {
    source.file = location->file;
    source.line = location->line;
  }
  return source;
}

std::int64_t Recorder::number_of(const Source& source) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = numbers_.try_emplace(source, std::ssize(contents_.sources));
  if (is_new) contents_.sources.push_back(source);
  return entry->second;
}

std::int64_t Recorder::next_launch() {
  const std::lock_guard lock(mutex_);
  return launches_++;
}

void Recorder::add(const std::vector<Span>& spans, std::int64_t dropped) {
  const std::lock_guard lock(mutex_);
  const auto kept =
      std::min<std::ptrdiff_t>(std::ssize(spans), kMostSpans - contents_.spans.size());
  contents_.spans.insert(contents_.spans.end(), spans.begin(), spans.begin() + kept);
  contents_.dropped += dropped + std::ssize(spans) - kept;
}

Recorder::Contents Recorder::take() {
  const std::lock_guard lock(mutex_);
  return {contents_.sources, std::exchange(contents_.spans, {}),
          std::exchange(contents_.dropped, 0)};
}

void Recording::locate(Span& span, const std::byte* address) const {
  for (const Allocation& allocation : allocations) {
    for (std::size_t pe = 0; pe < allocation.peer_offsets.size(); ++pe) {
      if (allocation.peer_offsets[pe] == ir::kNoCopy) continue;
      const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) -
                                    reinterpret_cast<std::uintptr_t>(allocation.data) -
                                    allocation.peer_offsets[pe];
      if (offset >= allocation.bytes) continue;
      span.peer = static_cast<std::int64_t>(pe);
      span.allocation = allocation.id;
      span.offset = static_cast<std::int64_t>(offset);
      return;
    }
  }
}

std::int64_t now() {
  using std::chrono::nanoseconds;
  using std::chrono::steady_clock;
  static const nanoseconds offset =
      std::chrono::system_clock::now().time_since_epoch() - steady_clock::now().time_since_epoch();
  return nanoseconds(steady_clock::now().time_since_epoch() + offset).count();
}

}  // namespace tilewire::trace
