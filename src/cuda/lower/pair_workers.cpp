#include <algorithm>

#include "cuda/lower/passes.h"
#include "cuda/shared_layouts.h"
#include "passes/flow.h"

// Which tiles two blocks have in common is found at run time, by `device::Partner`. So no order of
// tiles needs to be understood here, and a wrong guess costs only time.
namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kMostWords = 32;

/// The TMA loads into the stage that `reserve` gives.
std::vector<Op*> loads_into(const Op& reserve) {
  std::vector<Op*> loads;
  for (auto at = reserve.position; (*at)->code != OpCode::ring_publish; ++at) {
    if ((*at)->code == OpCode::tma_load) loads.push_back(at->get());
  }
  return loads;
}

/// A parameter's tile is known by its coordinates. Any other array's also needs its address, which
/// takes two words, its extents and its strides.
int words_for(const Op& load) {
  const int rank = load.operands[0]->type.rank;
  return is_parameter(load.operands[0]) ? rank : 3 * rank + 2;
}

/// The first word says where the stage lies.
int words_for_stage(const Op& reserve) {
  int words = 1;
  for (const Op* load : loads_into(reserve)) words += words_for(*load);
  return words;
}

void compare_loads(Op& reserve, Value* partner) {
  const std::vector<Op*> loads = loads_into(reserve);
  Op& comparison = Cursor::after(reserve).add(OpCode::compare_loads, {partner, reserve.result()},
                                              {Type::scalar(DType::uint32)});
  int first_word = 1;
  for (Op* load : loads) {
    const auto& operands = load->operands;
    comparison.operands.insert(comparison.operands.end(), operands.begin(),
                               operands.begin() + 1 + operands[0]->type.rank);
    const int words = words_for(*load);
    load->attrs.set({Attr::bits, 1 | ((std::int64_t{1} << words) - 1) << first_word});
    load->operands.push_back(comparison.result());
    first_word += words;
  }
}

}  // namespace

bool pair_workers(Kernel& kernel, const Plan& plan) {
  const Hints& hints = kernel.hints;
  if (!plan.target.pairs_workers || hints.cooperative || hints.num_ctas == 1) return false;
  // A lone warpgroup's tiles are small, and its SM has a second thread block to keep it busy.
  if (hints.num_ctas == 0 && plan.threads <= kWarpgroup) return false;

  std::vector<Op*> stages;
  int words = 0;
  for (Op* op : all_ops(*kernel.body)) {
    if (op->code != OpCode::ring_reserve || !op->attrs.flag(Attr::bytes)) continue;
    const bool is_refilled = passes::loop_around(*passes::loop_around(*op)) != nullptr;
    if (!is_refilled || words_for_stage(*op) > kMostWords) continue;
    stages.push_back(op);
    words = std::max(words, (words_for_stage(*op) + 3) / 4 * 4);
  }
  if (stages.empty()) return false;

  Value* partner =
      Cursor::at_start(*kernel.body, kernel.location)
          .value(OpCode::partner, {}, Type::ring(), {{Attr::bytes, 16 + 2 * 4 * words}});
  for (Op* reserve : stages) compare_loads(*reserve, partner);
  for (Op* op : all_ops(passes::ancestor_in(*kernel.body, *stages[0])->region())) {
    if (op->code == OpCode::next_block)
      Cursor::after(*op).add(OpCode::meet_partner, {partner, op->result()});
  }
  return true;
}

}  // namespace tilewire::cuda
