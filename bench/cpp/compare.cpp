// Times a kernel of examples/cpp interleaved with its Python version, and checks both results.
// ../groups/cpp.py runs it, and reads the JSON that it prints.

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "all_gather_matmul.h"
#include "remote_add.h"

namespace {

constexpr const char* kUsage =
    "Usage: compare FILE ARCH PES ROUNDS LAUNCHES WORK\n"
    "FILE holds the Python kernel, ARCH is cpu or the GPU's, and WORK is one of\n"
    "  remote_add LENGTH TILE\n"
    "  all_gather_matmul ROWS_OF_A_PE N K";

/// One for the C++ kernel, then one for the Python kernel.
template <class T>
using Pair = std::array<T, 2>;
constexpr Pair<const char*> kLanguages = {"C++", "Python"};

/// In [-1, 1). It depends on nothing else, so a PE can work out what another holds.
float noise(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = ((seed << 40) + index + 1) * 0x9e3779b97f4a7c15;  // SplitMix64
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return static_cast<float>(static_cast<std::int32_t>(bits >> 32) >> 8) * 0x1p-23F;
}

struct Bfloat16 {
  Bfloat16() = default;
  explicit Bfloat16(float value) : bits(std::bit_cast<std::uint32_t>(value) >> 16) {}
  operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

  std::uint16_t bits;
};

template <class T>
void fill(const tw::SymmetricArray& array, const auto& value_at) {
  thread_local std::vector<T> values;  // kept, since fresh pages cost more than filling them
  values.resize(array.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = T(value_at(i));
  array.copy_from(values);
}

template <class T>
tw::SymmetricArray noise_array(const tw::World& world, int seed, const tw::Shape& shape,
                               tw::DType dtype) {
  tw::SymmetricArray array = world.empty(shape, dtype);
  fill<T>(array, [=](std::size_t i) { return noise(seed, i); });
  return array;
}

/// Returns when all that any PE has launched is complete.
void settle(const tw::World& world) {
  world.barrier();
  world.synchronize();
}

/// One PE's share of a row. Both kernels use the same arrays, so neither has better addresses.
template <class T>
struct Work {
  tw::Grid grid;
  Pair<std::vector<tw::Argument>> arguments;
  tw::SymmetricArray result;
  std::function<bool(const std::vector<T>&)> is_right;
};

class Comparison {
 public:
  Comparison(Pair<tw::Kernel> kernels, std::string arch, int pes, int rounds, int launches)
      : kernels_(std::move(kernels)),
        arch_(std::move(arch)),
        rounds_(rounds),
        launches_(launches),
        seconds_(pes, std::vector<Pair<double>>(rounds)) {}

  /// Every PE calls it.
  template <class T>
  void hold(const tw::World& world, const Work<T>& work) {
    // Loading code waits for running kernels, which may be waiting for this PE.
    for (const int side : {0, 1}) {
      kernels_[side].prepare(work.arguments[side]);
      if (world.my_pe() == 0 && arch_ != "cpu")
        registers_[side] = kernels_[side].inspect(work.arguments[side], arch_).registers;
    }
    for (const int side : {0, 1}) sample(world, work, side);  // a warm-up
    for (int round = 0; round < rounds_; ++round) {
      for (const int side : {round % 2, 1 - round % 2})
        seconds_[world.my_pe()][round][side] = sample(world, work, side);
    }
    const std::vector<T> first = checked_result(world, work, 0);
    if (first != checked_result(world, work, 1))
      throw std::runtime_error("The results of the two kernels differ");
  }

  /// For each round, a launch's seconds on the slowest PE.
  void print() const {
    std::printf(R"({"registers": [%d, %d], "seconds": [)", registers_[0], registers_[1]);
    for (int round = 0; round < rounds_; ++round) {
      Pair<double> slowest{};
      for (const auto& of_pe : seconds_) {
        for (const int side : {0, 1}) slowest[side] = std::max(slowest[side], of_pe[round][side]);
      }
      std::printf("%s[%.9g, %.9g]", round == 0 ? "" : ", ", slowest[0], slowest[1]);
    }
    std::puts("]}");
  }

 private:
  template <class T>
  double sample(const tw::World& world, const Work<T>& work, int side) const {
    using Clock = std::chrono::steady_clock;
    settle(world);
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < launches_; ++i)
      kernels_[side].launch(world.stream(), work.grid, work.arguments[side]);
    world.synchronize();
    return std::chrono::duration<double>(Clock::now() - start).count() / launches_;
  }

  template <class T>
  std::vector<T> checked_result(const tw::World& world, const Work<T>& work, int side) const {
    settle(world);
    fill<T>(work.result, [](std::size_t) { return NAN; });
    settle(world);
    kernels_[side].launch(world.stream(), work.grid, work.arguments[side]);
    settle(world);
    std::vector<T> result = work.result.template to_vector<T>();
    const auto is_poison = [](float value) { return std::isnan(value); };
    if (std::ranges::any_of(result, is_poison) || !work.is_right(result))
      throw std::runtime_error(std::string("The ") + kLanguages[side] +
                               " kernel's result is wrong");
    return result;
  }

  Pair<tw::Kernel> kernels_;
  std::string arch_;
  int rounds_;
  int launches_;
  std::vector<std::vector<Pair<double>>> seconds_;  // by PE and round
  Pair<int> registers_{};
};

void time_remote_add(const tw::World& world, Comparison& comparison, std::int64_t length,
                     int tile) {
  constexpr tw::DType kDtype = tw::DType::float32;
  const int me = world.my_pe(), sender = (me + world.n_pes() - 1) % world.n_pes();
  const auto a = noise_array<float>(world, 2 * me, {length}, kDtype);
  const auto b = noise_array<float>(world, 2 * me + 1, {length}, kDtype);
  const auto sums = world.empty({length}, kDtype);
  const auto is_right = [&](const std::vector<float>& found) {
    for (std::int64_t i = 0; i < length; ++i) {
      if (found[i] != noise(2 * sender, i) + noise(2 * sender + 1, i)) return false;
    }
    return true;
  };
  comparison.hold<float>(world, {.grid = (length + tile - 1) / tile,
                                 .arguments = {{{a, b, sums, tile}, {a, b, sums}}},
                                 .result = sums,
                                 .is_right = is_right});
}

void time_all_gather_matmul(const tw::World& world, Comparison& comparison, std::int64_t rows,
                            std::int64_t n, std::int64_t k) {
  constexpr tw::DType kDtype = tw::DType::bfloat16;
  constexpr int kSamples = 2048;
  const int me = world.my_pe();
  const std::int64_t m = world.n_pes() * rows;
  const auto shard = noise_array<Bfloat16>(world, 2 * me, {rows, k}, kDtype);
  const auto b = noise_array<Bfloat16>(world, 2 * me + 1, {k, n}, kDtype);
  const auto c = world.empty({m, n}, kDtype);
  const tw::Channel a = world.gathered(shard);

  const auto is_right = [&](const std::vector<Bfloat16>& found) {
    for (int sample = 0; sample < kSamples; ++sample) {
      const std::int64_t row = sample * m / kSamples, column = sample * 7919 % n;  // a prime
      double expected = 0;
      for (std::int64_t i = 0; i < k; ++i) {
        expected += Bfloat16(noise(2 * (row / rows), row % rows * k + i)) *
                    Bfloat16(noise(2 * me + 1, i * n + column));
      }
      // One step of a bfloat16, and room for the sums in float32.
      const double tolerance = std::abs(expected) / 128 + 0.01;
      if (std::abs(found[row * n + column] - expected) > tolerance) return false;
    }
    return true;
  };
  const std::vector<tw::Argument> arguments = {a, b, c};
  comparison.hold<Bfloat16>(world, {.grid = blocks_for(c),
                                    .arguments = {arguments, arguments},
                                    .result = c,
                                    .is_right = is_right});
}

void run(const std::vector<std::string>& words) {
  const bool adds = words.size() == 8 && words[5] == "remote_add";
  const bool multiplies = words.size() == 9 && words[5] == "all_gather_matmul";
  if (!adds && !multiplies) throw std::invalid_argument(kUsage);
  const auto count = [&](int position) {
    const int value = std::atoi(words[position].c_str());
    if (value < 1) throw std::invalid_argument(kUsage);
    return value;
  };
  const std::string &arch = words[1], &name = words[5];
  const tw::Kernel ours = adds ? tw::Kernel(name, remote_add) : tw::Kernel(name, all_gather_matmul);
  Comparison comparison({ours, tw::Kernel::load(words[0])}, arch, count(2), count(3), count(4));
  tw::run(
      [&](const tw::World& world) {
        if (adds) return time_remote_add(world, comparison, count(6), count(7));
        time_all_gather_matmul(world, comparison, count(6), count(7), count(8));
      },
      {.n_pes = count(2), .backend = arch == "cpu" ? tw::Backend::cpu : tw::Backend::cuda});
  comparison.print();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
