// Worlds and exported kernels through the public API, on the CPU.

#include <dlpack/dlpack.h>

#include <fstream>
#include <sstream>

#include "cpu_harness.h"
#include "tilewire/tilewire.h"

namespace tilewire {
namespace {

using cpu::error_of;
using cpu::is_error;
using testing::ElementsAre;
using Ints = std::vector<std::int32_t>;

constexpr WorldOptions kChecked{.n_pes = 4, .backend = Backend::cpu, .check = true};

TEST(World, RunsEveryCollectiveInATeam) {
  const Kernel kernel("k", [](Array out, KernelTeam team) {
    const Tile mine = full({1}, comm::my_pe() + 1, DType::int32);
    const Tile rows = (arange(comm::pe_rows(team)) * 10).expand_dims(1) + mine;
    store(out, {0}, comm::all_gather(mine, team).reshape({2}));
    store(out, {1}, comm::all_to_all(rows, team).reshape({2}));
    store(out, {4}, comm::reduce_scatter(rows, comm::ReduceOp::max, team));
    store(out, {5}, comm::broadcast(mine, 1, team));
    store(out, {6}, comm::all_reduce(mine, comm::ReduceOp::prod));
  });
  std::vector<Ints> results(4, Ints(7));
  run(
      [&](const World& world) {
        const auto [row, column] = world.split_2d(2);
        kernel.launch(world.stream(), 1, {results[world.my_pe()], column});
        EXPECT_EQ(column.translate(1, world), world.my_pe() % 2 + 2);
        EXPECT_EQ(world.split(1, 2, 2).has_value(), world.my_pe() % 2 == 1);
      },
      kChecked);
  EXPECT_THAT(results[0], ElementsAre(1, 3, 1, 3, 3, 3, 24));
  EXPECT_THAT(results[3], ElementsAre(2, 4, 12, 14, 14, 4, 24));
}

void add_to_everyone(Array sums, Array flags, bool waits) {
  for (int pe = 0; pe < comm::n_pes(); ++pe)
    comm::put_add(sums, {0}, arange(2) + comm::my_pe(), pe);
  comm::signal_all(flags, {0});
  if (waits) comm::wait(flags, {0}, comm::epoch(flags) * comm::n_pes());
  store(sums, {1}, load(sums, {0}, {2}));
}

TEST(World, SignalsOrderPutsAndTheCheckerSeesWhenTheyDoNot) {
  const Kernel kernel("k", add_to_everyone, {.names = {"sums"}});
  const auto main_that = [&](bool waits) {
    return [&, waits](const World& world) {
      const auto sums = world.zeros({4}, DType::int32), flags = world.zeros({1}, DType::int32);
      kernel.launch(world.stream(), 1, {sums, flags, waits});
      world.barrier();
      EXPECT_THAT(sums.to_vector<std::int32_t>(), ElementsAre(6, 10, 6, 10));
    };
  };
  run(main_that(true), kChecked);
  const auto error = error_of([&] { run(main_that(false), kChecked); });
  EXPECT_THAT(error, is_error(ErrorKind::race, "race on sums[0:2]"));
  EXPECT_THAT(error, is_error(ErrorKind::race, __FILE__));
}

TEST(World, TheFirstExceptionStopsAllAndReachesTheCaller) {
  const auto main = [](const World& world) {
    if (world.my_pe() == 2) throw std::out_of_range("no such luck");
    EXPECT_THAT(error_of([&] { world.barrier(); }),
                is_error(ErrorKind::peer_failed, "PE 2 failed: no such luck"));
  };
  EXPECT_THROW(run(main, kChecked), std::out_of_range);
}

TEST(World, AnArrayOutlivesItsWorldButAHandleDoesNot) {
  std::optional<SymmetricArray> kept;
  std::optional<Team> handle;
  run(
      [&](const World& world) {
        kept = world.array(Ints{1, 2}, {2}, DType::int32), handle = world;
      },
      {.n_pes = 1, .backend = Backend::cpu});
  EXPECT_THAT(kept->to_vector<std::int32_t>(), ElementsAre(1, 2));
  EXPECT_THAT(error_of([&] { handle->barrier(); }), is_error(ErrorKind::comm, "own PE's thread"));
  EXPECT_THAT(error_of([&] { (void)kept->to_vector<float>(); }),
              is_error(ErrorKind::argument_type, "holds int32, and not float32"));
  EXPECT_THAT(error_of([&] { kept->copy_from(Ints(3)); }),
              is_error(ErrorKind::argument_value, "3 values"));
}

TEST(World, PesThatDisagreeAreAllTold) {
  const auto main = [](const World& world) { (void)world.empty({world.my_pe()}, DType::int8); };
  EXPECT_THAT(error_of([&] { run(main, kChecked); }), is_error(ErrorKind::comm, "disagree"));
}

TEST(ArrayRef, ReadsADlpackTensor) {
  Ints values(8);
  std::int64_t shape[] = {2, 3};
  const DLTensor tensor{values.data(), {kDLCPU, 0}, 2, {kDLInt, 32, 1}, shape, nullptr, 8};
  const ArrayRef array = ArrayRef::from_dlpack(tensor).slice(1, 1, 3);
  EXPECT_EQ(array.data(), &values[3]);
  EXPECT_THAT(array.strides(), ElementsAre(3, 1));
  EXPECT_EQ(array.dtype(), DType::int32);
  EXPECT_EQ(array.size(), 4);
}

std::filesystem::path first_format() { return STORED_FILES "/kernels-1.tw"; }

TEST(ExportedKernel, TheFirstFormatStillRuns) {
  std::vector<float> x{1, 2, 3, 4, 5, 6}, out(6);
  Kernel::load(first_format(), "scale_rows")
      .launch(nullptr, 2, {ArrayRef(x, {2, 3}), ArrayRef(out, {2, 3}), 10});
  EXPECT_THAT(out, ElementsAre(10, 20, 30, 40, 50, 60));

  const Kernel total = Kernel::load(first_format(), "total");
  run(
      [&](const World& world) {
        Ints mine(4, world.my_pe());
        total.launch(world.stream(), 1, {mine});
        EXPECT_THAT(mine, testing::Each(6));
      },
      kChecked);
  Ints alone(4);
  EXPECT_THAT(error_of([&] { total.launch(nullptr, 1, {alone}); }),
              is_error(ErrorKind::comm, "a world of 4 PEs"));
}

TEST(ExportedKernel, RefusesArgumentsThatItWasNotCompiledFor) {
  const Kernel kernel = Kernel::load(first_format(), "scale_rows");
  std::vector<float> x(16);
  Ints integers(6);
  const ArrayRef good(x.data(), DType::float32, {2, 3});
  const auto refuses = [&](const ArrayRef& given, const std::string& reason) {
    EXPECT_THAT(error_of([&] {
                  kernel.launch(nullptr, 2, {given, good, 1.0});
                }),
                is_error(ErrorKind::argument_value,
                         "\"x\" of scale_rows(): it was exported for " + reason));
  };
  refuses(ArrayRef(integers, {2, 3}), "float32 with 2 axes");
  refuses({x.data(), DType::float32, {2, 4}}, "extent 3 along axis 1");
  refuses({x.data(), DType::float32, {2, 3}, {}, {1, 2}}, "stride 1 along axis 1");
  refuses({&x[1], DType::float32, {2, 3}}, "an address that is a multiple of 16");
  EXPECT_THAT(error_of([&] { Kernel::load(first_format()); }),
              is_error(ErrorKind::argument_value, "scale_rows, total"));
}

TEST(ExportedKernel, RefusesADamagedOrNewerFile) {
  std::ostringstream whole;
  whole << std::ifstream(first_format(), std::ios::binary).rdbuf();
  const std::string good = whole.str();
  const std::string path = testing::TempDir() + "/damaged-" + std::to_string(getpid()) + ".tw";
  const auto refuses = [&](const std::string& bytes, const char* reason) {
    std::ofstream(path, std::ios::binary) << bytes;
    EXPECT_THAT(error_of([&] { Kernel::load(path, "total"); }),
                is_error(ErrorKind::argument_value, reason));
  };
  const auto flipped = [&](std::size_t at) {
    return std::string(good).replace(at, 1, 1, static_cast<char>(good[at] ^ 2));
  };
  for (const std::size_t size : {std::size_t{0}, std::size_t{9}, std::size_t{30}, good.size() - 1})
    refuses(good.substr(0, size), "cut short");
  for (std::size_t at = 32; at < good.size(); at += good.size() / 50)
    refuses(flipped(at), "corrupt");
  refuses(good + "\n", "corrupt");
  refuses(flipped(16), "it has format 3");
  refuses(flipped(0), "did not write it");
  std::filesystem::remove(path);
  EXPECT_THAT(error_of([&] { Kernel::load(path); }),
              is_error(ErrorKind::argument_value, "No such file"));
}

}  // namespace
}  // namespace tilewire
