#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>

#include "tilewire/tilewire.h"

/// Runs `main` on four PEs. `device` is "cpu", "cuda", or null for the GPU if there is one.
inline int run_example(const char* device,
                       const std::function<void(const tilewire::World&)>& main) {
  using tilewire::Backend;
  try {
    const std::string name = device != nullptr ? device : "";
    if (!name.empty() && name != "cpu" && name != "cuda") {
      throw std::invalid_argument("The device must be cpu or cuda, not " + name);
    }
    const Backend backend = name.empty()    ? Backend::any
                            : name == "cpu" ? Backend::cpu
                                            : Backend::cuda;
    tilewire::run(
        [&](const tilewire::World& world) {
          main(world);
          std::printf("PE %d on %s is right\n", world.my_pe(), world.device().name().c_str());
        },
        {.n_pes = 4, .backend = backend});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

template <class T>
void require_equal(const std::vector<T>& found, const std::vector<T>& expected) {
  if (found != expected) throw std::runtime_error("The result is wrong");
}
