// Launches a kernel that was written in Python, with no Python and no NVRTC:
//
//     tilewire export -o gather.tw examples/cpp/kernel_to_export.py
//     launch_exported gather.tw [cpu|cuda]

#include "gather_product.h"

int main(int argc, char** argv) {
  if (argc < 2) {
    std::fprintf(stderr, "Usage: launch_exported FILE [cpu|cuda]\n");
    return 2;
  }
  return run_example(argc > 2 ? argv[2] : nullptr, [&](const tilewire::World& world) {
    check_gather_product(world, tilewire::Kernel::load(argv[1], "all_gather_matmul"));
  });
}
