#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/emit/emitter.h"

// The TMA copies into and out of shared memory, and their tensor maps.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// The threads of a role that rewrite its tensor maps.
std::string map_writers(const Emitter& out) {
  return out.kernel.hints.maps_in_shared ? "thread < 32" : "thread == 0";
}

class BoxCopy {
 public:
  BoxCopy(Emitter& out, const Op& op)
      : out_(out),
        code_(out.code),
        op_(op),
        array_(op.operands[0]),
        buffer_(op.operands[1 + array_->type.rank]),
        stores_(op.code == OpCode::tma_store),
        bytes_(stores_ ? buffer_->op->attrs.get<int>(Attr::bytes) : tile_bytes(buffer_->type)),
        boxes_(buffer_->type, op.attrs.get(Attr::axis), bytes_),
        axes_{op.attrs.get<std::size_t>(Attr::axis)} {
    for (std::size_t axis = boxes_.box.size(); axis-- > 0;) {
      if (axis != axes_[0]) axes_.push_back(axis);
    }
  }

  void load() {
    code_.open("");
    choose_map();
    code_.open("if (thread == 0)");
    int box = 0;
    for_each_box([&](const std::string& at, const std::string& address) {
      code_.line("{}{}, map, {{{}}}, {}.filling());", load_call(box++), address, at,
                 out_.at(op_.operands[2 + array_->type.rank]));
    });
    code_.close();
    code_.close();
  }

  void store() {
    // A store to a negative coordinate is a fault, not clipped.
    const std::string from_zero = format("({}) >= 0", join(axes_, " | ", [&](std::size_t axis) {
                                           return out_.at(op_.operands[1 + axis]);
                                         }));
    const bool may_straddle = out_.alignment.off_grid_axes(op_, buffer_->type.shape) != 0;
    const std::string allowed = both(may_straddle ? "true" : from_zero, out_.may_write(array_));
    // TMA writes the whole 16 bytes in which a row ends, even past the array's extent.
    code_.open_if(both(format("{}.shape[{}] % {} == 0", out_.at(array_), axes_[0],
                              16 / byte_width(array_->type.dtype)),
                       may_straddle ? from_zero : "true"));
    choose_map();
    code_.open_if(both("thread == 0", allowed));
    // The threads may have stored the tile before this one.
    if (op_.attrs.flag(Attr::proxy_fence) || may_straddle) code_.line("fence_async_global();");
    for_each_box([&](const std::string& at, const std::string& address) {
      code_.line("{}(map, {{{}}}, {});", adds() ? "tma_add" : "tma_store", at, address);
    });
    code_.close();
    code_.otherwise();
    store_by_threads(allowed);
    code_.close();
    code_.line("if (thread == 0) commit_stores();");
  }

 private:
  [[nodiscard]] bool adds() const { return op_.attrs.flag(Attr::adds); }

  /// Such a load is made while the previous kernel runs, whose data it should leave in L2.
  [[nodiscard]] bool runs_ahead() const {
    const auto waits = [](const Op* role) {
      return contains(role->region(), OpCode::await_previous_grid);
    };
    return !waits(out_.role) && waits(roles_of(out_.kernel)[0]);
  }

  /// A call, up to the arguments that all loads have.
  [[nodiscard]] std::string load_call(int box) const {
    if (!op_.attrs.flag(Attr::load_bit)) return runs_ahead() ? "tma_load<true>(" : "tma_load(";
    const Value* common = op_.operands.back();
    return format("{}.load(({} & {}) != 0, {}, ", out_.at(common->op->operands[0]), out_.at(common),
                  op_.attrs.get(Attr::load_bit), box);
  }

  /// Declares `map`, for the leader.
  void choose_map() {
    const bool switched = !is_parameter(array_);
    using enum Interface::Map::Elements;
    const bool rounds = buffer_->type.dtype != array_->type.dtype;
    const Interface::Map map{*out_.origins.of(array_).parameters.begin(),
                             axes_,
                             boxes_.box,
                             stores_,
                             switched,
                             rounds                                   ? rounded
                             : adds() && is_float(array_->type.dtype) ? floats
                                                                      : bits};
    auto& maps = out_.interface.maps;
    const auto number = std::ranges::find(maps, map) - maps.begin();
    if (number == std::ssize(maps)) maps.push_back(map);
    code_.line("const TensorMap* map = &map{};", number);
    if (!switched) return;
    code_.line("if ({}) map = {}.select<{}>(map, {});", map_writers(out_),
               out_.at(op_.operands[array_->type.rank + (stores_ ? 2 : 3)]), join(axes_),
               out_.at(array_));
  }

  /// The coordinate along `axis` of the element at `offset` in the tile.
  [[nodiscard]] std::string coordinate(std::size_t axis, const std::string& offset) const {
    const std::string origin = out_.at(op_.operands[1 + axis]);
    return offset == "0" ? origin : format("op::add({}, static_cast<i32>({}))", origin, offset);
  }

  template <class Print>
  void for_each_box(Print print) const {
    const int count = bytes_ / boxes_.box_bytes;
    for (int box = 0; box < count; ++box) {
      const std::uint32_t first =
          evaluate(boxes_.starts, op_.attrs.get<int>(Attr::part) * count + box);
      const std::string at = join(axes_, ", ", [&](std::size_t axis) {
        return coordinate(
            axis, std::to_string(evaluate(coordinate_map(buffer_->type.shape, axis), first)));
      });
      print(at, format("{} + {}", out_.at(buffer_), box * boxes_.box_bytes));
    }
  }

  /// Only padded views and tiles that start before their array come here, so it is kept short:
  /// unrolled, it would slow every compile.
  void store_by_threads(const std::string& allowed) {
    const int width = byte_width(array_->type.dtype);
    LinearMap elements;  // from a place in the buffer
    for (const std::uint32_t place : identity_map(log2_of(buffer_->type.size())))
      elements.push_back(preimage(buffer_->type.offsets, place * width).value_or(0));
    std::vector<std::string> at;
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      at.push_back(coordinate(
          axis, applied(compose(coordinate_map(buffer_->type.shape, axis), elements), "place")));
    }
    code_.open("ROLLED for (u32 i = thread; i < {} && {}; i += {})", bytes_ / width, allowed,
               out_.role_threads());
    code_.line("const u32 place = {} + i;", op_.attrs.get(Attr::part) * bytes_ / width);
    const std::string target = format("{}.address({})", out_.at(array_), join(at));
    const std::string value = format("load_shared<{0}>({1} + {0} * i)", width, out_.at(buffer_));
    if (adds()) out_.include("atomic.cuh");
    code_.line("if ({}.contains({})) {};", out_.at(array_), join(at),
               adds()
                   ? format("atomic_add<Order::relaxed, Scope::device>({}, element_of<{}>({}, 0))",
                            target, type_name(array_->type.dtype), value)
                   : format("store_global({}, {})", target, value));
    code_.close();
    out_.sync_role();
  }

  Emitter& out_;
  Code& code_;
  const Op& op_;
  const Value* array_;
  const Value* buffer_;
  bool stores_;
  int bytes_;  // of the part that moves
  Boxes boxes_;
  std::vector<std::size_t> axes_;  // innermost first
};

void declare_switch(Emitter& out, const Op& op) {
  out.include("pipeline/map_switch.cuh");
  out.alias(op.result(), out.fresh("maps"));
  out.code.line("const MapSwitch<{}> {}({}, map_slots, {});", out.kernel.hints.maps_in_shared,
                out.at(op.result()), out.at(op.operands[0]), out.interface.map_switches++);
  out.code.line("if ({}) {}.reset();", map_writers(out), out.at(op.result()));
}

void common_loads(Emitter& out, const Op& op) {
  std::string words = format("{}.producer_acquire(false) - shared_base() + {}",
                             out.at(op.operands[1]), op.attrs.get(Attr::tag));
  for (std::size_t i = 2; i < op.operands.size(); ++i)
    words += format(", to_word({})", out.at(op.operands[i]));
  out.define(op.result(),
             format("thread == 0 ? {}.common_loads<{}>({{{}}}) : 0", out.at(op.operands[0]),
                    join(op.attrs.integers(Attr::deciding_words)), words));
}

void declare_cluster_peer(Emitter& out, const Op& op) {
  out.include("pipeline/cluster_peer.cuh");
  out.alias(op.result(), out.fresh("peer"));
  out.code.line("ClusterPeer<{}> {}(shared_base() + {});", (op.attrs.get(Attr::bytes) - 16) / 8,
                out.at(op.result()), op.attrs.get(Attr::offset));
}

void declare_copier(Emitter& out, const Op& op) {
  out.include("pipeline/tile_copy.cuh");
  out.alias(op.result(), out.fresh("copier"));
  out.code.line("TileCopier {}(shared_base() + {});", out.at(op.result()),
                op.attrs.get(Attr::offset));
}

void declare_dma(Emitter& out, const Op& op) {
  out.include("pipeline/dma.cuh");
  out.alias(op.result(), out.fresh("dma"));
  out.code.line("Dma<{}> {}(shared_base() + {}, shared_base() + {});", op.attrs.get(Attr::bytes),
                out.at(op.result()), op.attrs.get(Attr::barriers), op.attrs.get(Attr::offset));
}

void bulk_copy(Emitter& out, const Op& op) {
  const Value* buffer = op.operands[op.operands.size() - 2];
  const auto rank = std::ssize(buffer->type.shape);
  const auto place = [&](auto array) {
    return format("TilePlace<{}, {}, {}>({}, {{{}}})", type_name(buffer->type.dtype),
                  op.attrs.get(Attr::axis), join(buffer->type.shape), out.at(*array),
                  out.list({array + 1, array + 1 + rank}));
  };
  out.define(op.result(),
             format("{}.copy<Group<{}, {}>, {}>({}, {}, {}, {})", out.at(op.operands.back()),
                    out.role_threads(), out.barrier_id(), buffer->op->attrs.get(Attr::bytes),
                    out.at(buffer), place(op.operands.begin()),
                    place(op.operands.begin() + 1 + rank), out.may_write(op.operands[0])));
}

void copy_array(Emitter& out, const Op& op) {
  const std::string all = out.through_multicast(op.operands[0]);
  out.code.line("if (all_lanes({})) {}.copy({}, {});", out.may_write(op.operands[0]),
                out.at(op.operands.back()),
                all.empty() ? "Displacements{}" : all + "displacements()",
                out.list({op.operands.begin(), op.operands.end() - 1}));
}

}  // namespace

bool emit_tma(Emitter& out, const Op& op) {
  switch (op.code) {
    case OpCode::tma_load: BoxCopy(out, op).load(); break;
    case OpCode::tma_store: BoxCopy(out, op).store(); break;
    case OpCode::map_switch: declare_switch(out, op); break;
    case OpCode::copier: declare_copier(out, op); break;
    case OpCode::bulk_copy: bulk_copy(out, op); break;
    case OpCode::dma: declare_dma(out, op); break;
    case OpCode::copy_array: copy_array(out, op); break;
    case OpCode::cluster_peer: declare_cluster_peer(out, op); break;
    case OpCode::common_loads: common_loads(out, op); break;
    case OpCode::await_cluster_peer:
      out.code.line("if ({} != 0) {}.await_stage();", out.at(op.operands[1]),
                    out.at(op.operands[0]));
      break;
    case OpCode::sync_cluster_peer:
      out.code.line("if (thread == 0) {}.begin_block({}, blocks.count());", out.at(op.operands[0]),
                    out.at(op.operands[1]));
      break;
    case OpCode::store_wait:
      out.code.line("if (thread == 0) {}();",
                    op.attrs.flag(Attr::source_only)
                        ? format("await_store_sources<{}>", op.attrs.get(Attr::pending))
                        : "await_stores");
      break;
    default: return false;
  }
  out.include("ptx/pipeline.cuh");
  return true;
}

}  // namespace tilewire::cuda
