// Runs random correct programs on a model of a GPU, where a load waits for all running kernels.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <random>

#include "comm/gpu/dependencies.h"

namespace tilewire::comm {
namespace {

constexpr int kPes = 4;
constexpr PeSet kEveryone = only(kPes) - 1;
constexpr int kSeeds = 2000;

/// Adds `value` to the flag of each of `targets`, or with none waits for its own to reach that.
struct Access {
  std::int64_t channel;
  PeSet targets;
  std::int64_t value;
};

struct Call {
  enum Kind { launch, load, synchronize } kind = launch;
  std::uint32_t kernel = 0;
  std::vector<Access> accesses;
  std::vector<ChannelUse> uses;
};

using Program = std::array<std::vector<Call>, kPes>;
using Flags = std::map<std::pair<int, std::int64_t>, std::int64_t>;  // by PE and channel

struct Mix {
  bool has_flags = false;
  bool has_loads = false;
  int steps = 1;
};

/// Writes one event after another, each waiting only for earlier ones, so the program is correct.
class Writer {
 public:
  Writer(int seed, Mix mix) {
    for (int step = 0; step < mix.steps; ++step) {
      random_.seed(seed);
      kernels_ = 0;
      for (int event = 0; event < 12; ++event) {
        const int pe = below(kPes);
        if (!mix.has_flags || below(5) == 0) {
          add_collective(only(pe) | only((pe + 1) % kPes) | below(kEveryone), mix);
        } else {
          below(2) == 0 ? add_signal(pe, mix) : add_wait(pe, mix);
        }
      }
      for (std::vector<Call>& calls : program_) calls.push_back({Call::synchronize});
    }
  }

  [[nodiscard]] const Program& program() const { return program_; }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  void add_collective(PeSet team, Mix mix) {
    const auto channel = -static_cast<std::int64_t>(team);
    for (int pe = 0; pe < kPes; ++pe) {
      if ((team & only(pe)) == 0) continue;
      Call& call = next_launch(pe, mix);
      const std::int64_t arrivals = sent_[{pe, channel}] += size_of(team);
      add(call, {channel, team, 1}, {channel, team, true, 0, team});
      call.accesses.push_back({channel, 0, arrivals});
    }
  }

  /// The host cannot tell how much a launch adds, nor always to whom.
  void add_signal(int pe, Mix mix) {
    const int target = below(kPes);
    const Access access{1 + below(2), only(target), 1 + below(2)};
    const PeSet seen = below(4) == 0 ? kEveryone : access.targets;
    sent_[{target, access.channel}] += access.value;
    add(next_launch(pe, mix), access, {access.channel, seen, false, 0, kEveryone});
  }

  /// Nor can it always tell the awaited value, which may be what the flag held at first.
  void add_wait(int pe, Mix mix) {
    const std::int64_t channel = 1 + below(2);
    const std::int64_t value = sent_[{pe, channel}];
    const std::int64_t seen = below(2) * value;
    add(next_launch(pe, mix), {channel, 0, value}, {channel, 0, true, seen, kEveryone});
  }

  Call& next_launch(int pe, Mix mix) {
    std::vector<Call>& calls = program_[pe];
    const bool fuses = below(2) == 0 && mix.has_flags;
    if (fuses && !calls.empty() && calls.back().kind == Call::launch) return calls.back();
    if (below(6) == 0) calls.push_back({Call::synchronize});
    if (below(3) == 0 && mix.has_loads) calls.push_back({Call::load});
    return calls.emplace_back(Call{Call::launch, static_cast<std::uint32_t>(++kernels_)});
  }

  static void add(Call& call, Access access, ChannelUse use) {
    call.accesses.push_back(access);
    const auto found = std::ranges::find(call.uses, use.channel, &ChannelUse::channel);
    if (found == call.uses.end()) return call.uses.push_back(use);
    found->targets |= use.targets;
    found->waits = found->waits || use.waits;
    found->count = std::max(found->count, use.count);
  }

  std::mt19937 random_;
  Program program_;
  Flags sent_;
  int kernels_ = 0;
};

/// Asks `Dependencies` what `LaunchGate` does, with a count of stalls in place of its clock.
class Machine {
 public:
  enum class Rule { all_together, forecast };

  Machine(const Program& program, Rule rule) : program_(program), rule_(rule) {
    while (release_deferred() || advance() || open_gate()) {
    }
  }

  [[nodiscard]] bool has_ended() const { return those_at(std::nullopt) == kEveryone; }
  /// How often a deferred launch went only because nothing else could.
  [[nodiscard]] int stalls() const { return stalls_; }
  /// The most times that a launch of one kernel was deferred and then went as a guess.
  [[nodiscard]] int most_misjudgments() const { return most_misjudgments_; }

 private:
  bool advance() {
    for (int pe = 0; pe < kPes; ++pe) {
      if (advance_stream(pe)) return true;
    }
    for (int pe = 0; pe < kPes; ++pe) {
      if (advance_host(pe)) return true;
    }
    return false;
  }

  bool advance_stream(int pe) {
    if (streams_[pe].empty()) return false;
    const auto [channel, targets, value] = streams_[pe].front();
    if (targets == 0 && flags_[{pe, channel}] < value) return false;
    for (int target = 0; target < kPes; ++target) {
      if ((targets & only(target)) != 0) flags_[{target, channel}] += value;
    }
    streams_[pe].pop_front();
    return true;
  }

  bool advance_host(int pe) {
    if (((held_ | those_at(std::nullopt)) & only(pe)) != 0) return false;
    const Call& call = program_[pe][next_[pe]];
    if (call.kind == Call::launch) {
      dependencies_.propose(pe, call.kernel, call.uses);
      if (std::ranges::any_of(call.uses, &ChannelUse::waits)) {
        held_ |= only(pe);
        return true;
      }
      return submit({only(pe), true}, 0);
    }
    const bool is_done = call.kind == Call::load
                             ? std::ranges::all_of(streams_, &std::deque<Access>::empty)
                             : streams_[pe].empty();
    if (is_done && call.kind == Call::synchronize) dependencies_.note_drained(pe);
    next_[pe] += is_done ? 1 : 0;
    return is_done;
  }

  bool release_deferred() { return submit(dependencies_.choose_deferred(held_), held_); }

  bool open_gate() {
    if (held_ == 0) return false;
    const PeSet deferred = dependencies_.deferred(held_);
    if (those_at(Call::load) != 0) {
      stalls_ += deferred != 0 ? 1 : 0;
      return submit({deferred}, held_);
    }
    return submit(
        rule_ == Rule::forecast ? dependencies_.choose(held_) : Dependencies::Choice{held_}, held_);
  }

  bool submit(Dependencies::Choice choice, PeSet held) {
    if (choice.pes == 0) return false;
    for (int pe = 0; pe < kPes; ++pe) {
      if ((choice.pes & only(pe)) == 0) continue;
      const Call& call = program_[pe][next_[pe]++];
      streams_[pe].insert(streams_[pe].end(), call.accesses.begin(), call.accesses.end());
      if (choice.can_end || dependencies_.deferred(only(pe)) == 0) continue;
      most_misjudgments_ = std::max(most_misjudgments_, ++misjudgments_[call.kernel]);
    }
    dependencies_.note_submitted(choice, held);
    held_ &= ~choice.pes;
    return true;
  }

  /// The PEs whose next call is of this kind; with none, those that have ended.
  [[nodiscard]] PeSet those_at(std::optional<Call::Kind> kind) const {
    PeSet pes = 0;
    for (int pe = 0; pe < kPes; ++pe) {
      const bool has_more = next_[pe] < program_[pe].size();
      if (has_more ? kind == program_[pe][next_[pe]].kind : !kind) pes |= only(pe);
    }
    return pes;
  }

  const Program& program_;
  Rule rule_;
  Dependencies dependencies_{kPes};
  std::array<std::size_t, kPes> next_{};
  std::array<std::deque<Access>, kPes> streams_;
  Flags flags_;
  PeSet held_ = 0;
  int stalls_ = 0;
  std::map<std::uint32_t, int> misjudgments_;  // by kernel
  int most_misjudgments_ = 0;
};

using Rule = Machine::Rule;

TEST(DependenciesProperty, CollectivesOnAnyTeamsEndWhereverCodeIsLoaded) {
  int rescued = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Writer writer(seed, {.has_loads = true});
    const Machine machine(writer.program(), Rule::forecast);
    ASSERT_TRUE(machine.has_ended()) << "seed " << seed;
    ASSERT_EQ(machine.stalls(), 0) << "seed " << seed;
    rescued += Machine(writer.program(), Rule::all_together).has_ended() ? 0 : 1;
  }
  EXPECT_GT(rescued, kSeeds / 2);
}

TEST(DependenciesProperty, LoadedProgramsEndAndPayForAWrongForecastOnce) {
  int misjudged = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Writer writer(seed, {.has_flags = true, .steps = 4});
    const Machine machine(writer.program(), Rule::forecast);
    ASSERT_TRUE(machine.has_ended()) << "seed " << seed;
    ASSERT_LE(machine.most_misjudgments(), 1) << "seed " << seed;
    misjudged += machine.most_misjudgments();
  }
  EXPECT_GT(misjudged, kSeeds / 2);
}

/// A launch that overtakes can be misjudged too, where the host cannot tell whom a launch signals.
/// Such programs are rare, and the plain schedule loses far more.
TEST(DependenciesProperty, AProgramThatLoadsCodeIsRescuedFarMoreOftenThanItIsLost) {
  int rescued = 0;
  int lost = 0;
  for (int seed = 0; seed < 3 * kSeeds; ++seed) {
    const Writer writer(seed, {.has_flags = true, .has_loads = true});
    const bool ends_plainly = Machine(writer.program(), Rule::all_together).has_ended();
    const bool ends = Machine(writer.program(), Rule::forecast).has_ended();
    rescued += ends && !ends_plainly ? 1 : 0;
    lost += ends_plainly && !ends ? 1 : 0;
  }
  EXPECT_LT(500 * lost, rescued);
}

}  // namespace
}  // namespace tilewire::comm
