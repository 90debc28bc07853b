#include <algorithm>
#include <unordered_map>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/producer_tiles.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/rewriting.h"
#include "passes/dead_code.h"
#include "passes/flow.h"
#include "passes/recompute.h"

// A load whose address follows from the loop's counter alone becomes a variable of the loop. Each
// iteration first issues the next one's load, and then works on the tile that the last one issued.
namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kMostRegisters = 32;  // that a thread spends on one loop's prefetches

/// Whether it is a `for` that runs each iteration to its end, and may have several.
bool is_regular(const Op& loop) {
  if (loop.code != OpCode::for_ || !passes::counts_upward(loop)) return false;
  const Region& body = loop.region();
  const auto number = [&](std::size_t i) { return loop.operands[i]->op->attrs.get(Attr::value); };
  const bool is_fixed =
      std::all_of(loop.operands.begin(), loop.operands.begin() + 3, [](const Value* bound) {
        return bound->op != nullptr && bound->op->code == OpCode::constant;
      });
  return (!is_fixed || number(1) - number(0) > number(2)) &&
         body.terminator().code == OpCode::continue_ && !contains(body, OpCode::assert_) &&
         std::ranges::none_of(body.ops, [](const auto& op) {
           return op->has(kControl) && passes::leaves_early(*op);
         });
}

class Prefetcher {
 public:
  Prefetcher(Op& loop, const ProducerTiles& repeatable)
      : loop_(loop), body_(loop.region()), repeatable_(repeatable) {}

  void run(int spare_registers, int threads) {
    const bool multiplies = contains_if(body_, is_product);
    // The producer makes its own loads of a gather's indices.
    const bool gathers = contains(body_, OpCode::async_gather);
    std::vector<Op*> loads;
    for (const auto& op : body_.ops) {
      if (op->code != OpCode::load && op->code != OpCode::gather) continue;
      const Value* tile = op->result();
      const bool is_bounded = op->code == OpCode::gather || is_parameter(op->operands[0]);
      if (!repeatable_.can_repeat(tile) || !is_bounded || !is_predictable(*op) ||
          (gathers && !is_float(tile->type.dtype) && !is_single(tile))) {
        continue;
      }
      // Beside an accumulator, a vector is spread over as few as four lanes.
      const int sharers = multiplies && tile->type.size() <= threads * 2 ? 4 : threads;
      const int registers = std::max(tile_bytes(tile->type) / sharers / 4, 1);
      if (registers > spare_registers) continue;
      spare_registers -= registers;
      loads.push_back(op.get());
    }
    if (!loads.empty()) rewrite(loads);
  }

 private:
  bool is_predictable(const Op& op) {
    return std::ranges::all_of(op.operands, [&](const Value* operand) {
      if (passes::home_of(operand) != &body_ || operand == body_.argument(0)) return true;
      const Op* source = operand->op;
      if (source == nullptr || !source->has(kPure) || !source->regions.empty() ||
          source->code == OpCode::list_item || source->has(kNeedsWorld)) {
        return false;
      }
      if (!predictable_.contains(source)) predictable_.emplace(source, is_predictable(*source));
      return predictable_.at(source);
    });
  }

  /// `value` as the iteration that `copies` names would have it.
  Value* in_iteration(Value* value, Cursor& at, ValueMap& copies) const {
    return passes::recompute(value, at, copies,
                             [&](const Value* x) { return passes::home_of(x) != &body_; });
  }

  /// The loop may have no iteration, and then its first address may be anywhere.
  void guard(Op& load) const {
    if (load.code == OpCode::load) return load.attrs.set({Attr::unchecked, false});
    Cursor at = Cursor::before(load);
    Value*& mask = load.operands[load.operands.size() - 2];
    const Type one = Type::tile(DType::bool_, Shape(mask->type.shape.size(), 1));
    Value* runs =
        at.value(OpCode::reshape, {is_below(at, loop_.operands[0], loop_.operands[1])}, one);
    mask = at.value(OpCode::bit_and, {mask, at.value(OpCode::broadcast, {runs}, mask->type)},
                    mask->type);
  }

  void rewrite(const std::vector<Op*>& loads) {
    Value* counter = body_.argument(0);
    Cursor before = Cursor::before(loop_);
    Cursor inside = Cursor::at_start(body_, loop_.location);
    // The last iteration loads its own tile again, which spares a branch.
    Value* next = inside.value(OpCode::add, {counter, loop_.operands[2]}, counter->type);
    Value* goes_on =
        inside.value(OpCode::bit_and,
                     {is_below(inside, counter, next), is_below(inside, next, loop_.operands[1])},
                     Type::scalar(DType::bool_));
    ValueMap first{{counter, loop_.operands[0]}};
    ValueMap ahead{
        {counter, inside.value(OpCode::select, {goes_on, next, counter}, counter->type)}};
    ValueMap variables;
    for (Op* load : loads) {
      Value* tile = load->result();
      loop_.operands.push_back(in_iteration(tile, before, first));
      guard(*loop_.operands.back()->op);
      body_.terminator().operands.push_back(in_iteration(tile, inside, ahead));
      variables[tile] = body_.add_argument(tile->type, tile->name);
      loop_.add_result(tile->type);
    }
    replace_uses(body_, variables);
  }

  Op& loop_;
  Region& body_;
  const ProducerTiles& repeatable_;
  std::unordered_map<const Op*, bool> predictable_;
};

}  // namespace

void prefetch_loads(Kernel& kernel, const Plan& plan) {
  if (contains_if(*kernel.body, acquires)) return;
  const ProducerTiles repeatable(kernel);
  const int spare = std::min(kMostRegisters, plan.most_registers() - plan.registers);
  for (Op* op : all_ops(*kernel.body)) {
    // Around an inner loop, a tile would hold its registers for long and gain little.
    if (is_regular(*op) && !contains_if(op->region(), passes::is_loop))
      Prefetcher(*op, repeatable).run(spare, plan.threads);
  }
  passes::remove_dead_code(*kernel.body);
}

}  // namespace tilewire::cuda
