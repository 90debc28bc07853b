// Runs the recurrence of test_aliasing.py on `h` and `h[64:]`, and prints each state.
// Usage: overlap cpu|cuda [EXPORTED_FILE]

#include <tilewire/tilewire.h>

#include <algorithm>
#include <cstdio>
#include <string_view>
#include <vector>

namespace tw = tilewire;

namespace {

constexpr int kSide = 64;
constexpr int kSteps = 5;
constexpr std::uint16_t kOne = 0x3c00;  // as float16
constexpr std::uint16_t kTwo = 0x4000;

void double_each_state(tw::Array previous, tw::Array following, tw::Array w) {
  tw::for_range(kSteps, [&](tw::Tile i) {
    const tw::Tile y = mma(load(previous, {i, 0}, {kSide, kSide}), load(w, {0, 0}, {kSide, kSide}),
                           tw::zeros({kSide, kSide}, tw::DType::float32));
    store(following, {i, 0}, y.astype(tw::DType::float16));
  });
}

void print_states(const tw::World& world, const tw::Kernel& kernel) {
  constexpr int kRows = (kSteps + 1) * kSide;
  std::vector<std::uint16_t> states(kRows * kSide);
  std::vector<std::uint16_t> twice(kSide * kSide);
  std::fill_n(states.begin(), kSide * kSide, kOne);
  for (int i = 0; i < kSide; ++i) twice[i * kSide + i] = kTwo;
  const auto h = world.array(states, {kRows, kSide}, tw::DType::float16);
  const auto w = world.array(twice, {kSide, kSide}, tw::DType::float16);
  // Code for arrays that lie apart is there already, and must not be taken.
  const auto apart = world.zeros({kRows - kSide, kSide}, tw::DType::float16);
  kernel.launch(world.stream(), {1}, {h, apart, w});
  kernel.launch(world.stream(), {1}, {h, h.slice(0, kSide, kRows), w});
  states = h.to_vector<std::uint16_t>();
  for (int step = 0; step <= kSteps; ++step) std::printf("%d\n", states[step * kSide * kSide]);
}

}  // namespace

int main(int argc, char** argv) {
  const tw::Kernel kernel = argc > 2 ? tw::Kernel::load(argv[2], "recurrence")
                                     : tw::Kernel("recurrence", double_each_state);
  const auto backend = std::string_view(argv[1]) == "cuda" ? tw::Backend::cuda : tw::Backend::cpu;
  tw::run([&](const tw::World& world) { print_states(world, kernel); },
          {.n_pes = 1, .backend = backend});
}
