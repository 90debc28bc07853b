#include "comm/gpu/staged_copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/extent.h"

namespace tilewire::comm {
namespace {

using driver::cuda;

constexpr std::size_t kBounceBytes = 4 << 20;

/// Calls `piece(address, offset, bytes)` for parts of the view that together fill the buffer, then
/// `full(bytes)`, and so on to the end of the view.
template <class Piece, class Full>
void for_each_piece(const ArrayView& view, Piece piece, Full full) {
  std::size_t used = 0;
  for_each_run(view, [&](std::byte* run, std::size_t left) {
    while (left > 0) {
      const std::size_t bytes = std::min(left, kBounceBytes - used);
      piece(run, used, bytes);
      run += bytes;
      left -= bytes;
      used += bytes;
      if (used == kBounceBytes) full(std::exchange(used, 0));
    }
  });
  if (used > 0) full(used);
}

}  // namespace

void copy_to_host(driver::Gpu& gpu, driver::Stream stream, const ArrayView& from, std::byte* to) {
  const driver::OutsideCapture scope(gpu);
  const driver::Block buffer = gpu.pinned_blocks.take(kBounceBytes);
  for_each_piece(
      from,
      [&](const std::byte* address, std::size_t offset, std::size_t bytes) {
        cuda().copy_to_host(buffer.get() + offset, address, bytes, stream);
      },
      [&](std::size_t bytes) {
        cuda().synchronize_stream(stream);
        std::memcpy(to, buffer.get(), bytes);
        to += bytes;
      });
}

void copy_to_device(driver::Gpu& gpu, driver::Stream stream, const ArrayView& to,
                    const std::byte* from) {
  const driver::OutsideCapture scope(gpu);
  const driver::Block buffer = gpu.pinned_blocks.take(kBounceBytes);
  for_each_piece(
      to,
      [&](std::byte* address, std::size_t offset, std::size_t bytes) {
        std::memcpy(buffer.get() + offset, from, bytes);
        from += bytes;
        cuda().copy_to_device(address, buffer.get() + offset, bytes, stream);
      },
      [&](std::size_t /*bytes*/) { cuda().synchronize_stream(stream); });
}

}  // namespace tilewire::comm
