#include "machine/shared_memory.h"

#include <cstring>
#include <span>

#include "machine/fault.h"

namespace host_gpu {

// All ones is a NaN in every float format.
SharedMemory::SharedMemory(u32 bytes, u32 warps)
    : data_(bytes, 0xff), words_((bytes + 3) / 4), clocks_(warps) {}

void SharedMemory::release(u32 warp, Clock& clock) {
  clocks_[warp].ordered[warp] = now_++;
  clock.join(clocks_[warp]);
}

void SharedMemory::fence_proxies(u32 warp) {
  Clock& clock = clocks_[warp];
  clock.ordered[warp] = now_++;
  clock.fenced = clock.ordered;
}

void SharedMemory::refuse(const Access& access, const char* reason) {
  fault(text("%s of %u bytes at offset %d of shared memory %s", access.name, access.bytes,
             static_cast<i32>(access.address - kSharedBase), reason));
}

SharedMemory::Word* SharedMemory::locate(const Access& access) {
  const u32 offset = access.address - kSharedBase;
  if (offset >= data_.size() || access.bytes > data_.size() - offset) {
    refuse(access, text("is outside the block's %zu bytes", data_.size()).c_str());
  }
  if ((offset & (access.bytes - 1)) != 0) refuse(access, "is misaligned");
  return &words_[offset / 4];
}

inline void SharedMemory::check_after(const Access& access, const Stamp& earlier,
                                      const char* kind) const {
  if (earlier.time > clocks_[access.warp].ordered[earlier.agent] && earlier.agent != access.warp &&
      (earlier.bytes & access.mask()) != 0) [[unlikely]] {
    refuse(access, text("races with a %s by %swarp %u: no barrier orders them", kind,
                        earlier.agent >= kMaxWarps ? "an asynchronous copy of " : "",
                        earlier.agent % kMaxWarps)
                       .c_str());
  }
}

inline void SharedMemory::check_read(const Access& access, const Word& word) const {
  if (word.async_writers != 0) refuse(access, "comes before the wait for a copy into it");
  check_after(access, word.write, "write");
}

inline void SharedMemory::check_write(const Access& access, const Word& word) const {
  if (word.is_barrier) refuse(access, "overwrites an mbarrier");
  if (word.async_readers != 0) {
    refuse(access, "comes before the wait for a WGMMA or a TMA store that reads it");
  }
  check_read(access, word);
  for (const Stamp& read : word.reads) check_after(access, read, "read");
}

inline void SharedMemory::note_read(const Access& access, Word& word) const {
  if (word.reads[0].agent != access.warp) word.reads[1] = word.reads[0];
  word.reads[0] = {now_, static_cast<u8>(access.warp), access.mask()};
}

void SharedMemory::load(u32 warp, void* value, u32 address, u32 bytes) {
  const Access access{"a load", warp, address, bytes};
  for (Word& word : std::span(locate(access), access.words())) {
    check_read(access, word);
    note_read(access, word);
  }
  std::memcpy(value, data(address), bytes);
}

void SharedMemory::store(u32 warp, u32 address, const void* value, u32 bytes) {
  const Access access{"a store", warp, address, bytes};
  const std::span words(locate(access), access.words());
  // Warps that hold copies of one value may all store it, and then each may rely on its own store.
  const bool repeats = std::memcmp(data(address), value, bytes) == 0;
  for (Word& word : words) {
    if (!repeats || word.async_writers != 0) check_write(access, word);
    word.write = {now_, static_cast<u8>(warp), repeats ? u8{0} : access.mask()};
  }
  std::memcpy(data(address), value, bytes);
}

u8* SharedMemory::atomic_word(u32 warp, u32 address) {
  locate({"an atomic access", warp, address, 4});
  return data(address);
}

const u8* SharedMemory::begin_async_read(const char* reader, u32 warp, u32 address) {
  const Access access{reader, warp, address, kChunk};
  for (Word& word : std::span(locate(access), access.words())) {
    check_read(access, word);
    const Stamp& write = word.write;
    if (!write.by_tma && write.bytes != 0 && write.time > clocks_[warp].fenced[write.agent]) {
      refuse(access, text("needs a proxy fence after the %s of warp %u",
                          write.agent >= kMaxWarps ? "cp.async" : "store", write.agent % kMaxWarps)
                         .c_str());
    }
    ++word.async_readers;
  }
  return data(address);
}

void SharedMemory::end_async_read(u32 warp, u32 address) {
  const Access access{"", warp, address, kChunk};
  for (Word& word : std::span(locate(access), access.words())) {
    --word.async_readers;
    note_read(access, word);
    word.reads[0].by_tma = true;
  }
}

void SharedMemory::begin_async_write(u32 warp, u32 address, const void* value) {
  const Access access{value ? "a cp.async" : "a TMA write", warp, address, kChunk};
  const std::span words(locate(access), access.words());
  const bool repeats = value != nullptr && std::memcmp(data(address), value, kChunk) == 0;
  for (Word& word : words) {
    if (!repeats) check_write(access, word);
    ++word.async_writers;
  }
  if (value != nullptr) std::memcpy(data(address), value, kChunk);
}

void SharedMemory::check_loads_are_fenced(u32 warp, u32 address) {
  const Access access{"a TMA write", warp, address, kChunk};
  for (const Word& word : std::span(locate(access), access.words())) {
    for (const Stamp& read : word.reads) {
      if (!read.by_tma && read.time > clocks_[warp].fenced[read.agent])
        refuse(access, text("needs a proxy fence after the load of warp %u", read.agent).c_str());
    }
  }
}

void SharedMemory::end_async_write(u32 warp, u32 address, bool by_tma) {
  const Access access{"", warp, address, kChunk};
  for (Word& word : std::span(locate(access), access.words())) {
    --word.async_writers;
    word.write = {now_, static_cast<u8>(copies_of(warp)), access.mask(), by_tma};
  }
}

void SharedMemory::claim_for_barrier(u32 warp, u32 address) {
  const Access access{"an mbarrier.init", warp, address, 8};
  for (Word& word : std::span(locate(access), access.words())) {
    check_write(access, word);
    word = {.write = {now_, static_cast<u8>(warp), access.mask()}, .is_barrier = true};
  }
}

void SharedMemory::check_barrier(u32 warp, u32 address) {
  const Access access{"an mbarrier operation", warp, address, 8};
  const Word& word = *locate(access);
  if (!word.is_barrier) refuse(access, "comes before its mbarrier.init");
  check_read(access, word);
}

}  // namespace host_gpu
