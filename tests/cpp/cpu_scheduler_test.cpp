#include <chrono>
#include <thread>

#include "cpu/world_state.h"
#include "cpu_harness.h"
#include "support/format.h"

namespace tilewire::cpu {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::Eq;

using Errors = std::vector<std::optional<Error>>;

/// PEs that each have a copy of one symmetric array, `flags`.
class Pes {
 public:
  Pes(int n_pes, std::size_t flags, double timeout_seconds = 60)
      : world(sync::make_thread_rendezvous(n_pes, timeout_seconds)),
        state(*world),
        copies(n_pes, Ints(flags)),
        epochs(n_pes) {}

  void launch(int pe, const Program& program, std::int32_t blocks, std::int32_t number = 0) {
    const auto address = [](const Ints& copy) {
      return reinterpret_cast<std::intptr_t>(copy.values.data());
    };
    std::vector<std::int64_t> offsets;
    for (const Ints& copy : copies) offsets.push_back(address(copy) - address(copies[pe]));
    const ir::Symmetric symmetric{offsets, &epochs[pe]};
    cpu::launch(program, {copies[pe].argument(&symmetric), scalar(number)}, blocks, {&state, pe});
  }

  void barrier(int pe, std::string_view what) {
    world->all_gather(pe, {.size = world->n_pes()}, what, "", {});
  }

  Errors run(const std::function<void(int)>& main) {
    Errors errors(copies.size());
    std::vector<std::thread> threads;
    for (int pe = 0; pe < world->n_pes(); ++pe) {
      threads.emplace_back([&, pe] {
        errors[pe] = error_of([&] { main(pe); });
        world->finish(pe);
      });
    }
    for (std::thread& thread : threads) thread.join();
    return errors;
  }

  /// Runs, and gives the error that killed the world.
  std::optional<Error> first_error(const std::function<void(int)>& main) {
    const Errors errors = run(main);
    return world->failure() ? errors[world->failure()->pe] : std::nullopt;
  }

  std::unique_ptr<sync::Rendezvous> world;
  WorldState state;
  std::vector<Ints> copies;
  std::vector<std::uint32_t> epochs;
};

Program program_of(const std::string& body, const std::string& hints = "") {
  return Program(kernel_of("(%flags: array<int32, 1>, %n: int32) " + hints + R"( {
    %0: int32 = constant value=0
    %1: int32 = constant value=1
    %true: bool_ = constant value=1
    %block: int32 = block_id
    %blocks: int32 = grid_size
    )" + body + "\nyield\n}"));
}

/// Sets this block's flag on PE `n` to the epoch, and waits for its own.
const std::string kExchange = R"(
    %epoch: int32 = epoch %flags
    %remote: array<int32, 1> = peer %flags, %n @7
    signal %remote, %block, %epoch combine=set @7
    %seen: int32 = wait %flags, %block, %epoch @7)";

/// Counts the block in, and polls until the count is `n`.
const std::string kSpinUntilAllArrive = R"(
    %before: int32 = atomic %flags, %0, %true, %1 combine=add order=acq_rel scope=device
    loop @7 {
      %count: int32[1] = load %flags, %0 order=acquire scope=device
      %scalar: int32 = reshape %count
      %all: bool_ = compare %scalar, %n compare=ge
      if %all {
        break
      } else {
        yield
      }
      continue
    })";

const std::string kWaitForLastBlock = R"(
    %last: int32 = sub %blocks, %1
    signal %flags, %block, %1
    %seen: int32 = wait %flags, %last, %1 @7)";

std::string all_reduce_of(const std::string& type, const std::string& combine = "add") {
  return format("%x: {0} = constant value=1\n%y: {0} = all_reduce %x combine={1} @7", type,
                combine);
}

TEST(CpuScheduler, EveryBlockRunsOnce) {
  const Program program = program_of(R"(
    %y: int32 = block_id axis=1
    %z: int32 = block_id axis=2
    %height: int32 = grid_size axis=1
    %plane: int32 = mul %z, %height
    %row: int32 = add %plane, %y
    %first: int32 = mul %row, %blocks
    %id: int32 = add %first, %block
    %old: int32 = atomic %flags, %id, %true, %1 combine=add order=relaxed scope=device)");
  Ints counts(std::size_t{101} * 37 * 11);
  const std::vector arguments{counts.argument(), scalar(0)};
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i)
    threads.emplace_back([&] { program.launch(arguments, {101, 37, 11}); });
  for (std::thread& thread : threads) thread.join();
  program.launch(arguments, {5, 0, 5});
  EXPECT_THAT(counts.values, Each(4));
}

TEST(CpuScheduler, SixtyFourPesSignalRoundARing) {
  const Program program = program_of(kExchange);
  Pes pes(64, 8);
  const Errors errors = pes.run([&](int pe) {
    for (int round = 0; round < 5; ++round) pes.launch(pe, program, 8, (pe + 1) % 64);
  });
  EXPECT_THAT(errors, Each(Eq(std::nullopt)));
  EXPECT_THAT(pes.epochs, Each(5));
  for (const Ints& copy : pes.copies) EXPECT_THAT(copy.values, Each(5));
}

TEST(CpuScheduler, AGridBeyondTheResidentBlocksWaitsForALatePe) {
  const Program program = program_of(kExchange);
  const auto blocks = static_cast<std::int32_t>(5 * program.resident_blocks());
  Pes pes(2, blocks);
  const Errors errors = pes.run([&](int pe) {
    if (pe == 1) std::this_thread::sleep_for(100ms);
    pes.launch(pe, program, blocks, 1 - pe);
  });
  EXPECT_THAT(errors, Each(Eq(std::nullopt)));
  EXPECT_THAT(pes.copies[0].values, Each(1));
}

TEST(CpuScheduler, OnlyACooperativeKernelMayWaitForLaterBlocks) {
  const Program plain = program_of(kWaitForLastBlock);
  const Program cooperative = program_of(kWaitForLastBlock, "cooperative");
  const auto blocks = static_cast<std::int32_t>(plain.resident_blocks() + 1);
  Pes fine(1, blocks);
  fine.launch(0, cooperative, blocks);
  EXPECT_THAT(fine.copies[0].values, Each(1));

  const auto most = static_cast<std::int32_t>(cooperative.resident_blocks());
  EXPECT_THAT(error_of([&] { fine.launch(0, cooperative, most + 1); }),
              is_error(ErrorKind::argument_value, format("only {} can be resident", most)));
  EXPECT_THAT(error_of([&] { Pes(1, blocks).launch(0, plain, blocks); }),
              is_error(ErrorKind::deadlock, "only in a cooperative kernel"));
}

TEST(CpuScheduler, APollingLoopLetsOtherBlocksRun) {
  Ints count(1);
  launch(program_of(kSpinUntilAllArrive), {count.argument(), scalar(500)}, 500);
  EXPECT_EQ(count.values[0], 500);
}

TEST(CpuScheduler, APollingLoopHasADeadline) {
  EXPECT_THAT(error_of([] { Pes(1, 1, 0.05).launch(0, program_of(kSpinUntilAllArrive), 2, 3); }),
              is_error(ErrorKind::comm_timeout, "k.py:7: timed out after 0.05 s"));
}

TEST(CpuScheduler, AnInterruptEndsAnEndlessLoop) {
  Ints unused(1);
  const LaunchOptions options{.poll = [] { throw std::domain_error("interrupted"); }};
  EXPECT_THROW(
      launch(program_of("loop {\ncontinue\n}"), {unused.argument(), scalar(0)}, 9, options),
      std::domain_error);
}

TEST(CpuWorld, ADeadlockSaysWhoWaitsForWhat) {
  const Program program = program_of(kExchange);
  Pes pes(3, 1);
  const auto error = pes.first_error([&](int pe) {
    if (pe == 0) pes.launch(pe, program, 1, 1);
    if (pe == 1) pes.barrier(pe, "world.barrier()");
  });
  EXPECT_THAT(
      error,
      is_error(ErrorKind::deadlock,
               "PE 0, block (0, 0, 0) of kernel 'k' at k.py:7 waits for flags[0] >= 1, and saw 0\n"
               "  PE 1 waits for PEs 0, 2 to reach world.barrier()\n"
               "  PE 2 has finished"));
}

TEST(CpuWorld, AWaitForARunningPeTimesOutAndStopsIt) {
  const Program program = program_of(kExchange);
  Pes pes(2, 1, 0.05);
  const Errors errors = pes.run([&](int pe) {
    while (pe == 1 && !pes.world->failure()) std::this_thread::sleep_for(1ms);
    pes.launch(pe, program, 1, 1 - pe);
  });
  EXPECT_THAT(errors[0],
              is_error(ErrorKind::comm_timeout,
                       "k.py:7: timed out after 0.05 s of waiting for flags[0] >= 1, and saw 0"));
  EXPECT_THAT(errors[1], is_error(ErrorKind::peer_failed, "PE 1 stops because PE 0 failed"));
}

TEST(CpuWorld, BarriersNeverRaiseAFalseAlarm) {
  Pes pes(8, 1);
  std::vector<int> rounds(8);
  const Errors errors = pes.run([&](int pe) {
    for (int round = 1; round <= 100; ++round) {
      rounds[pe] = round;
      pes.barrier(pe, "the first barrier");
      EXPECT_THAT(rounds, Each(round));
      pes.barrier(pe, "the second barrier");
    }
  });
  EXPECT_THAT(errors, Each(Eq(std::nullopt)));
}

TEST(CpuWorld, APeOrAFlagOutOfRangeIsAnError) {
  const Program program = program_of(kExchange);
  EXPECT_THAT(error_of([&] { Pes(1, 1).launch(0, program, 1, 1); }),
              is_error(ErrorKind::comm, "k.py:7: pe 1 is out of range"));
  EXPECT_THAT(
      error_of([&] { Pes(1, 1).launch(0, program, 2, 0); }),
      is_error(ErrorKind::comm,
               "block (1, 0, 0) of kernel 'k' at k.py:7: the flag flags[1] is out of range"));
}

TEST(CpuWorld, AllReduceMatchesCallsInOrder) {
  const Program program = program_of(R"(
    %me: int32 = my_pe
    %total: int32 = for %0, %n, %1, %block (%i: int32, %sum: int32) {
      %mine: int32 = mul %me, %i
      %all: int32 = all_reduce %mine
      %more: int32 = add %sum, %all
      continue %more
    }
    signal %flags, %block, %total combine=set)");
  const auto blocks = static_cast<std::int32_t>(2 * program.resident_blocks());
  Pes pes(3, blocks);
  EXPECT_THAT(pes.run([&](int pe) { pes.launch(pe, program, blocks, 5); }), Each(Eq(std::nullopt)));
  for (const Ints& copy : pes.copies) {
    for (int block = 0; block < blocks; ++block) ASSERT_EQ(copy.values[block], block + 3 * 10);
  }
}

TEST(CpuWorld, PesThatDisagreeOnACollectiveAreToldAtOnce) {
  const Program usual = program_of(all_reduce_of("int32[4]"));
  const auto error_with = [&](const Program& other, std::int32_t blocks) {
    Pes pes(3, 1);
    return pes.first_error(
        [&](int pe) { pes.launch(pe, pe == 0 ? other : usual, pe == 0 ? blocks : 1); });
  };
  EXPECT_THAT(error_with(program_of(all_reduce_of("int32[2x2]")), 1),
              is_error(ErrorKind::comm, "all_reduce(int32[2, 2], op='sum')"));
  EXPECT_THAT(error_with(program_of(all_reduce_of("uint32[4]")), 1),
              is_error(ErrorKind::comm, "uint32[4]"));
  EXPECT_THAT(error_with(program_of(all_reduce_of("int32[4]", "max")), 1),
              is_error(ErrorKind::comm, "op='max'"));
  EXPECT_THAT(error_with(usual, 2), is_error(ErrorKind::comm, "equal grids"));
}

}  // namespace
}  // namespace tilewire::cpu
