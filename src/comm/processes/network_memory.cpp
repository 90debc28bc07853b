#include "comm/processes/network_memory.h"

#include <algorithm>

#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;
using Run = sync::RemoteMemory::Run;

constexpr std::uintptr_t kAddressTag = std::uintptr_t{1} << 61;
/// Bounds the copies that puts leave in the network's queues.
constexpr std::size_t kMostBytesUnderWay = 16 << 20;

std::byte* untag(const std::byte* tagged) {
  return reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(tagged) - kAddressTag);
}

std::vector<Run> untag(std::span<const Run> runs) {
  std::vector<Run> untagged(runs.begin(), runs.end());
  for (Run& run : untagged) run.remote = untag(run.remote);
  return untagged;
}

/// As those of a transposed tile or a scatter are. One-sided operations would spend some hundred
/// bytes and a call on each, where a request spends sixteen bytes.
bool are_many_and_short(std::span<const Run> runs) {
  constexpr std::size_t kFewRuns = 64;
  constexpr std::size_t kShortRunBytes = 64;
  std::size_t bytes = 0;
  for (const Run& run : runs) bytes += run.bytes;
  return runs.size() > kFewRuns && bytes < runs.size() * kShortRunBytes;
}

std::string_view text_at(const std::byte* address, std::size_t bytes) {
  return {reinterpret_cast<const char*>(address), bytes};
}

/// Does what a request asks of this PE's memory, and gives the answer.
std::string serve(MessageKind kind, Unpacker fields) {
  std::string answer;
  if (kind == MessageKind::update) {
    const auto operation = fields.value<sync::Atomic>();
    const auto dtype = fields.value<DType>();
    while (!fields.rest().empty()) {
      auto access = fields.value<sync::AtomicAccess>();
      sync::apply(operation, dtype, {&access, 1});
      answer += pack(access.operand);
    }
  }
  while (!fields.rest().empty()) {
    auto* const address = fields.value<std::byte*>();
    if (kind == MessageKind::get) {
      answer += text_at(address, fields.value<std::size_t>());
    } else {
      const std::string_view bytes = fields.text();
      std::memcpy(address, bytes.data(), bytes.size());
    }
  }
  return answer;
}

}  // namespace

std::byte* NetworkMemory::tag_address(std::uintptr_t owners) {
  return reinterpret_cast<std::byte*>(owners + kAddressTag);
}

std::shared_ptr<std::byte> NetworkMemory::expose(std::shared_ptr<std::byte> memory,
                                                 std::size_t bytes) {
  return window_ != nullptr ? window_->expose(std::move(memory), bytes) : memory;
}

template <class Holdout>
void NetworkMemory::await(Holdout holdout, sync::Clock::time_point since) {
  for (;; endpoint_.progress()) {
    std::unique_lock lock(mutex_);
    const int pe = holdout();
    lock.unlock();
    if (pe < 0) return;
    world_.throw_if_dead(job_.pe);
    if (sync::has_timed_out(since, job_.timeout_seconds)) {
      const std::string awaited = format("PE {} to answer an access to its memory", pe);
      throw Error(ErrorKind::comm_timeout, sync::timeout_message(job_.timeout_seconds, awaited));
    }
    sync::Clock::now() - since < 200us ? std::this_thread::yield()
                                       : std::this_thread::sleep_for(50us);
  }
}

template <class Access>
void NetworkMemory::through_window(Access access) {
  const auto since = sync::Clock::now();
  try {
    access();
  } catch (const Window::Unanswered& silence) {
    // It ends as a request that is never answered does: by the world's death, or by the timeout.
    await([&] { return silence.pe; }, since);
  }
}

void NetworkMemory::complete(int pe) {
  if (window_ != nullptr) through_window([&] { window_->complete(pe); });
}

std::int64_t NetworkMemory::request(int pe, MessageKind kind, std::string_view bytes) {
  std::unique_lock lock(mutex_);
  const std::int64_t number = ++requests_made_;
  bytes_under_way_ += requests_[number].put_bytes = kind == MessageKind::put ? bytes.size() : 0;
  requests_[number].pe = pe;
  const bool is_congested = bytes_under_way_ > kMostBytesUnderWay;
  lock.unlock();
  endpoint_.send(pe, kind, pack(number), bytes);
  if (is_congested) await_requested_puts();
  return number;
}

std::string NetworkMemory::await_answer(std::int64_t number) {
  std::string answer;
  await([&] {
    Request& request = requests_.at(number);
    if (!request.answer) return request.pe;
    answer = std::move(*request.answer);
    requests_.erase(number);
    return -1;
  });
  return answer;
}

void NetworkMemory::put(int pe, std::span<const Run> runs) {
  if (runs.empty()) return;
  if (window_ != nullptr && !are_many_and_short(runs)) {
    return through_window([&] { window_->put(pe, untag(runs)); });
  }
  complete(pe);
  std::string bytes;
  for (const Run& run : runs) bytes += pack(untag(run.remote), text_at(run.local, run.bytes));
  request(pe, MessageKind::put, bytes);
  // A later one-sided operation could overtake the request.
  if (window_ != nullptr) await_requested_puts();
}

void NetworkMemory::get(int pe, std::span<const Run> runs) {
  if (runs.empty()) return;
  if (window_ != nullptr && !are_many_and_short(runs)) {
    return through_window([&] { window_->get(pe, untag(runs)); });
  }
  complete(pe);
  std::string places;
  for (const Run& run : runs) places += pack(untag(run.remote), run.bytes);
  const std::string answer = await_answer(request(pe, MessageKind::get, places));
  const char* next = answer.data();
  for (const Run& run : runs) {
    std::memcpy(run.local, next, run.bytes);
    next += run.bytes;
  }
}

void NetworkMemory::update(int pe, sync::Atomic operation, DType dtype,
                           std::span<sync::AtomicAccess> accesses) {
  if (accesses.empty()) return;
  complete(pe);
  std::string bytes = pack(operation, dtype);
  for (sync::AtomicAccess access : accesses) {
    access.address = untag(access.address);
    bytes += pack(access);
  }
  const std::string answer = await_answer(request(pe, MessageKind::update, bytes));
  Unpacker old_values(answer);
  for (sync::AtomicAccess& access : accesses) access.operand = old_values.value<std::uint64_t>();
}

void NetworkMemory::quiet() {
  if (window_ == nullptr) return await_requested_puts();
  for (int pe = 0; pe < job_.n_pes; ++pe) complete(pe);
}

void NetworkMemory::await_requested_puts() {
  std::optional<std::int64_t> last;
  await([&] {
    if (!last) last = requests_made_;
    const auto put = std::ranges::find_if(
        requests_, [](const auto& entry) { return entry.second.put_bytes > 0; });
    return put != requests_.end() && put->first <= *last ? put->second.pe : -1;
  });
}

void NetworkMemory::on_message(Message message) {
  Unpacker fields(message.bytes);
  const auto number = fields.value<std::int64_t>();
  if (message.kind != MessageKind::served) {
    return endpoint_.send(message.from, MessageKind::served, pack(number),
                          serve(message.kind, fields));
  }
  const std::lock_guard lock(mutex_);
  Request& request = requests_.at(number);
  request.answer = fields.rest();
  bytes_under_way_ -= request.put_bytes;
  if (request.put_bytes > 0) requests_.erase(number);
}

}  // namespace tilewire::comm
