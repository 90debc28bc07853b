#include "cuda/compile.h"
#include "support/format.h"

namespace tilewire::cuda {

std::string Target::architecture() const { return format("sm_{}{}", sm, hopper() ? "a" : ""); }

int Target::max_shared_bytes() const {
  constexpr int kKiB = 1024;
  if (sm == 80 || sm == 87) return 163 * kKiB;
  if (sm >= 90 && sm < 120) return 227 * kKiB;
  return 99 * kKiB;
}

}  // namespace tilewire::cuda
