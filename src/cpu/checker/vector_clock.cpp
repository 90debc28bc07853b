#include "cpu/checker/vector_clock.h"

#include <algorithm>
#include <bit>
#include <optional>

namespace tilewire::cpu::check {
namespace {

using Node = VectorClock::Node;
using Tree = Ref<const Node>;
using Children = std::array<Tree, 4>;

constexpr int kBitsPerLevel = 2;

std::uint32_t height_for(std::int64_t block) {
  return (std::bit_width(static_cast<std::uint64_t>(block)) + kBitsPerLevel - 1) / kBitsPerLevel;
}

std::size_t branch_of(std::int64_t block, std::uint32_t height) {
  return block >> (kBitsPerLevel * (height - 1)) & 3;
}

/// Child `i` of `tree`, if that were raised to `height`.
const Node* child(const Node* tree, std::uint32_t height, std::size_t i) {
  if (tree == nullptr) return nullptr;
  if (tree->height == height) return tree->children[i].get();
  return i == 0 ? tree : nullptr;
}

std::uint32_t height_of(const Node* tree) { return tree != nullptr ? tree->height : 0; }

/// The finaliser of SplitMix64, which is one to one.
std::uint64_t mixed(std::uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

/// Neither is null. A false yes has odds of one in 2^64.
bool are_equal(const Node* a, const Node* b) { return a->hash == b->hash; }

Tree leaf(std::uint32_t tick) { return Tree::make(0U, tick, mixed(tick)); }

/// A node with only its first child is that child, so a child may be lower than its place.
Tree branch(std::uint32_t height, Children children) {
  if (!children[1] && !children[2] && !children[3]) return children[0];
  std::uint64_t hash = ~std::uint64_t{height};
  for (const Tree& tree : children) hash = mixed(mixed(hash) + (tree ? tree->hash : 0));
  return Tree::make(height, 0U, hash, std::move(children));
}

std::int64_t within_branch(std::int64_t block, std::uint32_t height) {
  return block & ((std::int64_t{1} << (kBitsPerLevel * (height - 1))) - 1);
}

std::uint32_t tick_of(const Node* tree, std::int64_t block) {
  while (tree != nullptr && height_for(block) <= tree->height) {
    const std::uint32_t height = tree->height;
    if (height == 0) return tree->tick;
    tree = tree->children[branch_of(block, height)].get();
    block = within_branch(block, height);
  }
  return 0;
}

Tree with_tick(const Node* tree, std::int64_t block, std::uint32_t tick) {
  const std::uint32_t height = std::max(height_of(tree), height_for(block));
  if (height == 0) return leaf(tick);
  Children children;
  for (std::size_t i = 0; i < children.size(); ++i) {
    const Node* old = child(tree, height, i);
    children[i] = i == branch_of(block, height) ? with_tick(old, within_branch(block, height), tick)
                                                : Tree(old);
  }
  return branch(height, std::move(children));
}

/// Gives an operand itself wherever it can, which keeps trees shared and later joins short.
Tree joined(const Node* a, const Node* b) {
  if (a == b || b == nullptr) return Tree(a);
  if (a == nullptr) return Tree(b);
  if (are_equal(a, b)) return Tree(a);
  const std::uint32_t height = std::max(a->height, b->height);
  if (height == 0) return Tree(a->tick >= b->tick ? a : b);
  Children children;
  bool is_a = true;
  bool is_b = true;
  for (std::size_t i = 0; i < children.size(); ++i) {
    children[i] = joined(child(a, height, i), child(b, height, i));
    is_a = is_a && children[i].get() == child(a, height, i);
    is_b = is_b && children[i].get() == child(b, height, i);
  }
  return is_a ? Tree(a) : is_b ? Tree(b) : branch(height, std::move(children));
}

bool tree_covers(const Node* a, const Node* b) {
  if (a == b || b == nullptr) return true;
  if (a == nullptr) return false;
  if (are_equal(a, b)) return true;
  const std::uint32_t height = std::max(a->height, b->height);
  if (height == 0) return a->tick >= b->tick;
  for (std::size_t i = 0; i < 4; ++i) {
    if (!tree_covers(child(a, height, i), child(b, height, i))) return false;
  }
  return true;
}

template <class Choice>
struct Ballot {
  Choice choice;
  std::uint64_t weight;
};

/// The greatest choice such that it and those above it weigh more than `slack`, which is left with
/// what those above it have not used up.
template <class Choice, class Rank>
std::optional<Choice> greatest_carried(std::vector<Ballot<Choice>>& ballots, std::uint64_t& slack,
                                       Rank rank) {
  std::ranges::sort(ballots, std::greater{}, [&](const auto& one) { return rank(one.choice); });
  std::uint64_t weight = 0;
  std::uint64_t above = 0;
  for (std::size_t i = 0; i < ballots.size(); ++i) {
    if (i > 0 && rank(ballots[i].choice) != rank(ballots[i - 1].choice)) above = weight;
    weight += ballots[i].weight;
    if (weight <= slack) continue;
    slack -= above;
    return ballots[i].choice;
  }
  return std::nullopt;
}

/// No ballot's tree is null.
Tree voted(std::vector<Ballot<const Node*>> ballots, std::uint64_t slack) {
  std::uint64_t weight = 0;
  std::uint32_t height = 0;
  bool unanimous = true;
  for (const auto& ballot : ballots) {
    weight += ballot.weight;
    height = std::max(height, ballot.choice->height);
    unanimous = unanimous && are_equal(ballot.choice, ballots[0].choice);
  }
  if (weight <= slack) return {};
  if (unanimous) return Tree(ballots[0].choice);
  if (height == 0) {
    const auto tick = [](const Node* node) { return node->tick; };
    return Tree(greatest_carried(ballots, slack, tick).value_or(nullptr));
  }
  Children children;
  for (std::size_t i = 0; i < children.size(); ++i) {
    std::vector<Ballot<const Node*>> below;
    for (const auto& ballot : ballots) {
      const Node* node = child(ballot.choice, height, i);
      if (node == nullptr) continue;
      // Successive signals share most of their trees, which would otherwise be counted for each.
      if (below.empty() || !are_equal(below.back().choice, node)) below.push_back({node, 0});
      below.back().weight += ballot.weight;
    }
    children[i] = voted(std::move(below), slack);
  }
  return branch(height, std::move(children));
}

}  // namespace

const VectorClock::Part& VectorClock::part(std::size_t pe) const {
  static const Part kNothing;
  return pe < parts_.size() ? parts_[pe] : kNothing;
}

VectorClock::Part& VectorClock::grown_part(std::size_t pe) {
  if (pe >= parts_.size()) parts_.resize(pe + 1);
  return parts_[pe];
}

bool VectorClock::knows(const Timestamp& timestamp) const {
  const Part& known = part(timestamp.pe);
  if (known.launch != timestamp.launch) return known.launch > timestamp.launch;
  return tick_of(known.ticks.get(), timestamp.block) >= timestamp.tick;
}

bool VectorClock::covers(const VectorClock& other) const {
  for (std::size_t pe = 0; pe < other.parts_.size(); ++pe) {
    const Part& mine = part(pe);
    const Part& theirs = other.parts_[pe];
    if (mine.launch > theirs.launch) continue;
    if (mine.launch < theirs.launch || !tree_covers(mine.ticks.get(), theirs.ticks.get())) {
      return false;
    }
  }
  return true;
}

void VectorClock::add(const Timestamp& timestamp) {
  if (knows(timestamp)) return;
  add_launches_before(timestamp.pe, timestamp.launch);
  Part& known = grown_part(timestamp.pe);
  known.ticks = with_tick(known.ticks.get(), timestamp.block, timestamp.tick);
}

void VectorClock::add_launches_before(int pe, std::int64_t launch) {
  if (!knows_before(pe, launch)) grown_part(pe) = {launch};
}

void VectorClock::join(const VectorClock& other) {
  if (other.parts_.size() > parts_.size()) parts_.resize(other.parts_.size());
  for (std::size_t pe = 0; pe < other.parts_.size(); ++pe) {
    Part& mine = parts_[pe];
    const Part& theirs = other.parts_[pe];
    if (theirs.launch > mine.launch) {
      mine = theirs;
    } else if (theirs.launch == mine.launch) {
      mine.ticks = joined(mine.ticks.get(), theirs.ticks.get());
    }
  }
}

VectorClock VectorClock::vote(std::span<const Vote> votes, std::uint64_t slack) {
  VectorClock result;
  std::size_t pes = 0;
  for (const Vote& vote : votes) pes = std::max(pes, vote.clock->parts_.size());
  for (std::size_t pe = 0; pe < pes; ++pe) {
    std::vector<Ballot<std::int64_t>> launches;
    for (const Vote& vote : votes) launches.push_back({vote.clock->part(pe).launch, vote.weight});
    // Those who know a later launch know every block of the chosen one.
    std::uint64_t left = slack;
    const std::optional<std::int64_t> launch = greatest_carried(launches, left, std::identity{});
    if (!launch) break;
    std::vector<Ballot<const Node*>> trees;
    for (const Vote& vote : votes) {
      const Part& known = vote.clock->part(pe);
      if (known.launch == *launch && known.ticks) trees.push_back({known.ticks.get(), vote.weight});
    }
    result.grown_part(pe) = {*launch, voted(std::move(trees), left)};
  }
  return result;
}

}  // namespace tilewire::cpu::check
