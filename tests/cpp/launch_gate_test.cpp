#include "comm/gpu/launch_gate.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <stdexcept>

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;

/// A launch that another thread has taken to the gate. Its first poll shows that it is held.
class HeldLaunch {
 public:
  HeldLaunch(LaunchGate& gate, int pe, std::function<void()> submit)
      : done_(std::async(std::launch::async, [&gate, pe, this, submit = std::move(submit)] {
          gate.pass(pe, submit, [this] {
            polled_ = true;
            polled_.notify_one();
          });
        })) {
    polled_.wait(false);
  }

  void finish() { done_.get(); }

 private:
  std::atomic<bool> polled_ = false;
  std::future<void> done_;
};

TEST(LaunchGate, SubmitsEveryHeldLaunchBeforeAnyPeGoesOn) {
  LaunchGate gate(2, 1h);
  std::atomic<int> submitted = 0;
  HeldLaunch first(gate, 0, [&] { ++submitted; });
  EXPECT_EQ(submitted, 0);
  gate.pass(
      1, [&] { ++submitted; }, [] {});
  EXPECT_EQ(submitted, 2);
  first.finish();
}

TEST(LaunchGate, OpensOnceTheOthersHaveEndedOrWaitInALaterCollective) {
  LaunchGate gate(3, 1h);
  for (int pe = 0; pe < 3; ++pe) gate.note_host_collective(pe, 0, 3);
  std::atomic<bool> submitted = false;
  HeldLaunch launch(gate, 0, [&] { submitted = true; });
  gate.note_end(1);
  EXPECT_FALSE(submitted);
  gate.note_host_collective(2, 0, 3);
  EXPECT_TRUE(submitted);
  launch.finish();
}

TEST(LaunchGate, StaysShutWhileAnotherTeamCanLeaveItsCollective) {
  LaunchGate gate(3, 1h);
  gate.note_host_collective(1, 7, 2);
  gate.note_host_collective(2, 7, 2);
  std::atomic<bool> submitted = false;
  HeldLaunch launch(gate, 0, [&] { submitted = true; });
  gate.note_host_collective(1, 7, 2);
  EXPECT_FALSE(submitted);
  gate.note_host_collective(2, 0, 3);
  EXPECT_TRUE(submitted);
  launch.finish();
}

TEST(LaunchGate, OpensForAPeThatIsStuckBehindItsStream) {
  LaunchGate gate(2, 1h);
  gate.note_draining(1, true);
  bool submitted = false;
  gate.pass(
      0, [&] { submitted = true; }, [] {});
  EXPECT_TRUE(submitted);
}

TEST(LaunchGate, HoldsALaunchThatLacksItsPartnerBehindAStreamThatIsMerelySlow) {
  LaunchGate gate(2, 1h);
  const ChannelUse collective{.targets = 0b11, .waits = true};
  gate.note_draining(1, true);
  int polls = 0;
  int submitted_after = 0;
  // The polls take longer than any stream that counts as prompt.
  gate.pass(
      0, [&] { submitted_after = polls; },
      [&] {
        if (++polls == 20) gate.note_capture();
      },
      0, {&collective, 1});
  EXPECT_EQ(submitted_after, 20);
}

/// PE 0 waits for a signal that no launch has sent, and PE 1 for nothing that the gate can see.
class DeferredLaunch : public testing::Test {
 protected:
  /// Returns once the launch of PE 1 has been submitted.
  std::future<void> launch_both(LaunchGate& gate) {
    auto first = std::async(std::launch::async, [&] {
      gate.pass(
          0, [&] { ++submitted_; }, [&] { ++polls_; }, 1, {&kReceive, 1});
    });
    gate.pass(
        1, [] {}, [] {}, 2);
    return first;
  }

  static constexpr ChannelUse kReceive{.channel = 1, .waits = true};
  std::atomic<int> submitted_ = 0;
  std::atomic<int> polls_ = 0;
};

TEST_F(DeferredLaunch, GoesWithItsSignalWhileTheSenderIsStillBusy) {
  LaunchGate gate(2, 1h, {}, [] { return true; });
  std::future<void> first = launch_both(gate);
  EXPECT_EQ(submitted_, 0);
  const ChannelUse send{.channel = 1, .targets = only(0)};
  gate.note_signals(1, {&send, 1});
  EXPECT_EQ(submitted_, 1);
  first.get();
}

TEST_F(DeferredLaunch, GoesWhenNoPeCompilesOrComesAndIsNotDeferredAgain) {
  constexpr int kPollsOfACompile = 20;
  LaunchGate gate(
      2, 100ms, [] { return true; }, [&] { return polls_ < kPollsOfACompile; });
  launch_both(gate).get();
  EXPECT_GE(polls_, kPollsOfACompile);
  std::future<void> again = launch_both(gate);
  EXPECT_EQ(submitted_, 2);
  again.get();
}

TEST(LaunchGate, TimesOut) {
  LaunchGate gate(2, 1ms);
  bool submitted = false;
  gate.pass(
      0, [&] { submitted = true; }, [] {});
  EXPECT_TRUE(submitted);
}

TEST(LaunchGate, GivesAnErrorToThePeWhoseLaunchThrewIt) {
  LaunchGate gate(2, 1h);
  HeldLaunch failing(gate, 0, [] { throw std::range_error("refused"); });
  EXPECT_NO_THROW(gate.pass(
      1, [] {}, [] {}));
  EXPECT_THROW(failing.finish(), std::range_error);
}

TEST(LaunchGate, ForgetsALaunchWhosePollThrew) {
  LaunchGate gate(2, 1h);
  bool submitted = false;
  const std::function<void()> submit = [&] { submitted = true; };
  EXPECT_THROW(gate.pass(0, submit, [] { throw std::range_error("dead"); }), std::range_error);
  gate.note_end(1);
  EXPECT_FALSE(submitted);
}

}  // namespace
}  // namespace tilewire::comm
