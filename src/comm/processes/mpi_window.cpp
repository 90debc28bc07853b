#include "comm/processes/mpi_window.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/format.h"

namespace tilewire::comm {

bool MpiWindow::open(driver::Mpi::Handle communicator) {
  together("open MPI's window", [this, communicator] {
    driver::Mpi::Handle window = 0;
    if (mpi_.win_create_dynamic.attempt(mpi_.info_null, communicator, &window) != 0) return;
    mpi_.win_set_errhandler(window, mpi_.errors_return);
    // Only then can a kernel's plain loads and stores meet puts and gets.
    int* model = nullptr;
    int has_model = 0;
    mpi_.win_get_attr(window, mpi_.win_model, &model, &has_model);
    if (has_model == 0 || *model != mpi_.win_unified) return mpi_.win_free(&window);
    mpi_.win_lock_all(mpi_.mode_nocheck, window);
    window_ = window;
  });
  return window_ != 0;
}

void MpiWindow::close() {
  abandon();  // until it is known to have closed
  together("close MPI's window", [this] {
    mpi_.win_unlock_all(window_);
    mpi_.win_free(&window_);
  });
  const std::lock_guard lock(session_.calls);
  state_ = State::closed;
}

void MpiWindow::abandon() {
  const std::lock_guard lock(session_.calls);
  state_ = State::abandoned;
}

std::shared_ptr<std::byte> MpiWindow::expose(std::shared_ptr<std::byte> memory, std::size_t bytes) {
  {
    const std::lock_guard lock(session_.calls);
    session_.throw_if_stuck();
    mpi_.win_attach(window_, memory.get(), static_cast<std::intptr_t>(bytes));
  }
  std::byte* const address = memory.get();
  return {address, [this, alive = shared_from_this(), memory](std::byte* start) {
            if (session_.is_inherited()) return;
            const std::lock_guard lock(session_.calls);
            if (state_ == State::closed) return;
            if (state_ == State::abandoned || session_.is_stuck()) return session_.condemn(memory);
            mpi_.win_detach.attempt(window_, start);
          }};
}

void MpiWindow::put(int pe, Runs runs) {
  const std::lock_guard lock(session_.calls);
  const Span span = order_after_puts(pe, runs);
  Span& unflushed = unflushed_[pe];
  unflushed = unflushed.low == nullptr
                  ? span
                  : Span{std::min(span.low, unflushed.low), std::max(span.high, unflushed.high)};
  stage(pe, runs);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    std::memcpy(pieces_[i].local, runs[i].local, runs[i].bytes);
  }
  transfer(mpi_.put, pe);
}

void MpiWindow::get(int pe, Runs runs) {
  const std::lock_guard lock(session_.calls);
  order_after_puts(pe, runs);
  stage(pe, runs);
  transfer(mpi_.get, pe);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    std::memcpy(runs[i].local, pieces_[i].local, runs[i].bytes);
  }
}

void MpiWindow::complete(int pe) {
  const std::lock_guard lock(session_.calls);
  if (unflushed_[pe].low != nullptr) flush(pe);
}

bool MpiWindow::ends_in_time(std::function<void()> call) {
  if (session_.ends_within(job_.timeout_seconds, std::move(call))) return true;
  session_.condemn(shared_from_this());
  return false;
}

void MpiWindow::together(const char* step, std::function<void()> call) {
  const std::lock_guard lock(session_.calls);
  if (!ends_in_time(std::move(call))) throw_timeout(job_, format("the other PEs to {}", step));
}

void MpiWindow::require_answers(int pe) const {
  if (silent_pe_) throw Unanswered(*silent_pe_);
  if (lost_peers_.contains(pe)) throw Unanswered(pe);
}

void MpiWindow::access(int pe, std::function<void()> call) {
  require_answers(pe);
  try {
    if (ends_in_time(std::move(call))) return;
    silent_pe_ = pe;
  } catch (const Error& error) {
    lost_peers_.add(pe, error.what());
    // The operations before the one that failed may still be under way.
    session_.condemn(std::make_shared<std::vector<std::byte>>(std::exchange(staging_, {})));
  }
  throw Unanswered(pe);
}

void MpiWindow::stage(int pe, Runs runs) {
  require_answers(pe);
  std::size_t bytes = 0;
  for (const auto& run : runs) bytes += run.bytes;
  if (bytes > staging_.size()) staging_.resize(bytes);
  pieces_.clear();
  std::byte* local = staging_.data();
  for (const auto& run : runs) {
    pieces_.push_back(
        {local, reinterpret_cast<std::intptr_t>(run.remote), as_mpi_count(run.bytes)});
    local += run.bytes;
  }
}

template <class Operation>
void MpiWindow::transfer(const Operation& operation, int pe) {
  access(pe, [this, &operation, pe] {
    for (const auto& [local, remote, count] : pieces_) {
      operation(local, count, mpi_.byte, pe, remote, count, mpi_.byte, window_);
    }
    mpi_.win_flush_local(pe, window_);
  });
}

/// MPI orders nothing, not even two puts to one address.
MpiWindow::Span MpiWindow::order_after_puts(int pe, Runs runs) {
  Span span{runs.front().remote, runs.front().remote};
  for (const auto& run : runs) {
    span = {std::min(span.low, run.remote), std::max(span.high, run.remote + run.bytes)};
  }
  if (span.low < unflushed_[pe].high && unflushed_[pe].low < span.high) flush(pe);
  return span;
}

void MpiWindow::flush(int pe) {
  access(pe, [this, pe] { mpi_.win_flush(pe, window_); });
  unflushed_[pe] = {};
}

}  // namespace tilewire::comm
