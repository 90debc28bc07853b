// Channels between PEs through the public API, on the CPU.

#include <fstream>

#include "channel_programs.h"
#include "cpu_harness.h"
#include "cuda/launch/interface.h"
#include "runtime/kernel_file.h"

namespace tilewire::channel_programs {
namespace {

using cpu::error_of;
using cpu::is_error;

constexpr const char* kStored = STORED_FILES "/kernels-1-channels.tw";

void run_checked(int n_pes, const std::function<void(const World&)>& main) {
  run(main, {.n_pes = n_pes, .backend = Backend::cpu, .check = true});
}

TEST(Channels, TakeAnyShapeInAWorldOrATeam) {
  const Kernels kernels;
  for (const int n_pes : {1, 4}) {
    run_checked(n_pes, [&](const World& world) {
      for (const Team& team : {Team(world), world.split_2d(3).first}) {
        for (const int share : {8, 136, 0, 16}) EXPECT_EQ(wrong_kernels(team, kernels, share), "");
      }
    });
  }
}

TEST(Channels, ServeStoredKernels) {
  const Kernels kernels = load_kernels(kStored);
  run_checked(2, [&](const World& world) {
    for (const int share : {8, 136}) EXPECT_EQ(wrong_kernels(world, kernels, share), "");
  });
}

TEST(Channels, AStoredCubinStillFillsTheSmsForItsTransfers) {
  std::vector<runtime::ExportedVariant> variants = runtime::read_kernel_file(kStored);
  const auto program = std::make_shared<cuda::Program>();
  program->interface = std::make_shared<cuda::Interface>(cuda::Interface{.fills_sms = true});
  variants[0].compiled.push_back({{}, program});
  const std::string path = testing::TempDir() + "/channels-" + std::to_string(getpid()) + ".tw";
  std::ofstream(path, std::ios::binary) << runtime::encode_kernel_file(variants);
  EXPECT_TRUE(runtime::read_kernel_file(path)[0].compiled.at(0).program->interface->fills_sms);
  std::filesystem::remove(path);
}

TEST(Channels, KeepTheirMemoryWhenTheWorkspaceGrows) {
  const Kernels kernels;
  run_checked(2, [&](const World& world) {
    std::vector<int> shard(4, world.my_pe() + 1), out(8);
    const Channel early = world.gathered(ArrayRef(shard, {1, 4}));
    (void)world.gathered({1 << 20, 4}, DType::int32);
    kernels.gather.launch(nullptr, 1, {early, ArrayRef(out, {2, 4})});
    EXPECT_THAT(out, testing::ElementsAre(1, 1, 1, 1, 2, 2, 2, 2));
  });
}

TEST(Channels, RefuseAnArgumentOfAnotherKind) {
  const Kernels written, stored = load_kernels(kStored);
  run_checked(2, [&](const World& world) {
    const SymmetricArray x = world.zeros(kTile, DType::int32);
    const auto refusal = [&](const Kernel& kernel, const std::vector<Argument>& arguments) {
      return error_of([&] { kernel.launch(nullptr, 1, arguments); });
    };
    const SumChannel sums = world.scattered_sum(kTile, DType::int32, kTile);
    EXPECT_THAT(refusal(written.pass_on, {x, sums, x}),
                is_error(ErrorKind::argument_type, "a channel from Team::queue"));
    EXPECT_THAT(refusal(written.pass_on, {sums, sums, x}),
                is_error(ErrorKind::argument_type, "it must be an array"));
    EXPECT_THAT(refusal(stored.pass_on, {x, sums, x}),
                is_error(ErrorKind::argument_value,
                         "\"queue\" of pass_on(): it was exported for another kind"));
    EXPECT_THAT(refusal(stored.pass_on, {x, x, x}),
                is_error(ErrorKind::argument_type, "it must be a channel"));
    EXPECT_THAT(refusal(stored.pass_on, {x}),
                is_error(ErrorKind::argument_type, "pass_on(x, queue, out) takes 3 arguments"));
    EXPECT_THAT(refusal(stored.gather, {world.gathered(world.zeros(kTile, DType::int8)), x}),
                is_error(ErrorKind::argument_value, "int32 with 2 axes in its buffer"));
    EXPECT_THAT(error_of([&] {
                  (void)world.queue({{{16}, DType::int32}}, {});
                }),
                is_error(ErrorKind::argument_value, "slots must be at least 1"));
  });
}

TEST(Channels, ATransferCannotAssignToTheBlocksVariables) {
  const Kernel kernel("k", [](const Array& out) {
    Tile last = 0;
    comm::transfers(4, [&](Tile i) { last = i; });
    store(out, {0}, last);
  });
  std::vector<int> out(1);
  const auto error = error_of([&] { kernel.launch(nullptr, 1, {out}); });
  EXPECT_THAT(error, is_error(ErrorKind::type, "cannot assign to an outer variable"));
  EXPECT_THAT(error, is_error(ErrorKind::type, __FILE__));
}

}  // namespace
}  // namespace tilewire::channel_programs
