#include "cuda/remarks.h"

#include <algorithm>

namespace tilewire::cuda {

void Remarks::add(const ir::Op& op, std::string text) {
  const auto line = [](const Location& location) { return location ? location->line : 0; };
  const bool known = std::ranges::any_of(remarks_, [&](const Remark& remark) {
    return remark.text == text && line(remark.location) == line(op.location);
  });
  if (!known) remarks_.push_back({op.location, std::move(text)});
}

}  // namespace tilewire::cuda
