// Launches the kernel of all_gather_matmul.h. Usage: all_gather_matmul [cpu|cuda]

#include "all_gather_matmul.h"

#include "gather_product.h"

int main(int argc, char** argv) {
  const tw::Kernel kernel("all_gather_matmul", all_gather_matmul, {.names = {"a", "b", "c"}});
  return run_example(argc > 1 ? argv[1] : nullptr,
                     [&](const tw::World& world) { check_gather_product(world, kernel); });
}
