// Runs the cubins in the file of format 1 that the argument names, on four PEs.

#include <tilewire/tilewire.h>

#include <cstdio>

int main(int /*count*/, char** arguments) {
  using namespace tilewire;
  const Kernel scale_rows = Kernel::load(arguments[1], "scale_rows");
  const Kernel total = Kernel::load(arguments[1], "total");
  run(
      [&](const World& world) {
        const std::vector<float> values{1, 2, 3, 4, 5, 6};
        const SymmetricArray x = world.array(values, {2, 3}, DType::float32);
        const SymmetricArray out = world.zeros({2, 3}, DType::float32);
        const SymmetricArray sum = world.array(std::vector(4, world.my_pe()), {4}, DType::int32);
        scale_rows.launch(world.stream(), 2, {x, out, 10});
        total.launch(world.stream(), 1, {sum});
        const bool is_right =
            out.to_vector<float>() == std::vector<float>{10, 20, 30, 40, 50, 60} &&
            sum.to_vector<int>() == std::vector(4, 6);
        std::printf("PE %d on cuda is %s\n", world.my_pe(), is_right ? "right" : "wrong");
      },
      {.n_pes = 4, .backend = Backend::cuda});
}
