// Each PE adds two vectors, and puts the sum into the memory of the next. Usage: remote_add
// [cpu|cuda]

#include "remote_add.h"

#include "harness.h"

int main(int argc, char** argv) {
  constexpr int kLength = 5003;
  constexpr int kTile = 1024;
  const tw::Kernel kernel("remote_add", remote_add, {.names = {"a", "b", "sums", "tile"}});
  const auto multiples_of = [](int step) {
    std::vector<float> values(kLength);
    for (int i = 0; i < kLength; ++i) values[i] = static_cast<float>(i * step);
    return values;
  };

  return run_example(argc > 1 ? argv[1] : nullptr, [&](const tw::World& world) {
    const auto a = world.array(multiples_of(world.my_pe()), {kLength}, tw::DType::float32);
    const auto b = world.array(multiples_of(10), {kLength}, tw::DType::float32);
    const auto sums = world.empty({kLength}, tw::DType::float32);
    kernel.launch(world.stream(), (kLength + kTile - 1) / kTile, {a, b, sums, kTile});
    world.barrier();
    const int previous = (world.my_pe() + world.n_pes() - 1) % world.n_pes();
    require_equal(sums.to_vector<float>(), multiples_of(previous + 10));
  });
}
