#include <algorithm>
#include <atomic>

#include "cpu/block.h"
#include "cpu/steps.h"
#include "cpu/world_state.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

using ir::Attr;
using ir::Compare;
using ir::OpCode;

const ir::Symmetric& symmetric_of(const Block& block, const ArrayView& array) {
  if (array.symmetric != nullptr) return *array.symmetric;
  throw Error(ErrorKind::comm,
              format("'{}' is not a symmetric array; allocate it with world.empty, world.zeros or "
                     "world.array",
                     block.name_of(array.parameter)));
}

Outcome read_my_pe(Block& block, const Slot* slots) {
  block.get<std::int32_t>(slots[0]) = block.launch->pe;
  return Outcome::next;
}

Outcome read_epoch(Block& block, const Slot* slots) {
  block.get<std::uint32_t>(slots[0]) =
      *symmetric_of(block, block.get<ArrayView>(slots[1])).epoch + 1;
  return Outcome::next;
}

Step peer_step(const ir::Type& type) {
  return [bytes = ArrayView::bytes(type.rank)](Block& block, const Slot* slots) {
    const std::int32_t pe = block.get<std::int32_t>(slots[2]);
    const int n_pes = block.launch->world->n_pes;
    if (pe < 0 || pe >= n_pes) {
      throw Error(ErrorKind::comm,
                  format("pe {} is out of range: the PEs are 0 to {}", pe, n_pes - 1));
    }
    std::memcpy(block.at(slots[0]), block.at(slots[1]), bytes);
    auto& view = block.get<ArrayView>(slots[0]);
    const auto offsets = symmetric_of(block, view).peer_offsets;
    view.data += offsets[pe] - offsets[view.pe];
    view.pe = pe;
    return Outcome::next;
  };
}

/// The operands of a signal or a wait, which are (array, coordinates..., value).
class FlagOperands {
 public:
  explicit FlagOperands(const ir::Type& array)
      : dtype(array.dtype),
        width(byte_width(array.dtype)),
        rank_(array.rank),
        index_width_(byte_width(array.index_dtype)) {}

  [[nodiscard]] std::byte* address(const Block& block, const Slot* slots) const {
    const auto& array = block.get<ArrayView>(slots[0]);
    std::byte* flag = array.data;
    for (int k = 0; k < rank_; ++k) {
      const auto [extent, stride] = array.axes()[k];
      const std::int64_t index = block.integer(slots[1 + k], index_width_);
      if (index < 0 || index >= extent) {
        throw Error(ErrorKind::comm, format("the flag {} is out of range: axis {} has extent {}",
                                            name(block, slots), k, extent));
      }
      flag += index * stride * width;
    }
    return flag;
  }

  [[nodiscard]] std::int64_t value(const Block& block, const Slot* slots) const {
    return block.integer(slots[1 + rank_], width);
  }

  /// Such as "ready[3]".
  [[nodiscard]] std::string name(const Block& block, const Slot* slots) const {
    const auto& array = block.get<ArrayView>(slots[0]);
    const auto index = [&](Slot slot) { return std::to_string(block.integer(slot, index_width_)); };
    return format("{}[{}]{}", block.name_of(array.parameter),
                  join(std::span(slots + 1, rank_), ", ", index),
                  array.pe == block.launch->pe ? "" : format(" of PE {}", array.pe));
  }

  DType dtype;
  int width;

 private:
  int rank_;
  int index_width_;
};

template <class T>
std::atomic_ref<T> flag_at(std::byte* address) {
  return std::atomic_ref<T>(*reinterpret_cast<T*>(address));
}

Step signal_step(const ir::Op& op) {
  return [flag = FlagOperands(op.operands[0]->type),
          adds = op.attrs.get<ir::Combine>(Attr::combine) == ir::Combine::add](Block& block,
                                                                               const Slot* slots) {
    std::byte* address = flag.address(block, slots);
    for_width(flag.width, [&]<class T>(T) {
      const auto value = static_cast<T>(flag.value(block, slots));
      // An exchange, unlike a store, hands on the releases of those who signalled before.
      adds ? flag_at<T>(address).fetch_add(value) : flag_at<T>(address).exchange(value);
    });
    block.launch->world->wake(block.get<ArrayView>(slots[0]).pe);
    return Outcome::next;
  };
}

struct FlagCondition {
  std::byte* address;
  int width;
  Compare compare;
  std::int64_t awaited;

  [[nodiscard]] std::int64_t read() const {
    return width == 4 ? flag_at<std::int32_t>(address).load()
                      : flag_at<std::int64_t>(address).load();
  }

  [[nodiscard]] bool is_met_by(std::int64_t seen) const {
    const std::uint64_t wrapped = static_cast<std::uint64_t>(seen) - awaited;
    const std::int64_t difference =
        width == 4 ? static_cast<std::int32_t>(wrapped) : static_cast<std::int64_t>(wrapped);
    switch (compare) {
      case Compare::ge: return difference >= 0;
      case Compare::gt: return difference > 0;
      case Compare::le: return difference <= 0;
      case Compare::lt: return difference < 0;
      case Compare::eq: return difference == 0;
      case Compare::ne: break;
    }
    return difference != 0;
  }
};

class FlagWait final : public Wait {
 public:
  FlagWait(const Block& block, const Slot* slots, FlagOperands flag, FlagCondition condition)
      : block_(block), slots_(slots), flag_(flag), condition_(condition) {}

  [[nodiscard]] bool is_over() const override { return condition_.is_met_by(condition_.read()); }

  [[nodiscard]] std::string describe() const override {
    constexpr std::array kSymbols{">=", ">", "<=", "<", "==", "!="};
    return format("{} {} {}, and saw {}", flag_.name(block_, slots_),
                  kSymbols.at(static_cast<int>(condition_.compare)), show(condition_.awaited),
                  show(condition_.read()));
  }

 private:
  [[nodiscard]] std::string show(std::int64_t value) const {
    if (flag_.dtype == DType::uint32) return std::to_string(static_cast<std::uint32_t>(value));
    if (flag_.dtype == DType::uint64) return std::to_string(static_cast<std::uint64_t>(value));
    return std::to_string(value);
  }

  const Block& block_;
  const Slot* slots_;
  FlagOperands flag_;
  FlagCondition condition_;
};

Step wait_step(const ir::Op& op) {
  return [flag = FlagOperands(op.operands[0]->type),
          compare = op.attrs.get<Compare>(Attr::compare)](Block& block, const Slot* slots) {
    const FlagCondition condition{flag.address(block, slots + 1), flag.width, compare,
                                  flag.value(block, slots + 1)};
    const std::int64_t seen = condition.read();
    if (!condition.is_met_by(seen)) {
      if (!block.wait) block.wait = std::make_unique<FlagWait>(block, slots + 1, flag, condition);
      return Outcome::park;
    }
    block.wait = nullptr;
    block.set_integer(slots[0], flag.width, seen);
    return Outcome::next;
  };
}

/// One `all_reduce` of a kernel.
struct Collective {
  std::string signature;  // all that the PEs must agree on, as text
  Loop combine;
  std::int64_t count;
  int width;
};

}  // namespace

/// A block in a collective. PEs share memory and a parked frame stays where it is, so nothing is
/// sent: the last block to arrive reads the others' tiles and writes their results.
class Arrival final : public Wait {
 public:
  Arrival(const Block& block, const Collective& collective, const Slot* slots)
      : block_(block),
        collective_(collective),
        meetings_(block.launch->world->meetings_of(block.number)),
        result_(block.at(slots[0])),
        tile_(block.at(slots[1])) {}

  /// A launch that fails takes its frames with it, so the others must forget them.
  ~Arrival() override {
    if (done_) return;
    const std::lock_guard lock(meetings_.mutex);
    const auto meeting = meetings_.open.find(block_.number);
    if (meeting != meetings_.open.end()) meeting->second[pe()] = nullptr;
  }

  void enter() {
    World::State& world = *block_.launch->world;
    {
      const std::lock_guard lock(meetings_.mutex);
      std::vector<Arrival*>& arrivals = meetings_.open[block_.number];
      arrivals.resize(world.n_pes);
      const auto earlier = std::ranges::find_if(arrivals, [](Arrival* other) { return other; });
      if (earlier != arrivals.end()) check_agreement(**earlier);
      arrivals[pe()] = this;
      if (std::ranges::find(arrivals, nullptr) != arrivals.end()) return;
      complete(arrivals);
      meetings_.open.erase(block_.number);
    }
    for (int other = 0; other < world.n_pes; ++other) world.wake(other);
  }

  [[nodiscard]] bool is_over() const override { return done_; }

  [[nodiscard]] std::string describe() const override {
    const std::lock_guard lock(meetings_.mutex);
    std::vector<int> absent;
    if (!done_) {
      const std::vector<Arrival*>& arrivals = meetings_.open.at(block_.number);
      for (int other = 0; other < std::ssize(arrivals); ++other) {
        if (arrivals[other] == nullptr) absent.push_back(other);
      }
    }
    return format("{} to reach {}", describe_pes(absent), collective_.signature);
  }

 private:
  [[nodiscard]] int pe() const { return block_.launch->pe; }

  void check_agreement(const Arrival& other) const {
    const ir::Grid& grid = block_.launch->grid;
    const ir::Grid& other_grid = other.block_.launch->grid;
    if (collective_.signature != other.collective_.signature) {
      throw Error(ErrorKind::comm,
                  format("the PEs disagree: this is {}, but {} is in {}", collective_.signature,
                         other.block_.describe(), other.collective_.signature));
    }
    if (grid != other_grid) {
      throw Error(ErrorKind::comm,
                  format("the PEs disagree: all_reduce needs equal grids, but this one is ({}) and "
                         "that of PE {} is ({})",
                         join(grid), other.pe(), join(other_grid)));
    }
  }

  void complete(const std::vector<Arrival*>& arrivals) {
    const std::size_t bytes = collective_.count * collective_.width;
    std::memcpy(result_, arrivals[0]->tile_, bytes);
    for (std::size_t other = 1; other < arrivals.size(); ++other) {
      collective_.combine(result_, result_, arrivals[other]->tile_, nullptr, collective_.count);
    }
    for (Arrival* arrival : arrivals) {
      if (arrival != this) std::memcpy(arrival->result_, result_, bytes);
      arrival->done_ = true;
    }
  }

  const Block& block_;
  const Collective& collective_;
  Meetings& meetings_;
  std::byte* result_;
  const std::byte* tile_;
  std::atomic<bool> done_ = false;
};

Step all_reduce_step(const ir::Op& op, Loop combine, int width) {
  constexpr std::array kNames{"sum", "set", "min", "max", "and", "or", "xor", "prod"};
  const ir::Type& tile = op.result()->type;
  const std::string signature = format("all_reduce({}[{}], op='{}')", name(tile.dtype),
                                       join(tile.shape), kNames.at(op.attrs.get(Attr::combine)));
  return [collective = Collective{signature, combine, tile.size(), width}](Block& block,
                                                                           const Slot* slots) {
    if (!block.wait) {
      auto arrival = std::make_unique<Arrival>(block, collective, slots);
      arrival->enter();
      block.wait = std::move(arrival);
    }
    if (!block.wait->is_over()) return Outcome::park;
    block.wait = nullptr;
    return Outcome::next;
  };
}

Step comm_step(const ir::Op& op) {
  switch (op.code) {
    case OpCode::my_pe: return read_my_pe;
    case OpCode::epoch: return read_epoch;
    case OpCode::peer: return peer_step(op.result()->type);
    case OpCode::signal: return signal_step(op);
    case OpCode::wait: return wait_step(op);
    default:
      throw Error(ErrorKind::internal, format("the CPU cannot run {}", ir::info(op.code).name),
                  op.location);
  }
}

}  // namespace tilewire::cpu
