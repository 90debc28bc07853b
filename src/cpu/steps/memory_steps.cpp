#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "cpu/steps/array_access.h"
#include "cpu/steps/steps.h"
#include "support/for_width.h"

// Every access is checked, whatever the kernel promised: that costs little beside the copy, and a
// wrong promise must not take the process down.
namespace tilewire::cpu {
namespace {

using ir::Attr;
using ir::OpCode;

double padding_value(ir::Padding padding) {
  switch (padding) {
    case ir::Padding::neg_zero: return -0.0;
    case ir::Padding::nan: return std::numeric_limits<double>::quiet_NaN();
    case ir::Padding::pos_inf: return std::numeric_limits<double>::infinity();
    case ir::Padding::neg_inf: return -std::numeric_limits<double>::infinity();
    default: return 0;
  }
}

void require_alignment(const Block& block, const ArrayView& array, int width) {
  if (reinterpret_cast<std::uintptr_t>(array.data) % width == 0) return;
  throw Error(ErrorKind::argument_value, "an atomic access needs aligned elements, and those of '" +
                                             block.name_of(array.parameter) + "' are not");
}

using Runs = std::vector<sync::RemoteMemory::Run>;

void append(Runs& runs, sync::RemoteMemory::Run run) {
  if (!runs.empty()) {
    sync::RemoteMemory::Run& last = runs.back();
    if (last.remote + last.bytes == run.remote && last.local + last.bytes == run.local) {
      last.bytes += run.bytes;
      return;
    }
  }
  runs.push_back(run);
}

/// Reads or sets each element of `runs` whole.
void update_each(sync::RemoteMemory& memory, int pe, sync::Atomic operation, DType dtype,
                 const Runs& runs) {
  const std::size_t width = byte_width(dtype);
  std::vector<sync::AtomicAccess> accesses;
  for (const auto& run : runs) {
    for (std::size_t at = 0; at < run.bytes; at += width) {
      accesses.push_back({run.remote + at});
      if (operation == sync::Atomic::set)
        std::memcpy(&accesses.back().operand, run.local + at, width);
    }
  }
  memory.update(pe, operation, dtype, accesses);
  if (operation == sync::Atomic::set) return;
  const sync::AtomicAccess* access = accesses.data();
  for (const auto& run : runs) {
    for (std::size_t at = 0; at < run.bytes; at += width) {
      std::memcpy(run.local + at, &access++->operand, width);
    }
  }
}

/// A load or a store: a copy between a tile and the part of its box that lies inside an array.
class BoxAccess {
 public:
  BoxAccess(const ir::Op& op, const ir::Type& tile)
      : shape_(tile.shape),
        size_(tile.size()),
        dtype_(tile.dtype),
        width_(byte_width(tile.dtype)),
        index_width_(byte_width(op.operands[0]->type.index_dtype)),
        ordered_(op.attrs.get<ir::Order>(Attr::order) != ir::Order::weak) {}

  /// `slots` starts with the array.
  void load(Block& block, Slot tile, const Slot* slots, std::uint64_t padding) const {
    StridedCopy copy(width_);
    const Overlap overlap = find_overlap<true>(block, slots, copy);
    if (overlap.count < size_) {
      block.set_integer(tile, width_, static_cast<std::int64_t>(padding));
      fill_elements(block.at(tile), block.at(tile), width_, size_);
    }
    if (overlap.count == 0) return;
    const auto& array = block.get<ArrayView>(slots[0]);
    std::byte* target = block.at(tile) + overlap.tile_offset;
    if (ordered_) require_alignment(block, array, width_);
    if (sync::RemoteMemory* remote = remote_memory_of(block, array)) {
      Runs runs;
      copy.for_each_run(target, overlap.first, [&](std::byte* to, std::byte* from, std::size_t n) {
        append(runs, {from, to, n});
      });
      if (ordered_) return update_each(*remote, array.pe, sync::Atomic::read, dtype_, runs);
      return remote->get(array.pe, runs);
    }
    if (!ordered_) return copy.run(target, overlap.first);
    copy.run_atomically(target, overlap.first);
  }

  void store(Block& block, const Slot* slots) const {
    StridedCopy copy(width_);
    const Overlap overlap = find_overlap<false>(block, slots, copy);
    if (overlap.count == 0) return;
    const auto& array = block.get<ArrayView>(slots[0]);
    std::byte* source = block.at(slots[1 + shape_.size()]) + overlap.tile_offset;
    if (ordered_) {
      require_alignment(block, array, width_);
      complete_remote_writes(block);
    }
    if (sync::RemoteMemory* remote = remote_memory_of(block, array)) {
      Runs runs;
      copy.for_each_run(overlap.first, source, [&](std::byte* to, std::byte* from, std::size_t n) {
        append(runs, {to, from, n});
      });
      if (ordered_) return update_each(*remote, array.pe, sync::Atomic::set, dtype_, runs);
      return remote->put(array.pe, runs);
    }
    if (!ordered_) return copy.run(overlap.first, source);
    copy.run_atomically(overlap.first, source);
    wake_owner(block, array);
  }

  [[nodiscard]] std::size_t bytes() const { return size_ * width_; }

 private:
  struct Overlap {
    std::int64_t count;
    std::byte* first;
    std::int64_t tile_offset;  // in bytes
  };

  template <bool kToTile>
  Overlap find_overlap(const Block& block, const Slot* slots, StridedCopy& copy) const {
    const auto& array = block.get<ArrayView>(slots[0]);
    Overlap overlap{1, array.data, 0};
    std::int64_t tile_stride = size_;
    for (std::size_t k = 0; k < shape_.size(); ++k) {
      const auto [extent, stride] = array.axes()[k];
      const std::int64_t start = block.integer(slots[1 + k], index_width_);
      if (start >= extent || start <= -shape_[k]) return {};
      const std::int64_t first = std::max<std::int64_t>(start, 0);
      const std::int64_t count = std::min(shape_[k] - (first - start), extent - first);
      if (count == 0) return {};
      tile_stride >>= std::countr_zero(static_cast<std::uint64_t>(shape_[k]));
      overlap.count *= count;
      overlap.first += first * stride * width_;
      overlap.tile_offset += (first - start) * tile_stride * width_;
      copy.add_axis(count, kToTile ? tile_stride : stride, kToTile ? stride : tile_stride);
    }
    return overlap;
  }

  ir::Shape shape_;
  std::int64_t size_;
  DType dtype_;
  int width_;
  int index_width_;
  bool ordered_;
};

/// The elements that coordinates and a mask name.
struct IndexedAccess {
  int rank;
  std::int64_t count;

  /// Calls `visit(i, address)` for each active element, in order. `slots` starts with the array.
  template <class T, class Visit>
  void for_each(const Block& block, const Slot* slots, Visit visit) const {
    if (rank == 1) return for_each_of_rank<T, 1>(block, slots, visit);
    if (rank == 2) return for_each_of_rank<T, 2>(block, slots, visit);
    for_each_of_rank<T, ir::kMaxRank>(block, slots, visit);
  }

  /// `kRank` is the rank, so that the axes stay in registers, or else only a bound on it.
  template <class T, int kRank, class Visit>
  void for_each_of_rank(const Block& block, const Slot* slots, Visit visit) const {
    const int axis_count = kRank < ir::kMaxRank ? kRank : rank;
    const auto& array = block.get<ArrayView>(slots[0]);
    struct {
      const std::uint64_t* coordinates;
      std::uint64_t last;  // unsigned, so that a negative coordinate lies beyond it
      std::uint64_t step;
    } axes[kRank];
    for (int k = 0; k < axis_count; ++k) {
      const auto [extent, stride] = array.axes()[k];
      if (extent == 0) return;
      axes[k] = {block.elements<std::uint64_t>(slots[1 + k]),
                 static_cast<std::uint64_t>(extent == ArrayView::kUnbounded ? -1 : extent - 1),
                 stride * sizeof(T)};
    }
    const auto* const mask = block.elements<std::uint8_t>(slots[1 + rank]);
    std::byte* const data = array.data;
    for (std::int64_t i = 0, end = count; i < end; ++i) {
      bool active = mask[i] != 0;
      std::uint64_t offset = 0;
      for (int k = 0; k < axis_count; ++k) {
        active &= axes[k].coordinates[i] <= axes[k].last;
        offset += axes[k].coordinates[i] * axes[k].step;
      }
      if (active) visit(i, data + static_cast<std::int64_t>(offset));
    }
  }

  /// Pairs each active element with its place in `tile`.
  template <class T>
  [[nodiscard]] Runs runs(const Block& block, const Slot* slots, Slot tile) const {
    Runs found;
    for_each<T>(block, slots, [&](std::int64_t i, std::byte* address) {
      append(found, {address, block.at(tile) + i * sizeof(T), sizeof(T)});
    });
    return found;
  }

  /// The slot of the first operand after the mask.
  [[nodiscard]] Slot payload(const Slot* slots, int i = 0) const { return slots[2 + rank + i]; }
};

template <class T>
Step gather_step(IndexedAccess access) {
  return [access](Block& block, const Slot* slots) {
    T* out = block.elements<T>(slots[0]);
    std::memcpy(out, block.at(access.payload(slots + 1)), access.count * sizeof(T));
    const auto& array = block.get<ArrayView>(slots[1]);
    if (sync::RemoteMemory* remote = remote_memory_of(block, array)) {
      remote->get(array.pe, access.runs<T>(block, slots + 1, slots[0]));
      return Outcome::next;
    }
    access.for_each<T>(block, slots + 1, [out](std::int64_t i, const std::byte* address) {
      std::memcpy(out + i, address, sizeof(T));
    });
    return Outcome::next;
  };
}

template <class T>
Step scatter_step(IndexedAccess access) {
  return [access](Block& block, const Slot* slots) {
    const auto& array = block.get<ArrayView>(slots[0]);
    if (sync::RemoteMemory* remote = remote_memory_of(block, array)) {
      remote->put(array.pe, access.runs<T>(block, slots, access.payload(slots)));
      return Outcome::next;
    }
    const T* values = block.elements<T>(access.payload(slots));
    access.for_each<T>(block, slots, [values](std::int64_t i, std::byte* address) {
      std::memcpy(address, values + i, sizeof(T));
    });
    return Outcome::next;
  };
}

/// Every order and scope gets the strongest, sequential consistency, among PEs that share memory.
template <class T>
Step atomic_step(const ir::Op& op, IndexedAccess access, bool polls) {
  const bool swaps = op.code == OpCode::atomic_cas;
  const sync::Atomic operation =
      swaps ? sync::Atomic::swap_if : sync::atomic_of(op.attrs.get<ir::Combine>(Attr::combine));
  return [access, polls, swaps, operation, dtype = op.operands[0]->type.dtype,
          releases = op.attrs.get<ir::Order>(Attr::order) != ir::Order::relaxed](
             Block& block, const Slot* slots) {
    const auto& array = block.get<ArrayView>(slots[1]);
    require_alignment(block, array, sizeof(T));
    const T* first = block.elements<T>(access.payload(slots + 1));
    const T* second = swaps ? block.elements<T>(access.payload(slots + 1, 1)) : first;
    std::vector<sync::AtomicAccess> accesses;
    accesses.reserve(access.count);
    access.for_each<T>(block, slots + 1, [&](std::int64_t i, std::byte* address) {
      accesses.push_back({address, first[i], second[i]});
    });
    if (releases) complete_remote_writes(block);
    update(block, array, operation, dtype, accesses);

    T* old = block.elements<T>(slots[0]);
    std::memcpy(old, first, access.count * sizeof(T));
    const sync::AtomicAccess* done = accesses.data();
    access.for_each<T>(block, slots + 1, [&](std::int64_t i, std::byte* /*address*/) {
      old[i] = static_cast<T>(done++->operand);
    });
    if (polls) block.observe(slots[0], access.count * sizeof(T));
    return Outcome::next;
  };
}

}  // namespace

Step load_step(const ir::Op& op, bool polls) {
  const ir::Type& tile = op.result()->type;
  const double value = padding_value(op.attrs.get<ir::Padding>(Attr::padding));
  const std::uint64_t padding = is_float(tile.dtype) ? encode_float(value, tile.dtype) : 0;
  return [access = BoxAccess(op, tile), padding, polls](Block& block, const Slot* slots) {
    access.load(block, slots[0], slots + 1, padding);
    if (polls) block.observe(slots[0], access.bytes());
    return Outcome::next;
  };
}

Step store_step(const ir::Op& op) {
  return [access = BoxAccess(op, op.operands.back()->type)](Block& block, const Slot* slots) {
    access.store(block, slots);
    return Outcome::next;
  };
}

Step indexed_step(const ir::Op& op, bool polls) {
  const ir::Type& array = op.operands[0]->type;
  const IndexedAccess access{array.rank, op.operands.back()->type.size()};
  return for_width(byte_width(array.dtype), [&]<class T>(T) {
    if (op.code == OpCode::gather) return gather_step<T>(access);
    if (op.code == OpCode::scatter) return scatter_step<T>(access);
    return atomic_step<T>(op, access, polls);
  });
}

}  // namespace tilewire::cpu
