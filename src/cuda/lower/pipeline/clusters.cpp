#include <algorithm>
#include <unordered_set>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/flow.h"

// Before a loop of loads, the two producers exchange the numbers from which its coordinates follow.
// So no order of tiles needs to be understood here, and pairing the wrong blocks costs only time.
namespace tilewire::cuda {
namespace {

using namespace ir;

/// What two blocks must agree on for one channel's loads in one loop to be the same.
class Message {
 public:
  explicit Message(Op& loop) : loop_(loop) {}

  /// A bit for each word that decides these values in every iteration. The first word is the place
  /// of the channel's next stage. None, if they follow from more than a few integers.
  std::optional<std::int64_t> words_for(Values pending) {
    constexpr std::size_t kMostWords = 32;
    std::int64_t bits = 1;
    for (std::unordered_set<const Value*> seen; !pending.empty();) {
      Value* value = pending.back();
      pending.pop_back();
      if (!seen.insert(value).second || value == loop_.region().argument(0) ||
          !passes::varies_by_block(value)) {
        continue;
      }
      const Op* op = value->op;
      if (passes::home_of(value) != &loop_.region() && value->type == Type::scalar(DType::int32)) {
        const auto place =
            static_cast<std::size_t>(std::ranges::find(values, value) - values.begin());
        if (place + 1 == kMostWords) return std::nullopt;
        if (place == values.size()) values.push_back(value);
        bits |= std::int64_t{2} << place;
      } else if (op != nullptr && op->has(kPure) && op->regions.empty() && !op->operands.empty()) {
        pending.insert(pending.end(), op->operands.begin(), op->operands.end());
      } else {
        return std::nullopt;
      }
    }
    return bits;
  }

  Values values;

 private:
  Op& loop_;
};

/// Whether blocks that agree on its bounds pass each stage of its body equally often.
bool is_plain(const Op& loop) {
  return loop.code == OpCode::for_ && std::ranges::none_of(loop.region().ops, [&](const auto& op) {
           const bool fills = std::ranges::any_of(op->regions, [](const auto& region) {
             return contains(*region, OpCode::producer_acquire);
           });
           return fills || (op.get() == &loop.region().terminator() ? op->code != OpCode::continue_
                                                                    : passes::leaves_early(*op));
         });
}

/// A block that looks for another's progress, even a bounded number of times, must not hold up its
/// peer meanwhile.
bool listens(const Kernel& kernel) {
  const passes::Uses uses = passes::find_uses(*kernel.body);
  return std::ranges::any_of(all_ops(*kernel.body), [&](const Op* op) {
    const bool looks = op->code == OpCode::test || (op->has(kReads) && op->attrs.flag(Attr::order));
    return looks && !op->results.empty() && uses.contains(op->result());
  });
}

class Clustering {
 public:
  explicit Clustering(Kernel& kernel) : kernel_(kernel) {}

  bool run() {
    for (Op* op : all_ops(*kernel_.body)) {
      if (op->code == OpCode::producer_acquire && is_plain(*op->parent->parent)) share_loads(*op);
    }
    if (peer_ == nullptr) return false;
    peer_->op->attrs.set({Attr::bytes, 16 + 2 * 4 * ((most_words_ + 3) / 4 * 4)});
    for (Op* op : all_ops(producer_->region())) {
      if (op->code == OpCode::next_block)
        Cursor::after(*op).add(OpCode::sync_cluster_peer, {peer_, op->result()});
    }
    return true;
  }

 private:
  void share_loads(Op& reserve) {
    Op& loop = *reserve.parent->parent;
    Message message(loop);
    std::vector<Op*> loads;
    std::vector<std::int64_t> deciding_words;
    for (auto at = reserve.position; (*at)->code != OpCode::producer_commit; ++at) {
      if ((*at)->code != OpCode::tma_load) continue;
      const Values& operands = (*at)->operands;
      Values inputs(operands.begin(), operands.begin() + 1 + operands[0]->type.rank);
      inputs.insert(inputs.end(), loop.operands.begin(), loop.operands.begin() + 3);
      if (const auto words = message.words_for(inputs)) {
        loads.push_back(at->get());
        deciding_words.push_back(*words);
      }
    }
    if (loads.empty()) return;

    if (peer_ == nullptr) {
      producer_ = passes::ancestor_in(*kernel_.body, loop);
      peer_ = Cursor::at_start(*kernel_.body, kernel_.location)
                  .value(OpCode::cluster_peer, {}, Type::channel());
    }
    most_words_ = std::max(most_words_, 1 + message.values.size());
    message.values.insert(message.values.begin(), {peer_, reserve.operands[0]});
    Value* common = Cursor::before(loop).value(
        OpCode::common_loads, message.values, Type::scalar(DType::uint32),
        {{Attr::deciding_words, AttrValue(deciding_words)}, {Attr::tag, ++messages_}});
    Cursor::before(*loads[0]).add(OpCode::await_cluster_peer, {peer_, common});
    for (std::size_t i = 0; i < loads.size(); ++i) {
      loads[i]->attrs.set({Attr::load_bit, std::int64_t{1} << i});
      loads[i]->operands.push_back(common);
    }
  }

  Kernel& kernel_;
  Value* peer_ = nullptr;
  Op* producer_ = nullptr;
  std::size_t most_words_ = 0;
  int messages_ = 0;
};

}  // namespace

bool form_clusters(Kernel& kernel, const Plan& plan) {
  const Hints& hints = kernel.hints;
  if (!plan.target.chip().clusters || !plan.target.launches_clusters || hints.cooperative ||
      hints.num_ctas == 1)
    return false;
  // A lone warpgroup's tiles are small, and a producer that copies by thread has no time to spare.
  const bool is_likely_to_pay = plan.threads > kWarpgroup && !copies_by_thread(*kernel.body);
  return (hints.num_ctas > 1 || is_likely_to_pay) && !listens(kernel) && Clustering(kernel).run();
}

}  // namespace tilewire::cuda
