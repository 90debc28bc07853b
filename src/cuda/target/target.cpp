#include "cuda/target/target.h"

#include "cuda/target/architecture.h"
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

const Architecture& Target::chip() const { return architecture_of(sm, portable); }

std::string Target::architecture() const {
  return format("sm_{}{}", sm, chip().is_specific ? "a" : "");
}

passes::NativeOps Target::native_ops() const {
  using passes::NativeMulticasts;
  if (multicast) return {NativeMulticasts::tiles, true};
  // A network takes a message for each member, and a timeline draws an arrow to each.
  return {spans_network() || observed ? NativeMulticasts::none : NativeMulticasts::signals, true};
}

}  // namespace tilewire::cuda
