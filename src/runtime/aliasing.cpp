#include "runtime/aliasing.h"

#include <algorithm>
#include <map>

#include "passes/usage.h"
#include "support/overlap.h"

namespace tilewire::runtime {
namespace {

/// An array argument, or an item of a list.
struct Candidate {
  const AliasFinder::Parameter* parameter;
  const ir::ArrayArgument* array;
  ByteRange range;

  [[nodiscard]] ArrayView view() const {
    return {.data = static_cast<std::byte*>(array->data),
            .dtype = parameter->dtype,
            .shape = array->shape,
            .strides = array->strides};
  }
};

bool are_identical(const Candidate& a, const Candidate& b) {
  return !a.parameter->is_list && !b.parameter->is_list && a.array->data == b.array->data &&
         a.parameter->dtype == b.parameter->dtype &&
         std::ranges::equal(a.array->shape, b.array->shape) &&
         std::ranges::equal(a.array->strides, b.array->strides);
}

bool conflict(const Candidate& a, const Candidate& b) {
  if (a.parameter == b.parameter || !(a.parameter->written || b.parameter->written)) return false;
  if (b.range.begin >= a.range.end) return false;
  return a.parameter->reaches_gaps || b.parameter->reaches_gaps || may_overlap(a.view(), b.view());
}

/// A union-find over the parameters, which stays empty until the first overlap.
class Groups {
 public:
  explicit Groups(std::size_t parameters) : parameters_(parameters) {}

  void join(const Candidate& a, const Candidate& b, bool identical) {
    for (std::size_t i = nodes_.size(); i < parameters_; ++i) nodes_.push_back({i});
    const std::size_t x = root(a.parameter->index);
    const std::size_t y = root(b.parameter->index);
    nodes_[y].parent = x;
    nodes_[x].overlaps = true;
    nodes_[x].identical = identical && nodes_[x].identical && nodes_[y].identical;
  }

  /// Groups are numbered in the order of their first parameters, so equal answers compare equal.
  ir::Aliasing aliasing() {
    ir::Aliasing found(nodes_.size());
    int groups = 0;
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      Node& group = nodes_[root(i)];
      if (!group.overlaps) continue;
      if (group.number == 0) group.number = ++groups;
      found[i] = {group.number, group.identical};
    }
    return found;
  }

 private:
  struct Node {
    std::size_t parent;
    bool overlaps = false;
    bool identical = true;
    int number = 0;
  };

  std::size_t root(std::size_t i) {
    while (nodes_[i].parent != i) i = nodes_[i].parent = nodes_[nodes_[i].parent].parent;
    return i;
  }

  std::size_t parameters_;
  std::vector<Node> nodes_;
};

/// `chain` is sorted by address, and each of its ranges begins inside an earlier one.
void join_conflicts(std::span<const Candidate> chain, Groups& groups) {
  // Past this many, testing every pair would take longer than the launch.
  constexpr std::size_t kLongestTested = 64;
  if (chain.size() <= kLongestTested) {
    for (std::size_t i = 0; i < chain.size(); ++i) {
      for (const Candidate& later : chain.subspan(i + 1)) {
        if (conflict(chain[i], later)) groups.join(chain[i], later, are_identical(chain[i], later));
      }
    }
  } else if (std::ranges::any_of(chain, [](const auto& each) { return each.parameter->written; })) {
    for (const Candidate& other : chain) {
      if (other.parameter != chain[0].parameter) groups.join(chain[0], other, false);
    }
  }
}

}  // namespace

AliasFinder::AliasFinder(const ir::Kernel& kernel) {
  const passes::Usage usage = passes::analyse_usage(kernel);
  for (std::size_t i = 0; i < usage.parameters.size(); ++i) {
    const passes::ParameterUsage& use = usage.parameters[i];
    const ir::Type& type = kernel.body->argument(i)->type;
    if ((use.read || use.written) && !kernel.facts[i].is_restrict)
      parameters_.push_back({i, type.dtype, !type.is_array(), use.written, use.as_raw_memory});
  }
}

ir::Aliasing AliasFinder::operator()(Arguments& arguments) const {
  Groups groups(arguments.values().size());
  std::pmr::vector<Candidate> candidates(arguments.arena());
  candidates.reserve(parameters_.size());
  for (const Parameter& parameter : parameters_) {
    if (parameter.index >= arguments.values().size()) break;  // implicit, and not launched
    for (const ir::ArrayArgument& array : arguments.arrays_of(parameter.index)) {
      Candidate candidate{&parameter, &array};
      candidate.range = byte_range(candidate.view());
      if (candidate.range.begin == candidate.range.end) continue;
      candidates.push_back(candidate);
      // The compiler never assumes anything of how a list's items overlap.
      if (parameter.written && !parameter.is_list && may_overlap_itself(candidate.view()))
        groups.join(candidate, candidate, false);
    }
  }
  std::ranges::sort(candidates, {}, [](const Candidate& each) { return each.range.begin; });
  for (auto first = candidates.begin(); first != candidates.end();) {
    auto next = first + 1;
    for (std::uintptr_t end = first->range.end; next != candidates.end() && next->range.begin < end;
         ++next) {
      end = std::max(end, next->range.end);
    }
    join_conflicts({first, next}, groups);
    first = next;
  }
  return groups.aliasing();
}

bool covers(const ir::Aliasing& assumed, const ir::Aliasing& actual) {
  if (assumed.empty()) return actual.empty();
  std::map<int, int> assumed_group;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i].group == 0) continue;
    if (assumed[i].group == 0 || (assumed[i].identical && !actual[i].identical) ||
        assumed_group.try_emplace(actual[i].group, assumed[i].group).first->second !=
            assumed[i].group) {
      return false;
    }
  }
  return true;
}

}  // namespace tilewire::runtime
