#include "comm/processes/mailbox.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>

#include "support/packing.h"

namespace tilewire::comm {
namespace {

/// A message starts with one word: its length, above its kind.
using Header = std::uint64_t;
constexpr int kKindBits = 8;

}  // namespace

void Doorbell::listen() {
  listening_ = 1;
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

// `std::atomic::wait` has no timeout, and does not reach other processes.
void Doorbell::wait(std::chrono::microseconds timeout) {
  const timespec limit{timeout.count() / 1'000'000, timeout.count() % 1'000'000 * 1000};
  syscall(SYS_futex, &listening_, FUTEX_WAIT, 1, &limit);
}

void Doorbell::ring() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (listening_ != 0 && listening_.exchange(0) != 0)
    syscall(SYS_futex, &listening_, FUTEX_WAKE, 1);
}

void Outbox::write(std::string_view& bytes) {
  while (!bytes.empty()) {
    if (written_ - known_read_ == RingBuffer::kBytes) known_read_ = ring_.read;
    const std::size_t at = written_ % RingBuffer::kBytes;
    const std::size_t room =
        std::min(RingBuffer::kBytes - (written_ - known_read_), RingBuffer::kBytes - at);
    if (room == 0) return;
    const std::size_t count = bytes.copy(ring_.bytes.data() + at, room);
    bytes.remove_prefix(count);
    written_ += count;
  }
}

void Outbox::publish() {
  if (!backlog_.empty()) ring_.overflowed = true;
  has_backlog_.store(!backlog_.empty(), std::memory_order_relaxed);
  ring_.written.store(written_, std::memory_order_release);
  reader_.ring();
}

void Outbox::send(MessageKind kind, std::string_view head, std::string_view tail) {
  const std::string header =
      pack(Header{(head.size() + tail.size()) << kKindBits | static_cast<Header>(kind)});
  const std::lock_guard lock(mutex_);
  for (std::string_view part : {std::string_view(header), head, tail}) {
    if (backlog_.empty()) write(part);
    if (!part.empty()) backlog_.emplace_back(part);
  }
  publish();
}

bool Outbox::flush() {
  if (!has_backlog_.load(std::memory_order_relaxed)) return true;
  const std::lock_guard lock(mutex_);
  const std::uint64_t before = written_;
  for (; !backlog_.empty(); backlog_.pop_front(), sent_of_first_ = 0) {
    std::string_view rest = std::string_view(backlog_.front()).substr(sent_of_first_);
    write(rest);
    sent_of_first_ = backlog_.front().size() - rest.size();
    if (!rest.empty()) break;
  }
  if (written_ != before) publish();
  return backlog_.empty();
}

void Inbox::read(std::string& into, std::size_t count) {
  const std::size_t at = read_ % RingBuffer::kBytes;
  const std::size_t before_end = std::min(count, RingBuffer::kBytes - at);
  into.append(ring_.bytes.data() + at, before_end).append(ring_.bytes.data(), count - before_end);
  read_ += count;
}

std::optional<Message> Inbox::take() {
  const std::uint64_t written = ring_.written.load(std::memory_order_acquire);
  if (written - read_ < (partial_ ? 1 : sizeof(Header))) return std::nullopt;
  if (!partial_) {
    std::string bytes;
    read(bytes, sizeof(Header));
    const auto header = Unpacker(bytes).value<Header>();
    missing_ = header >> kKindBits;
    partial_ = Message{from_, static_cast<MessageKind>(header)};
    partial_->bytes.reserve(missing_);
  }
  const std::size_t count = std::min(missing_, written - read_);
  read(partial_->bytes, count);
  missing_ -= count;
  ring_.read = read_;
  if (ring_.overflowed && ring_.overflowed.exchange(false)) writer_.ring();
  return missing_ == 0 ? std::exchange(partial_, std::nullopt) : std::nullopt;
}

}  // namespace tilewire::comm
