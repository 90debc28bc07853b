// Launches kernels with every kind of channel on two GPU PEs: those written in C++, and then those
// of the file that the argument names.

#include <cstdio>

#include "../../../cpp/channel_programs.h"

int main(int /*count*/, char** arguments) {
  using namespace tilewire;
  using namespace channel_programs;
  for (const Kernels& kernels : {Kernels(), load_kernels(arguments[1])}) {
    const auto each_pe = [&](const World& world) {
      std::printf("wrong: [%s]\n", wrong_kernels(world, kernels, 16).c_str());
    };
    run(each_pe, {.n_pes = 2, .backend = Backend::cuda});
  }
}
