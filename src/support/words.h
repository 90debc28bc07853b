#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

namespace tilewire {

/// The parts of `text` between single spaces.
inline std::vector<std::string_view> words(std::string_view text) {
  std::vector<std::string_view> found;
  while (!text.empty()) {
    found.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(text.size(), found.back().size() + 1));
  }
  return found;
}

}  // namespace tilewire
