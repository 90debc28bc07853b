#include "cuda/compile.h"
#include "support/format.h"

namespace tilewire::cuda {

Target Target::named(const std::string& architecture) {
  constexpr int kOldest = 80;
  std::string_view digits = architecture;
  digits.remove_prefix(digits.starts_with("sm_") ? 3 : digits.size());
  if (digits.ends_with('a') || digits.ends_with('f')) digits.remove_suffix(1);
  const bool is_number =
      digits.size() <= 3 && digits.find_first_not_of("0123456789") == std::string_view::npos;
  const int sm = is_number && !digits.empty() ? std::stoi(std::string(digits)) : 0;
  if (sm >= kOldest) return {.sm = sm, .portable = architecture == "sm_90"};
  throw Error(ErrorKind::argument_value,
              format(R"(The architecture must be "sm_{}" or later, such as "sm_90a", not '{}')",
                     kOldest, architecture));
}

std::string Target::architecture() const { return format("sm_{}{}", sm, hopper() ? "a" : ""); }

int Target::max_shared_bytes() const {
  constexpr int kKiB = 1024;
  if (sm == 80 || sm == 87) return 163 * kKiB;
  if (sm >= 90 && sm < 120) return 227 * kKiB;
  return 99 * kKiB;
}

passes::NativeMulticasts Target::native_multicasts() const {
  using passes::NativeMulticasts;
  if (multicast) return NativeMulticasts::tiles;
  // A network takes a message for each member, and a timeline draws an arrow to each.
  return spans_network() || observed ? NativeMulticasts::none : NativeMulticasts::signals;
}

}  // namespace tilewire::cuda
