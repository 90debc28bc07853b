#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "host_gpu/instructions.h"

/// A thread block's shared memory, with a check that its accesses are ordered.
///
/// An *agent* is a warp, or the copies that a warp has started. Each word remembers its last write
/// and reads as (agent, time), and each warp has a vector clock: the time up to which it is ordered
/// after each agent. Barriers carry clocks from warp to warp. So a missing barrier is reported
/// whichever warp happens to run first. Lanes of one warp are not told apart.
namespace host_gpu {

inline constexpr u32 kSharedBase = 1024;
inline constexpr u32 kMaxWarps = 32;

constexpr u32 copies_of(u32 warp) { return kMaxWarps + warp; }

struct Clock {
  std::array<u32, 2 * kMaxWarps> ordered{};
  /// Ordinary accesses up to these times have also been followed by a proxy fence.
  std::array<u32, 2 * kMaxWarps> fenced{};

  void join(const Clock& other) {
    for (u32 i = 0; i < ordered.size(); ++i) ordered[i] = std::max(ordered[i], other.ordered[i]);
    for (u32 i = 0; i < fenced.size(); ++i) fenced[i] = std::max(fenced[i], other.fenced[i]);
  }
};

/// Where 16-byte chunks go under a swizzle of 32, 64 or 128 bytes; 16 leaves them in place.
constexpr u32 swizzled(u32 address, u32 swizzle_bytes) {
  return address ^ ((address >> 7) & (swizzle_bytes / 16 - 1)) << 4;
}

class SharedMemory {
 public:
  static constexpr u32 kChunk = 16;  // what asynchronous operations move at a time

  SharedMemory(u32 bytes, u32 warps);

  // ---- Ordering

  /// Puts into `clock` all that the warp has done, and all that it is ordered after.
  void release(u32 warp, Clock& clock);
  void release_copies(u32 warp, Clock& clock) { clock.ordered[copies_of(warp)] = now_++; }
  void acquire(u32 warp, const Clock& clock) { clocks_[warp].join(clock); }
  void acquire_own_copies(u32 warp) { release_copies(warp, clocks_[warp]); }
  void fence_proxies(u32 warp);

  // ---- Ordinary accesses

  void load(u32 warp, void* value, u32 address, u32 bytes);
  void store(u32 warp, u32 address, const void* value, u32 bytes);
  /// For an atomic access, which may race.
  u8* atomic_word(u32 warp, u32 address);

  // ---- A chunk that TMA or WGMMA reads. Nothing may write it between the two calls.

  const u8* begin_async_read(const char* reader, u32 warp, u32 address);
  void end_async_read(u32 warp, u32 address);

  // ---- A chunk that TMA or cp.async writes. Nothing may touch it between the two calls.

  /// `value` is null for TMA, which may fill the chunk at any time until the end.
  void begin_async_write(u32 warp, u32 address, const void* value);
  /// For TMA alone. On a card an mbarrier's arrival can overtake the warp's earlier loads.
  void check_loads_are_fenced(u32 warp, u32 address);
  u8* data(u32 address) { return &data_[address - kSharedBase]; }
  void end_async_write(u32 warp, u32 address, bool by_tma);

  // ---- The 8 bytes of an mbarrier

  void claim_for_barrier(u32 warp, u32 address);
  void check_barrier(u32 warp, u32 address);

 private:
  struct Stamp {
    u32 time = 0;
    u8 agent = 0;
    u8 bytes = 0;         // a bit for each byte of the word
    bool by_tma = false;  // or, for a read, by WGMMA
  };

  struct Word {
    Stamp write;
    std::array<Stamp, 2> reads;  // by the last two warps that read
    u16 async_readers = 0;
    u8 async_writers = 0;
    bool is_barrier = false;
  };

  struct Access {
    const char* name;
    u32 warp;
    u32 address;
    u32 bytes;

    [[nodiscard]] u32 words() const { return (bytes + 3) / 4; }
    [[nodiscard]] u8 mask() const { return bytes >= 4 ? 0xf : ((1 << bytes) - 1) << address % 4; }
  };

  Word* locate(const Access& access);
  [[noreturn]] static void refuse(const Access& access, const char* reason);
  void check_after(const Access& access, const Stamp& earlier, const char* kind) const;
  void check_read(const Access& access, const Word& word) const;
  void check_write(const Access& access, const Word& word) const;
  void note_read(const Access& access, Word& word) const;

  std::vector<u8> data_;
  std::vector<Word> words_;
  std::vector<Clock> clocks_;
  u32 now_ = 1;
};

}  // namespace host_gpu
