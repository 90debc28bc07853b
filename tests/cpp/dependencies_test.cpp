#include "comm/gpu/dependencies.h"

#include <gtest/gtest.h>

namespace tilewire::comm {
namespace {

constexpr ChannelUse kReceive{.channel = 1, .waits = true};

constexpr ChannelUse collective(std::int64_t team, PeSet members) { return {-team, members, true}; }
constexpr ChannelUse send(PeSet targets) { return {kReceive.channel, targets}; }

class DependenciesTest : public testing::Test {
 protected:
  void submit(int pe, ChannelUse use) {
    dependencies_.propose(pe, 0, {&use, 1});
    dependencies_.note_submitted({only(pe), true}, 0);
  }

  /// Holds a launch of each PE that is named, and submits the chosen.
  std::pair<PeSet, bool> choose(const std::map<int, std::vector<ChannelUse>>& launches) {
    PeSet held = 0;
    for (const auto& [pe, uses] : launches) {
      dependencies_.propose(pe, 0, uses);
      held |= only(pe);
    }
    const Dependencies::Choice choice = dependencies_.choose(held);
    dependencies_.note_submitted(choice, held);
    return {choice.pes, choice.can_end};
  }

  static std::pair<PeSet, bool> can_end(PeSet pes) { return {pes, true}; }
  static std::pair<PeSet, bool> guessed(PeSet pes) { return {pes, false}; }

 private:
  Dependencies dependencies_{sync::kMaxPes};
};

TEST_F(DependenciesTest, ATeamGoesOnlyWithAllItsMembers) {
  const ChannelUse first = collective(1, 0b0011);
  const ChannelUse second = collective(2, 0b1110);
  EXPECT_EQ(choose({{0, {first}}, {1, {first}}, {2, {second}}, {3, {second}}}), can_end(0b0011));
  EXPECT_EQ(choose({{1, {second}}, {2, {second}}, {3, {second}}}), can_end(0b1110));
}

TEST_F(DependenciesTest, TheLastPesOfTheLargestWorldAreTheirOwn) {
  const ChannelUse whole = collective(1, only(63) | only(71));
  const ChannelUse lacking = collective(2, only(7) | only(64));
  EXPECT_EQ(choose({{7, {lacking}}, {63, {whole}}, {71, {whole}}}), can_end(whole.targets));
  EXPECT_EQ(choose({{7, {lacking}}, {64, {lacking}}}), can_end(lacking.targets));
}

TEST_F(DependenciesTest, AMemberThatAlsoNeedsAnotherTeamHoldsItsOwnBack) {
  const ChannelUse pair = collective(1, 0b0011);
  const ChannelUse across = collective(2, 0b0110);
  const ChannelUse rest = collective(3, 0b1100);
  EXPECT_EQ(choose({{0, {pair}}, {1, {pair, across}}, {2, {rest}}, {3, {rest}}}), can_end(0b1100));
}

TEST_F(DependenciesTest, EachWaitReadsOneSignalOfEverySender) {
  submit(0, send(0b0100));
  submit(0, send(0b0100));
  submit(1, send(0b0100));
  for (int wait = 0; wait < 2; ++wait) {
    EXPECT_EQ(choose({{2, {kReceive}}}), can_end(0b0100));
  }
  EXPECT_EQ(choose({{2, {kReceive}}, {3, {kReceive}}}), guessed(0b1100));
}

TEST_F(DependenciesTest, AWaitThatLacksSomeOfItsSignalsGoesAfterTheOthers) {
  const ChannelUse gather{.channel = kReceive.channel, .waits = true, .count = 2};
  submit(1, send(0b0101));
  EXPECT_EQ(choose({{0, {gather}}, {2, {kReceive}}}), can_end(0b0100));
  submit(2, send(0b1001));
  EXPECT_EQ(choose({{0, {gather}}, {3, {kReceive}}}), can_end(0b0001));
}

TEST_F(DependenciesTest, OnlyALaunchWhoseNeedsAreKnownOvertakesADeferredOne) {
  const ChannelUse counted{.channel = kReceive.channel, .waits = true, .count = 2};
  for (int signal = 0; signal < 3; ++signal) submit(0, send(0b0100));
  EXPECT_EQ(choose({{2, {kReceive}}, {3, {kReceive}}}), can_end(0b0100));
  EXPECT_EQ(choose({{2, {counted}}, {3, {kReceive}}}), can_end(0b0100));
  EXPECT_EQ(choose({{2, {kReceive}}, {3, {kReceive}}}), guessed(0b1000));
}

TEST_F(DependenciesTest, AHeldSenderGoesWithItsReceiver) {
  submit(0, send(0b0010));
  const ChannelUse unanswered{.channel = 2, .waits = true};
  EXPECT_EQ(choose({{1, {kReceive}}, {2, {send(0b0010), unanswered}}, {3, {kReceive}}}),
            can_end(0b0110));
}

TEST_F(DependenciesTest, ALaunchThatLacksAPartnerGoesLast) {
  const ChannelUse pair = collective(1, 0b0011);
  EXPECT_EQ(choose({{0, {pair}}, {1, {kReceive}}}), guessed(0b0010));
  EXPECT_EQ(choose({{0, {pair}}}), guessed(0b0001));
}

}  // namespace
}  // namespace tilewire::comm
