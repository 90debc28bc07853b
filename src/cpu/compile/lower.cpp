#include "cpu/compile/lower.h"

#include <algorithm>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "cpu/block.h"
#include "cpu/compile/idle_loops.h"
#include "cpu/compile/read_dependences.h"
#include "cpu/compile/tile_emitter.h"
#include "cpu/monitors/monitor.h"
#include "cpu/steps/direct_copies.h"
#include "passes/origins.h"
#include "passes/usage.h"

namespace tilewire::cpu {
namespace {

using ir::Attr;
using ir::Op;
using ir::OpCode;
using Position = Assembler::Position;
using OwnedValues = std::span<const std::unique_ptr<ir::Value>>;

OpCode operation_of(ir::Combine combine) {
  switch (combine) {
    case ir::Combine::min: return OpCode::min;
    case ir::Combine::max: return OpCode::max;
    case ir::Combine::bit_and: return OpCode::bit_and;
    case ir::Combine::bit_or: return OpCode::bit_or;
    case ir::Combine::bit_xor: return OpCode::bit_xor;
    case ir::Combine::mul: return OpCode::mul;
    default: return OpCode::add;
  }
}

/// The operation of a region that does nothing but combine its two arguments in a way that takes
/// no notice of their order; null for any other region.
const Op* plain_combination(const ir::Region& region) {
  if (region.arguments.size() != 2 || region.ops.size() != 2) return nullptr;
  const Op& op = *region.ops.front();
  constexpr std::array kCommutative{OpCode::add,     OpCode::mul,    OpCode::min,    OpCode::max,
                                    OpCode::bit_and, OpCode::bit_or, OpCode::bit_xor};
  const bool plain = std::ranges::count(kCommutative, op.code) != 0 &&
                     std::ranges::is_permutation(
                         op.operands, ir::Values{region.argument(0), region.argument(1)}) &&
                     region.terminator().operands[0] == op.result() &&
                     op.attrs.get(Attr::rounding) == 0 && !op.attrs.flag(Attr::flush_to_zero);
  return plain ? &op : nullptr;
}

AxisSplit split_at(const ir::Shape& shape, std::int64_t axis) {
  return {ir::element_count({shape.begin(), shape.begin() + axis}), shape[axis],
          ir::element_count({shape.begin() + axis + 1, shape.end()})};
}

/// Arrays and lists pass through branches and loops just as tiles do, as tiles of their bytes.
ir::Type as_tile(const ir::Type& type) {
  if (type.is_tile()) return type;
  const std::size_t bytes = type.is_array() ? ArrayView::bytes(type.rank) : sizeof(ListView);
  return {.dtype = DType::uint8, .shape = {static_cast<std::int64_t>(bytes)}};
}

class Lowering {
 public:
  explicit Lowering(const ir::Kernel& kernel)
      : origins_(kernel),
        dependences_(kernel, origins_),
        copying_loads_(find_copying_loads(kernel)) {}

  Code run(const ir::Kernel& kernel) {
    code_.kernel_name = kernel.name;
    code_.location = kernel.location;
    code_.cooperative = kernel.hints.cooperative;
    const passes::Usage usage = passes::analyse_usage(kernel);
    code_.needs_world = usage.needs_world != nullptr;
    for (const auto& parameter : kernel.body->arguments) {
      const Tile tile = values_[parameter.get()] = fixed(parameter->type);
      code_.parameters.push_back({parameter->type, parameter->name, tile.slot,
                                  usage.parameters[code_.parameters.size()].counts_epoch});
    }
    ir::walk(*kernel.body,
             [this](const Op& op) { used_.insert(op.operands.begin(), op.operands.end()); });
    lower_ops(*kernel.body);
    if (last_arrive_ != nullptr) {
      code_.suspends = true;
      assembler_.set_location(last_arrive_->location);
      assembler_.add(close_barriers_step(), {});
    }
    assembler_.add(constant_step(Outcome::end), {});
    assembler_.finish(code_);
    return std::move(code_);
  }

 private:
  /// Where a kind of terminator puts its operands, and the jumps that wait for their target.
  struct Exit {
    Tiles places;
    std::vector<Position> jumps;
  };

  struct OpenLoop {
    Exit again;
    Exit done;
  };

  Tile fixed(const ir::Type& type) {
    const ir::Type tile = as_tile(type);
    return {assembler_.add_fixed_slot(tile.size() * byte_width(tile.dtype)), tile.dtype,
            tile.shape};
  }

  Tiles allocate(OwnedValues values) {
    Tiles tiles;
    for (const auto& value : values) {
      const ir::Type type = as_tile(value->type);
      tiles.push_back(values_[value.get()] = tiles_.allocate(type.dtype, type.shape));
    }
    return tiles;
  }

  Tiles operands_of(const Op& op, std::size_t first = 0) const {
    Tiles tiles;
    for (const ir::Value* operand : std::span(op.operands).subspan(first))
      tiles.push_back(values_.at(operand));
    return tiles;
  }

  /// All but the terminator.
  void lower_ops(const ir::Region& region) {
    for (const auto& op : region.ops) {
      assembler_.set_location(op->location);
      if (!op->has(ir::kTerminator)) lower_op(*op);
    }
  }

  void lower_op(const Op& op) {
    if (op.has(ir::kWaits)) code_.suspends = true;
    if (op.attrs.flag(ir::Attr::transfers)) code_.has_transfers = true;
    switch (op.code) {
      case OpCode::if_: return lower_branch(op);
      case OpCode::for_:
      case OpCode::loop: return lower_loop(op);
      case OpCode::reduce:
      case OpCode::scan: return lower_reduction(op);
      case OpCode::all_reduce:
      case OpCode::reduce_scatter: return lower_reducing_collective(op);
      case OpCode::pe_broadcast:
      case OpCode::all_gather:
      case OpCode::all_to_all:
        return add_step(op, collective_step(op, nullptr, byte_width(op.result()->type.dtype)));
      case OpCode::arrive: last_arrive_ = &op; [[fallthrough]];
      case OpCode::await_arrivals: return add_step(op, barrier_step(op));
      case OpCode::load:
        if (!copying_loads_.contains(&op)) add_step(op, load_step(op, polls(op)));
        return;
      case OpCode::store:
        if (copying_loads_.contains(op.operands.back()->op)) return lower_copy(op);
        return add_step(op, store_step(op));
      case OpCode::gather:
      case OpCode::scatter:
      case OpCode::atomic:
      case OpCode::atomic_cas: return lower_indexed(op);
      case OpCode::print:
      case OpCode::assert_: return add_step(op, output_step(op));
      // A launch on the CPU ends before the next one starts.
      case OpCode::await_previous_grid:
      case OpCode::launch_next_grid: return;
      case OpCode::test:
        if (watch_) return add_step(op, watched_test_step(op), operands_of(op), 2, watch_);
        break;
      case OpCode::compare:
      case OpCode::bit_and:
      case OpCode::shr: mark_predicate(op); break;
      default: break;
    }
    if (const std::optional<Tile> tile = compute(op)) {
      values_[op.result()] = *tile;
      if (op.code == OpCode::mma) mark(op);
    } else {
      add_step(op, op.has(ir::kNeedsWorld) ? comm_step(op) : array_step(op));
    }
  }

  /// The result of an operation that only computes with tiles.
  std::optional<Tile> compute(const Op& op) {
    if (op.results.empty()) return std::nullopt;
    const ir::Type& type = op.result()->type;
    const Tiles in = operands_of(op);
    const auto shape = [&op](std::size_t i) { return op.operands[i]->type.shape; };
    switch (op.code) {
      case OpCode::constant:
        return tiles_.constant(
            type.dtype, is_float(type.dtype) ? encode_float(op.attrs.real(Attr::value), type.dtype)
                                             : op.attrs.get<std::uint64_t>(Attr::value));
      case OpCode::undefined: return type.is_tile() ? tiles_.constant(type.dtype, 0) : fixed(type);
      case OpCode::iota: return iota(type);
      case OpCode::assume:
      case OpCode::broadcast:
      case OpCode::bitcast: return Tile{in[0].slot, type.dtype, in[0].stored};
      case OpCode::convert:
        return tiles_.convert(in[0], type.dtype, op.attrs.get<ir::Rounding>(Attr::rounding));
      // In the region of a reduction a one-element tile is stored as many lanes, and stays so.
      case OpCode::reshape:
        return type.size() == 1 ? in[0] : tiles_.reshape(in[0], shape(0), type.shape);
      case OpCode::permute:
        return type.size() == 1 ? in[0] : tiles_.permute(in[0], op.attrs.integers(Attr::axes));
      case OpCode::cat: return tiles_.cat(in, shape(0), op.attrs.get(Attr::axis));
      case OpCode::extract: return tiles_.extract(in[0], shape(0), operands_of(op, 1), type.shape);
      case OpCode::insert:
        return tiles_.insert(in[0], shape(0), operands_of(op, 1), in.back(), shape(in.size() - 1));
      case OpCode::repack: return tiles_.repack(in[0], op.operands[0]->type, type);
      case OpCode::mma: return tiles_.mma(in, shape(0), shape(1), type.shape);
      default: break;
    }
    if (!op.has(ir::kElementwise)) return std::nullopt;
    return tiles_.elementwise(op.code, op.attrs, in);
  }

  Tile iota(const ir::Type& type) {
    Tile tile = tiles_.allocate(type.dtype, type.shape);
    assembler_.add(iota_step(type.size()), {tile.slot}, type.size());
    return tile;
  }

  /// A step that takes the result and the operands of `op`, all dense.
  void add_step(const Op& op, Step step) { add_step(op, std::move(step), operands_of(op), 2); }

  void add_step(const Op& op, Step step, const Tiles& operands, std::int64_t element_cost,
                std::optional<Slot> extra = std::nullopt) {
    std::vector<Slot> slots;
    std::int64_t elements = 0;
    for (const Tile& result : allocate(op.results)) {
      slots.push_back(result.slot);
      elements = result.size();
    }
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const ir::Type& type = op.operands[i]->type;
      slots.push_back(type.is_tile() ? tiles_.dense(operands[i], type.shape).slot
                                     : operands[i].slot);
      elements = std::max(elements, type.size());
    }
    if (extra) slots.push_back(*extra);
    assembler_.add(std::move(step), slots, elements * element_cost);
    if (!op.has(ir::kPure) || op.code == OpCode::slice) mark(op);
  }

  /// Lets monitors see the latest instruction as `op`.
  void mark(const Op& op) {
    Site site = Site::of(op);
    site.result_is_used = site.has_result && used_.contains(op.result());
    if (site.is_access()) site.parameters = origins_.of(op.operands[0]).parameters;
    const ReadDependences::Reader reader = dependences_.reader(op);
    site.steers = reader.steers;
    site.contends = dependences_.contends(op);
    site.readers = {reader.number};
    assembler_.mark(std::make_shared<Site>(std::move(site)));
  }

  /// A step that does nothing, so that monitors see what a flag's value is compared with.
  void mark_predicate(const Op& op) {
    const ReadDependences::Predicate* predicate = dependences_.predicate(op);
    if (predicate == nullptr) return;
    using enum ir::Compare;
    constexpr std::array kMirrored{le, lt, ge, gt, eq, ne};
    Site site = Site::of(op);
    site.has_result = false;
    site.readers = predicate->readers;
    if (predicate->side == 1) {
      site.attributes.set({Attr::compare, kMirrored.at(op.attrs.get(Attr::compare))});
    }
    const Tiles sides = operands_of(op);
    assembler_.add(constant_step(Outcome::next),
                   {sides[predicate->side].slot, sides[1 - predicate->side].slot});
    assembler_.mark(std::make_shared<Site>(std::move(site)));
  }

  /// Whether the block may learn from `op` what another block has written.
  bool polls(const Op& op) const {
    const bool is_atomic =
        op.code == OpCode::atomic || op.code == OpCode::atomic_cas || op.code == OpCode::test ||
        (op.code == OpCode::load && op.attrs.get<ir::Order>(Attr::order) != ir::Order::weak);
    return is_atomic && used_.contains(op.result());
  }

  void lower_copy(const Op& store) {
    const Op& load = *store.operands.back()->op;
    std::vector<Slot> slots;
    for (const Op* access : {&load, &store}) {
      for (int i = 0; i <= access->operands[0]->type.rank; ++i)
        slots.push_back(values_.at(access->operands[i]).slot);
    }
    const Position shortcut = assembler_.add(direct_copy_step(load, store), slots);
    assembler_.set_location(load.location);
    add_step(load, load_step(load, false));
    assembler_.set_location(store.location);
    add_step(store, store_step(store));
    assembler_.set_target(shortcut, assembler_.label());
  }

  void lower_indexed(const Op& op) {
    Tiles operands = operands_of(op);
    for (int k = 1; k <= op.operands[0]->type.rank; ++k) {
      if (operands[k].dtype != DType::uint64)
        operands[k] = tiles_.convert(operands[k], DType::int64);
    }
    add_step(op, indexed_step(op, polls(op)), operands, 16);
  }

  void lower_reducing_collective(const Op& op) {
    const ir::Type& given = op.operands[0]->type;
    const ir::Type& type = op.result()->type;
    const Tile wide = tiles_.dense(tiles_.widen(values_.at(op.operands[0])), given.shape);
    const Tile total = tiles_.allocate(wide.dtype, type.shape);
    std::vector<Slot> slots{total.slot, wide.slot};
    for (const Tile& team : operands_of(op, 1)) slots.push_back(team.slot);
    const Operation operation{.code = operation_of(op.attrs.get<ir::Combine>(Attr::combine)),
                              .dtype = wide.dtype,
                              .propagate_nan = true};
    assembler_.add(
        collective_step(op, elementwise_loop(tiles_.vectors(), operation), byte_width(wide.dtype)),
        slots, 4 * given.size());
    mark(op);
    values_[op.result()] = tiles_.convert(total, type.dtype);
  }

  void lower_reduction(const Op& op) {
    const ir::Shape& shape = op.operands[0]->type.shape;
    const AxisSplit split = split_at(shape, op.attrs.get(Attr::axis));
    // The 16-bit floats of a plain sum stay in float32 from the first step to the last.
    const Op* plain = plain_combination(op.region());
    Tiles tiles = operands_of(op);
    for (Tile& tile : tiles)
      tile = tiles_.dense(plain != nullptr ? tiles_.widen(tile) : tile, shape);

    const auto combine = [&](const Tiles& left, const Tiles& right) {
      const ir::Region& region = op.region();
      for (std::size_t i = 0; i < left.size(); ++i) {
        values_[region.argument(i)] = left[i];
        values_[region.argument(left.size() + i)] = right[i];
      }
      lower_ops(region);
      return operands_of(region.terminator());
    };
    if (op.code == OpCode::scan) {
      tiles = tiles_.scan(tiles, split, op.attrs.flag(Attr::reverse), combine);
    } else if (plain != nullptr) {
      tiles = {tiles_.fold(plain->code, plain->attrs.flag(Attr::propagate_nan), tiles[0], split)};
    } else {
      tiles = tiles_.reduce(tiles, split, combine);
    }
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      const ir::Type& type = op.result(i)->type;
      values_[op.result(i)] =
          tiles_.convert({tiles[i].slot, tiles[i].dtype, type.shape}, type.dtype);
    }
  }

  /// Assigns all at once: a source may be the old value of another place.
  void move_all(const Tiles& places, Tiles sources) {
    std::unordered_map<Slot, int> readers;
    for (const Tile& source : sources) ++readers[source.slot];
    std::unordered_set<Slot> overwritten;
    std::vector<std::size_t> moves;
    for (std::size_t i = 0; i < places.size(); ++i) {
      const Slot from = sources[i].slot;
      const bool is_dense = sources[i].size() == places[i].size();
      if (is_dense && from == places[i].slot) continue;
      overwritten.insert(places[i].slot);
      const bool is_free = is_dense && readers[from] == 1 && !readers.contains(places[i].slot);
      if (!is_free || !assembler_.redirect(from, places[i].slot)) moves.push_back(i);
    }
    for (const std::size_t i : moves) {
      if (!overwritten.contains(sources[i].slot)) continue;
      const Tile saved = tiles_.allocate(sources[i].dtype, sources[i].stored);
      tiles_.copy_into(saved, std::exchange(sources[i], saved));
    }
    for (const std::size_t i : moves) tiles_.copy_into(places[i], sources[i]);
  }

  /// `following` is the exit whose target is the next instruction, and `yield` that of a yield.
  void lower_region(const ir::Region& region, const Exit* following, Exit* yield = nullptr) {
    assembler_.label();
    lower_ops(region);
    const Op& terminator = region.terminator();
    Exit& exit = terminator.code == OpCode::yield       ? *yield
                 : terminator.code == OpCode::continue_ ? loop_->again
                                                        : loop_->done;
    move_all(exit.places, operands_of(terminator));
    if (&exit != following) exit.jumps.push_back(assembler_.add(constant_step(Outcome::jump), {}));
  }

  void land(const Exit& exit) {
    const Position here = assembler_.label();
    for (const Position jump : exit.jumps) assembler_.set_target(jump, here);
  }

  void lower_branch(const Op& op) {
    Exit join{allocate(op.results)};
    const Position skip = assembler_.add(jump_unless_step(), {values_.at(op.operands[0]).slot});
    lower_region(op.region(0), nullptr, &join);
    assembler_.set_target(skip, assembler_.label());
    lower_region(op.region(1), &join, &join);
    land(join);
  }

  void lower_loop(const Op& op) {
    const bool counted = op.code == OpCode::for_;
    const Tiles operands = operands_of(op);
    const Tiles arguments = allocate(op.region().arguments);
    OpenLoop loop;
    loop.again.places = {arguments.begin() + (counted ? 1 : 0), arguments.end()};
    loop.done.places = counted ? loop.again.places : allocate(op.results);
    for (std::size_t i = 0; i < op.results.size(); ++i) values_[op.result(i)] = loop.done.places[i];
    for (std::size_t i = 0; i < loop.again.places.size(); ++i) {
      tiles_.copy_into(loop.again.places[i], operands[i + (counted ? 3 : 0)]);
    }

    Step repeat = constant_step(Outcome::jump);
    std::vector<Slot> repeat_slots;
    if (counted) {
      const int width = byte_width(arguments[0].dtype);
      repeat = advance_count_step(width);
      repeat_slots = {arguments[0].slot, operands[1].slot, operands[2].slot};
      loop.done.jumps.push_back(assembler_.add(
          enter_count_step(width),
          {arguments[0].slot, operands[0].slot, operands[1].slot, operands[2].slot}));
    }
    bool holds_poll = false;
    ir::walk(op.region(), [&](const Op& inner) { holds_poll = holds_poll || polls(inner); });
    if (holds_poll) {
      code_.suspends = true;
      repeat = watched_step(repeat, static_cast<int>(repeat_slots.size()), !counted);
      repeat_slots.push_back(assembler_.add_slot(kWatchBytes));
      assembler_.add(start_watch_step(), {repeat_slots.back()});
    }

    const Position begin = assembler_.label();
    const bool makes_transfers = op.attrs.flag(Attr::transfers);
    if (makes_transfers) mark_next_transfer(op, {arguments[0].slot});
    OpenLoop* const outer = std::exchange(loop_, &loop);
    const std::optional<Slot> outer_watch = watch_;
    if (holds_poll && !counted) watch_ = repeat_slots.back();
    lower_region(op.region(), &loop.again);
    watch_ = outer_watch;
    loop_ = outer;
    land(loop.again);
    assembler_.set_location(op.location);
    assembler_.set_target(assembler_.add(repeat, repeat_slots), begin);
    if (holds_poll) assembler_.mark(std::make_shared<Site>(Site{op.code, op.location}));
    land(loop.done);
    if (makes_transfers) mark_next_transfer(op, {});
  }

  void mark_next_transfer(const Op& loop, const std::vector<Slot>& number) {
    Site site{OpCode::next_transfer, loop.location};
    site.operand_count = static_cast<int>(number.size());
    assembler_.add(constant_step(Outcome::next), number);
    assembler_.mark(std::make_shared<Site>(std::move(site)));
  }

  const passes::Origins origins_;
  const ReadDependences dependences_;
  const std::unordered_set<const Op*> copying_loads_;
  Code code_;
  Assembler assembler_;
  TileEmitter tiles_{assembler_};
  std::unordered_map<const ir::Value*, Tile> values_;
  std::unordered_set<const ir::Value*> used_;
  OpenLoop* loop_ = nullptr;
  std::optional<Slot> watch_;  // of the innermost endless loop that polls
  const Op* last_arrive_ = nullptr;
};

}  // namespace

Code lower(const ir::Kernel& kernel) {
  ir::Kernel own = ir::clone(kernel);
  turn_idle_loops_into_waits(own);
  return Lowering(own).run(own);
}

}  // namespace tilewire::cpu
