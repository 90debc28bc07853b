// The instructions of ptx/mma.cuh, with the fragments and layouts of the PTX manual.
//
// A WGMMA computes at once, but its results stay out of the registers until the wait that covers
// it. Until then each register holds a *ticket*: a NaN that names the true value. Code that uses a
// register too early computes with NaNs, while a plain copy, which costs the card nothing, keeps
// the ticket. The wait redeems tickets where they were issued, and `pin` wherever they have got to.

#include <algorithm>
#include <bit>
#include <cstring>

#include "machine/block.h"

namespace host_gpu {
namespace {

constexpr u32 kRows = 16;        // of D, in one warp
constexpr u32 kDepthBytes = 32;  // along K, in one instruction
constexpr u32 kMaxColumns = 256;
constexpr u32 kChunk = SharedMemory::kChunk;

constexpr u32 kMaxRegisters = kMaxColumns / 2;
constexpr u32 kMaxAccumulators = 64;
constexpr u32 kFirstTicket = 0x7fe5'a000;

bool is_integer(Input type) { return type >= Input::s8; }
u32 bytes_of(Input type) { return type == Input::tf32 ? 4 : type <= Input::bf16 ? 2 : 1; }

void accumulate(float& sum, float part) { sum += part; }

/// `.satfinite`
void accumulate(u32& sum, u32 part) {
  const std::int64_t exact =
      std::int64_t{static_cast<std::int32_t>(sum)} + static_cast<std::int32_t>(part);
  sum = static_cast<u32>(std::clamp<std::int64_t>(exact, INT32_MIN, INT32_MAX));
}

/// One warp's D += A x B. `Number` is float, or for integers u32, which holds an i32.
template <class Number>
struct Matrices {
  Number a[kRows][kDepthBytes];
  Number b[kDepthBytes][kMaxColumns];
  Number d[kRows][kMaxColumns];

  static Number element(Input type, const void* bytes, u32 index) {
    const u8* at = static_cast<const u8*>(bytes) + index * bytes_of(type);
    if constexpr (std::is_same_v<Number, u32>) {
      return type == Input::s8 ? static_cast<signed char>(*at) : *at;
    } else {
      u32 bits = at[0];
      if (bytes_of(type) >= 2) bits |= at[1] << 8;
      if (bytes_of(type) == 4) bits |= at[2] << 16 | at[3] << 24;
      return decode(type, bits);
    }
  }

  void set_a_fragment(Input type, u32 lane, const u32* words) {
    const u32 per_word = 4 / bytes_of(type);
    for (u32 word = 0; word < 4; ++word) {
      for (u32 i = 0; i < per_word; ++i) {
        a[lane / 4 + 8 * (word % 2)][(lane % 4 + 4 * (word / 2)) * per_word + i] =
            element(type, &words[word], i);
      }
    }
  }

  void set_b_fragment(Input type, u32 lane, const u32* words) {
    const u32 per_word = 4 / bytes_of(type);
    for (u32 word = 0; word < 2; ++word) {
      for (u32 i = 0; i < per_word; ++i) {
        b[(lane % 4 + 4 * word) * per_word + i][lane / 4] = element(type, &words[word], i);
      }
    }
  }

  Number& d_register(u32 lane, u32 i) {
    return d[lane / 4 + 8 * (i / 2 % 2)][8 * (i / 4) + 2 * (lane % 4) + i % 2];
  }

  void multiply(u32 columns, u32 depth) {
    for (u32 row = 0; row < kRows; ++row) {
      for (u32 first = 0; first < columns; first += 8) {
        Number sums[8] = {};
        for (u32 k = 0; k < depth; ++k) {
          for (u32 i = 0; i < 8; ++i) sums[i] += a[row][k] * b[k][first + i];
        }
        for (u32 i = 0; i < 8; ++i) accumulate(d[row][first + i], sums[i]);
      }
    }
    ++work_done;
  }
};

template <class Use>
void with_matrices(Input type, Use use) {
  static Matrices<float> floats;
  static Matrices<u32> integers;
  is_integer(type) ? use(integers) : use(floats);
}

template <class Number>
void assign_bits(Number& number, u32 bits) {
  number = std::bit_cast<Number>(bits);
}

/// A matrix in shared memory, as a descriptor gives it.
struct SharedOperand {
  SharedOperand(u64 descriptor, Input type, bool mn_major)
      : start((descriptor & 0x3fff) << 4),
        leading((descriptor >> 16 & 0x3fff) << 4),
        stride((descriptor >> 32 & 0x3fff) << 4),
        width(descriptor >> 62 == 0 ? kChunk : 256 >> (descriptor >> 62)),
        per_chunk(kChunk / bytes_of(type)),
        mn_major(mn_major) {
    constexpr u64 kModelledBits = 0xc000'3fff'3fff'3fff;
    if ((descriptor & ~kModelledBits) != 0) {
      fault(text("the descriptor %#llx has a base offset or reserved bits set", descriptor));
    }
    if (mn_major && bytes_of(type) != 2) fault("only 16-bit operands of WGMMA can be MN-major");
  }

  /// Of the chunk that starts with this element: the manual's canonical layouts.
  [[nodiscard]] u32 address(u32 mn, u32 k) const {
    u32 offset = 0;
    if (!mn_major) {
      offset =
          mn % 8 * width + mn / 8 * stride + k / per_chunk * (width == kChunk ? leading : kChunk);
    } else if (width == kChunk) {
      offset = mn / per_chunk * stride + k % 8 * kChunk + k / 8 * leading;
    } else {
      const u32 byte = mn / per_chunk * kChunk;
      offset = byte % width + byte / width * leading + k % 8 * width + k / 8 * stride;
    }
    return swizzled(start + offset, width);
  }

  /// Calls `set(mn - first, k, bytes, index)` for each element, and adds its chunks to `chunks`.
  template <class Set>
  void read(u32 first, u32 count, std::vector<u32>& chunks, Set set) const {
    for (u32 mn = 0; mn < count; mn += mn_major ? per_chunk : 1) {
      for (u32 k = 0; k < 2 * per_chunk; k += mn_major ? 1 : per_chunk) {
        chunks.push_back(address(first + mn, k));
        const u8* bytes = running->block->shared.begin_async_read(
            "a WGMMA read", running->warp->index, chunks.back());
        for (u32 i = 0; i < per_chunk; ++i)
          set(mn_major ? mn + i : mn, mn_major ? k : k + i, bytes, i);
      }
    }
  }

  u32 start, leading, stride;
  u32 width;  // of the swizzle, or one chunk without
  u32 per_chunk;
  bool mn_major;
};

u32 ticket(u32 accumulator, u32 index) {
  return kFirstTicket + accumulator * kMaxRegisters + index;
}

/// The accumulator that `word` is a ticket for, or null.
Products::Accumulator* issuer(Products& products, u32 word) {
  const u32 slot = (word - kFirstTicket) / kMaxRegisters;
  if (slot >= products.accumulators.size()) return nullptr;
  Products::Accumulator& accumulator = products.accumulators[slot];
  return word % kMaxRegisters < accumulator.registers ? &accumulator : nullptr;
}

u32 redeem(const Products::Accumulator& accumulator, u32 lane, u32 word) {
  return accumulator.values[lane * accumulator.registers + word % kMaxRegisters];
}

/// A chain of WGMMAs keeps its accumulator; anything else takes the oldest one that is free.
u32 choose_accumulator(Products& products, u32 first_word, u32 registers) {
  if (const auto* chained = issuer(products, first_word); chained && chained->in_flight) {
    if (chained->registers != registers || first_word % kMaxRegisters != 0) {
      fault("WGMMAs of different shapes share registers with no wait between them");
    }
    return chained - products.accumulators.data();
  }
  for (u32 tries = 0; tries < kMaxAccumulators; ++tries) {
    const u32 slot = products.accumulators_made++ % kMaxAccumulators;
    if (slot == products.accumulators.size()) products.accumulators.emplace_back();
    if (!products.accumulators[slot].in_flight) return slot;
  }
  fault("more accumulators are in flight than a thread has registers");
}

u64 fingerprint(const Wgmma& operands) {
  return (operands.a_descriptor * 31 + operands.b_descriptor) * 31 + operands.n;
}

template <class Number, class Lanes>
void start_product(Matrices<Number>& m, Lanes lane) {
  Warp& warp = *running->warp;
  Products& products = warp.products;
  const Wgmma& op = lane(0);
  const u32 registers = op.n / 2;
  if (!products.fenced) fault("the first WGMMA needs a wgmma.fence before it");
  products.history = products.history * 1'000'003 + fingerprint(op);

  Products::Product product{products.groups, {}};
  if (op.a_words == nullptr) {
    SharedOperand(op.a_descriptor, op.a_type, op.transpose_a)
        .read(warp.index % 4 * kRows, kRows, product.chunks,
              [&](u32 row, u32 k, const u8* bytes, u32 i) {
                m.a[row][k] = m.element(op.a_type, bytes, i);
              });
  }
  SharedOperand(op.b_descriptor, op.b_type, op.transpose_b)
      .read(0, op.n, product.chunks, [&](u32 column, u32 k, const u8* bytes, u32 i) {
        m.b[k][column] = m.element(op.b_type, bytes, i);
      });
  products.in_flight.push_back(std::move(product));

  for (u32 l = 0; l < kLanes; ++l) {
    if (fingerprint(lane(l)) != fingerprint(op)) fault("lanes give a WGMMA different descriptors");
    if (op.a_words != nullptr) m.set_a_fragment(op.a_type, l, lane(l).a_words);
    for (u32 i = 0; i < registers; ++i) {
      const u32 word = op.adds ? static_cast<u32*>(lane(l).d)[i] : 0;
      const auto* earlier = issuer(products, word);
      assign_bits(m.d_register(l, i), earlier ? redeem(*earlier, l, word) : word);
    }
  }
  m.multiply(op.n, kDepthBytes / bytes_of(op.a_type));

  const u32 slot = choose_accumulator(products, op.adds ? *static_cast<u32*>(op.d) : 0, registers);
  Products::Accumulator& accumulator = products.accumulators[slot];
  accumulator.group = products.groups;
  accumulator.in_flight = true;
  accumulator.registers = registers;
  accumulator.values.resize(kLanes * registers);
  for (u32 l = 0; l < kLanes; ++l) {
    accumulator.homes[l] = static_cast<u32*>(lane(l).d);
    for (u32 i = 0; i < registers; ++i) {
      accumulator.values[l * registers + i] = std::bit_cast<u32>(m.d_register(l, i));
      accumulator.homes[l][i] = ticket(slot, i);
    }
  }
}

}  // namespace

void mma_sync(Input a_type, Input b_type, void* d, const u32* a, const u32* b) {
  struct Operands {
    u32* d;
    const u32 *a, *b;
  } mine{static_cast<u32*>(d), a, b};
  converge("mma.sync", mine, [&](auto lane) {
    with_matrices(a_type, [&](auto& m) {
      for (u32 l = 0; l < kLanes; ++l) {
        m.set_a_fragment(a_type, l, lane(l).a);
        m.set_b_fragment(b_type, l, lane(l).b);
        for (u32 i = 0; i < 4; ++i) assign_bits(m.d_register(l, i), lane(l).d[i]);
      }
      m.multiply(8, kDepthBytes / bytes_of(a_type));
      for (u32 l = 0; l < kLanes; ++l) {
        for (u32 i = 0; i < 4; ++i) lane(l).d[i] = std::bit_cast<u32>(m.d_register(l, i));
      }
    });
  });
}

void wgmma_fence() {
  converge("wgmma.fence", [] { running->warp->products.fenced = true; });
}

void wgmma(const Wgmma& operands) {
  converge("wgmma.mma_async", operands, [&](auto lane) {
    with_matrices(operands.a_type, [&](auto& m) { start_product(m, lane); });
  });
}

void wgmma_commit() {
  converge("wgmma.commit_group", [] { ++running->warp->products.groups; });
}

void wgmma_wait(u32 pending_groups) {
  converge("wgmma.wait_group", [&] {
    Products& products = running->warp->products;
    const auto covered = [&](u32 group) { return group + pending_groups < products.groups; };
    std::erase_if(products.in_flight, [&](const Products::Product& product) {
      if (!covered(product.group)) return false;
      for (const u32 chunk : product.chunks) {
        running->block->shared.end_async_read(running->warp->index, chunk);
      }
      return true;
    });
    for (u32 slot = 0; slot < products.accumulators.size(); ++slot) {
      Products::Accumulator& accumulator = products.accumulators[slot];
      if (!accumulator.in_flight || !covered(accumulator.group)) continue;
      accumulator.in_flight = false;
      for (u32 lane = 0; lane < kLanes; ++lane) {
        for (u32 i = 0; i < accumulator.registers; ++i) {
          u32& word = accumulator.homes[lane][i];
          if (word == ticket(slot, i)) word = redeem(accumulator, lane, word);
        }
      }
    }
  });
}

void pin(void* register_) {
  u32& word = *static_cast<u32*>(register_);
  const auto* accumulator = issuer(running->warp->products, word);
  if (accumulator && !accumulator->in_flight) word = redeem(*accumulator, running->lane(), word);
}

void finish_products(Block& block) {
  for (const Warp& warp : block.warps) {
    if (!warp.products.in_flight.empty()) {
      fault(text("warp %u ended with a WGMMA in flight", warp.index));
    }
    const u32 first = warp.index / 4 * 4;
    const bool whole_group = first + 4 <= block.warps.size();
    if (warp.products.history != (whole_group ? block.warps[first].products.history : 0)) {
      fault(text("warps %u to %u did not all run the same WGMMAs", first, first + 3));
    }
  }
}

}  // namespace host_gpu
