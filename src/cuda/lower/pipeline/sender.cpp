#include <algorithm>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/pipeline/channels.h"
#include "passes/copies.h"
#include "passes/dead_code.h"
#include "passes/flow.h"
#include "passes/origins.h"

// Only the thread that issued a TMA store can await it, and a signal's fence at system scope takes
// microseconds. So a warp of its own does both, while the consumers are at their next block.
namespace tilewire::cuda {
namespace {

using namespace ir;

bool is_async(const Op& op) { return op.attrs.flag(Attr::async); }

bool is_senders(const Op& op) {
  const bool reads_channel = op.code == OpCode::consumer_wait ||
                             op.code == OpCode::consumer_release || op.code == OpCode::receive;
  return is_async(op) ||
         (reads_channel && op.operands[0]->op->attrs.get<Role>(Attr::to) == Role::sender);
}

/// Whether the consumers do nothing in `op` that the sender must follow.
bool is_idle(const Op& op) {
  const auto works = [](const Op& inner) {
    return !is_senders(inner) && inner.code != OpCode::assert_ &&
           (touches_array(inner) || passes::has_side_effect(inner));
  };
  return !works(op) && std::ranges::none_of(op.regions, [&](const auto& region) {
    return contains_if(*region, works);
  });
}

class SenderAssignment {
 public:
  SenderAssignment(Kernel& kernel, const Plan& plan)
      : kernel_(kernel),
        plan_(plan),
        origins_(kernel),
        order_(*kernel.body),
        ops_(all_ops(*kernel.body)),
        has_tma_stores_(contains(*kernel.body, OpCode::tma_store)) {}

  void run() {
    if (!plan_.transfer_roles) {
      for (Op* op : ops_) op->attrs.set({Attr::async, false});
    }
    const std::vector<Op*> joins = find_joins();
    const std::vector<Op*> shared_waits = find_shared_waits();
    for (Op* op : ops_) {
      if (may_defer(*op)) op->attrs.set({Attr::async, true});
      if (op->code == OpCode::store) op->attrs.set({Attr::async, false});
    }
    if (std::ranges::none_of(ops_,
                             [&](const Op* op) { return is_async(*op) || adds_in_mainloop(*op); }))
      return;

    for (Op* wait : shared_waits) order(Cursor::after(*wait), Role::sender, Role::consumer);
    for (Op* op : joins) join(Cursor::before(*op));
    if (has_tma_stores_) hand_over_stores();
    for (Op* op : all_ops(*kernel_.body)) {
      if (!is_async(*op) || (op->code != OpCode::signal && op->code != OpCode::copy_array))
        continue;
      follow_consumers(*op);
      await_stores(Cursor::before(*op));
    }
  }

 private:
  template <class Test>
  [[nodiscard]] bool any_after(const Op& first, const Test& test) const {
    return std::ranges::any_of(ops_,
                               [&](Op* op) { return test(*op) && order_.may_precede(first, *op); });
  }
  template <class Test>
  [[nodiscard]] bool any_before(Op& last, const Test& test) const {
    return std::ranges::any_of(ops_,
                               [&](Op* op) { return test(*op) && order_.may_precede(*op, last); });
  }

  [[nodiscard]] bool has_room() const {
    return plan_.transfer_roles ||
           (plan_.allows_transfer_roles() && !copies_by_thread(*kernel_.body));
  }

  /// The consumers would meet twice for each part of it, in every iteration.
  [[nodiscard]] bool adds_in_mainloop(const Op& op) const {
    const Op* loop = op.attrs.flag(Attr::adds) ? passes::loop_around(op) : nullptr;
    return loop != nullptr && has_room() && !contains_if(loop->region(), passes::is_loop) &&
           contains_if(loop->region(), is_product);
  }

  /// A signal behind a TMA store is as good as `async` if the block can never tell.
  [[nodiscard]] bool may_defer(Op& signal) const {
    return signal.code == OpCode::signal && has_room() &&
           any_before(signal, [](const Op& op) { return op.code == OpCode::tma_store; }) &&
           !any_after(signal, [&](const Op& op) {
             return releases(op) || op.has(kCollective) ||
                    (touches_array(op) && origins_.may_overlap(op.operands[0], signal.operands[0]));
           });
  }

  /// The consumers' operations that must follow what the sender was given before.
  [[nodiscard]] std::vector<Op*> find_joins() const {
    std::vector<Op*> joins = ops_;
    std::erase_if(joins, [&](Op* later) {
      const bool is_in_order = later->code == OpCode::tma_store || may_defer(*later) ||
                               (is_async(*later) && later->code != OpCode::store);
      if (is_in_order || (!releases(*later) && !later->has(kWrites))) return true;
      return !any_before(*later, [&](const Op& op) {
        if (releases(*later)) return is_async(op) && op.has(kWrites);
        return is_async(op) && op.code == OpCode::copy_array &&
               origins_.may_overlap(passes::source_of(op), later->operands[0]);
      });
    });
    return joins;
  }

  /// The `async` waits that guard a write which the consumers make after all, since TMA cannot.
  [[nodiscard]] std::vector<Op*> find_shared_waits() const {
    std::vector<Op*> waits = ops_;
    std::erase_if(waits, [&](const Op* wait) {
      return wait->code != OpCode::wait || !is_async(*wait) || !any_after(*wait, [&](const Op& op) {
               const bool is_left = op.code == OpCode::store || op.code == OpCode::bulk_copy;
               return is_left && (is_async(op) || origins_.of(op.operands[0]).remote);
             });
    });
    return waits;
  }

  void order(Cursor at, Role from, Role to) {
    Value* channel = add_channel(kernel_, from, to, at.location());
    at.add(OpCode::send, {channel});
    at.add(OpCode::receive, {channel});
  }

  void await_stores(Cursor at) const {
    if (has_tma_stores_) at.add(OpCode::store_wait, {}, {}, {{Attr::async, true}});
  }

  void join(const Cursor& at) {
    await_stores(at);
    order(at, Role::sender, Role::consumer);
  }

  /// Puts `op` after the consumers' earlier accesses, with one meeting for a whole loop of such.
  void follow_consumers(Op& op) {
    Op* outer = &op;
    while (outer->parent->parent != nullptr && is_idle(*outer->parent->parent))
      outer = outer->parent->parent;
    for (auto at = std::make_reverse_iterator(outer->position); at != outer->parent->ops.rend();
         ++at) {
      if ((*at)->code == OpCode::receive && is_senders(**at)) return;
      if ((*at)->code == OpCode::consumer_wait && is_senders(**at)) return;
      if (!is_idle(**at)) break;
    }
    order(Cursor::before(*outer), Role::consumer, Role::sender);
  }

  /// The two buffers of the consumers' TMA stores become a channel's stages.
  void hand_over_stores() {
    Op& channel = Cursor::at_start(*kernel_.body, kernel_.location)
                      .add(OpCode::channel, {}, {Type::channel()},
                           {{Attr::from, Role::consumer},
                            {Attr::to, Role::sender},
                            {Attr::thread_writes, ThreadWrites::st_shared},
                            {Attr::arrivals, plan_.threads}});
    std::vector<Op*> needless;
    bool is_own_choice = false;  // of the last store: that it is `async`
    for (Op* op : ops_) {
      if (op->code == OpCode::tma_store) {
        is_own_choice = !is_async(*op);
        hand_over_part(*op, channel);
      }
      if (op->code != OpCode::store_wait) continue;
      if (op->operands.empty()) {
        op->attrs.set({Attr::async, true});
      } else if (op->operands[0]->type.is_array() && is_own_choice && is_awaited(*op)) {
        join(Cursor::before(*op));
      } else {
        needless.push_back(op);
      }
    }
    for (Op* op : ops_) {
      if (op->code == OpCode::shared_alloc && op->attrs.flag(Attr::outlives_uses))
        needless.push_back(op);
    }
    for (Op* op : needless) op->erase();
  }

  /// Whether the consumers go on to anything that needs the stores to `wait`'s array complete.
  [[nodiscard]] bool is_awaited(const Op& wait) const {
    return any_after(wait, [&](const Op& op) {
      if (is_async(op) && op.code != OpCode::tma_store) return false;
      return releases(op) ||
             (touches_array(op) && origins_.may_overlap(op.operands[0], wait.operands[0]));
    });
  }

  /// `store` follows its `shared_store` and a fence.
  static void hand_over_part(Op& store, Op& channel) {
    Op& write = **std::prev(store.position, 2);
    const Type buffer = store.operands.back()->type;
    const std::int64_t bytes = store.operands.back()->op->attrs.get(Attr::bytes);
    channel.attrs.set({Attr::bytes, std::max<std::int64_t>({bytes, channel.attrs.get(Attr::bytes),
                                                            kSwizzleAlignment})});
    const auto stage = [&](Cursor at, OpCode code) {
      return at.value(code, {channel.result()}, buffer, {{Attr::bytes, bytes}});
    };
    write.operands[0] = stage(Cursor::before(write), OpCode::producer_acquire);
    Cursor::before(store).add(OpCode::producer_commit, {channel.result()});
    store.operands.back() = stage(Cursor::before(store), OpCode::consumer_wait);
    store.attrs.set({Attr::async, true});
    Cursor after = Cursor::after(store);
    after.add(OpCode::store_wait, {}, {}, {{Attr::source_only, true}, {Attr::async, true}});
    after.add(OpCode::consumer_release, {channel.result()});
  }

  Kernel& kernel_;
  const Plan& plan_;
  passes::Origins origins_;
  passes::ProgramOrder order_;
  std::vector<Op*> ops_;  // as they were before this pass
  bool has_tma_stores_;
};

}  // namespace

void assign_sender(Kernel& kernel, const Plan& plan) { SenderAssignment(kernel, plan).run(); }

}  // namespace tilewire::cuda
