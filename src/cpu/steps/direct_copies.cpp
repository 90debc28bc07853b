#include "cpu/steps/direct_copies.h"

#include <algorithm>
#include <cstring>
#include <optional>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "cpu/steps/array_access.h"
#include "cpu/steps/strided_copy.h"
#include "passes/flow.h"

namespace tilewire::cpu {
namespace {

constexpr std::int64_t kLeastTileBytes = 1024;
/// An array this large will not stay in the caches, so reading its lines before writing them only
/// halves the speed.
constexpr std::int64_t kLeastStreamedBytes = 32 << 20;
constexpr std::size_t kLineBytes = 64;

/// Past the caches. `finish_streaming` must follow.
void stream(std::byte* to, const std::byte* from, std::size_t bytes) {
#ifdef __SSE2__
  const std::size_t head = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLineBytes);
  const std::size_t end = bytes - (bytes - head) % kLineBytes;
  std::memcpy(to, from, head);
  constexpr std::size_t kPageBytes =
      4096;  // The processor's own prefetching stops at a page's end.
  for (std::size_t line = head; line < end; line += kLineBytes) {
    __builtin_prefetch(from + std::min(line + kPageBytes, end));
    for (std::size_t at = line; at < line + kLineBytes; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  std::memcpy(to + end, from + end, bytes - end);
#else
  std::memcpy(to, from, bytes);
#endif
}

/// No release orders such stores.
void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

/// A tile that lies wholly inside an array of this process.
struct Box {
  const ArrayView* array;
  std::byte* first;
  std::byte* lowest;
  std::byte* highest;  // the last byte
  std::int64_t array_bytes;
};

class DirectCopy {
 public:
  DirectCopy(const ir::Op& load, const ir::Op& store)
      : shape_(load.result()->type.shape),
        width_(byte_width(load.result()->type.dtype)),
        from_index_width_(byte_width(load.operands[0]->type.index_dtype)),
        to_index_width_(byte_width(store.operands[0]->type.index_dtype)) {}

  Outcome operator()(Block& block, const Slot* slots) const {
    if (!block.launch->monitors.empty()) return Outcome::next;
    const std::optional<Box> from = box_at(block, slots, from_index_width_);
    const std::optional<Box> to = box_at(block, slots + 1 + shape_.size(), to_index_width_);
    if (!from || !to || (from->lowest <= to->highest && to->lowest <= from->highest))
      return Outcome::next;
    StridedCopy copy(width_);
    for (std::size_t k = 0; k < shape_.size(); ++k)
      copy.add_axis(shape_[k], to->array->axes()[k].stride, from->array->axes()[k].stride);
    if (to->array_bytes >= kLeastStreamedBytes && copy.run_bytes() >= kLeastTileBytes) {
      copy.for_each_run(to->first, from->first, stream);
      finish_streaming();
    } else {
      copy.run(to->first, from->first);
    }
    return Outcome::jump;
  }

 private:
  std::optional<Box> box_at(const Block& block, const Slot* slots, int index_width) const {
    const auto& array = block.get<ArrayView>(slots[0]);
    if (remote_memory_of(block, array) != nullptr) return std::nullopt;
    Box box{&array, array.data, array.data, array.data + width_ - 1, width_};
    for (std::size_t k = 0; k < shape_.size(); ++k) {
      const auto [extent, stride] = array.axes()[k];
      const std::int64_t start = block.integer(slots[1 + k], index_width);
      if (start < 0 || start > extent - shape_[k]) return std::nullopt;
      const std::int64_t near = start * stride * width_;
      const std::int64_t far = (start + shape_[k] - 1) * stride * width_;
      box.first += near;
      box.lowest += std::min(near, far);
      box.highest += std::max(near, far);
      box.array_bytes = std::max(box.array_bytes, extent * std::abs(stride) * width_);
    }
    return box;
  }

  ir::Shape shape_;
  int width_;
  int from_index_width_;
  int to_index_width_;
};

bool is_weak(const ir::Op& access) { return !access.attrs.flag(ir::Attr::order); }

}  // namespace

std::unordered_set<const ir::Op*> find_copying_loads(const ir::Kernel& kernel) {
  const passes::Uses uses = passes::find_uses(*kernel.body);
  std::unordered_set<const ir::Op*> loads;
  ir::walk(*kernel.body, [&](const ir::Op& store) {
    const ir::Op* load = store.code == ir::OpCode::store ? store.operands.back()->op : nullptr;
    if (load == nullptr || load->code != ir::OpCode::load || load->parent != store.parent) return;
    const ir::Type& tile = load->result()->type;
    if (is_weak(*load) && is_weak(store) && uses.at(load->result()).size() == 1 &&
        tile.size() * byte_width(tile.dtype) >= kLeastTileBytes &&
        std::all_of(std::next(load->position), store.position,
                    [](const auto& between) { return between->has(ir::kPure); })) {
      loads.insert(load);
    }
  });
  return loads;
}

Step direct_copy_step(const ir::Op& load, const ir::Op& store) { return DirectCopy(load, store); }

}  // namespace tilewire::cpu
