#include "ir/layout.h"

#include <algorithm>
#include <utility>

namespace tilewire::ir {

std::uint32_t evaluate(const LinearMap& map, std::uint32_t input) {
  std::uint32_t output = 0;
  for (std::size_t bit = 0; bit < map.size(); ++bit) {
    if ((input >> bit & 1U) != 0) output ^= map[bit];
  }
  return output;
}

LinearMap compose(const LinearMap& outer, const LinearMap& inner) {
  LinearMap map;
  for (const std::uint32_t image : inner) map.push_back(evaluate(outer, image));
  return map;
}

std::optional<std::uint32_t> preimage(const LinearMap& map, std::uint32_t output) {
  // Gaussian elimination: each row is an image, and the input that gives it.
  std::vector<std::pair<std::uint32_t, std::uint32_t>> rows;
  const auto eliminate = [&](std::uint32_t image, std::uint32_t input) {
    for (const auto& [row_image, row_input] : rows) {
      if ((image ^ row_image) < image) {
        image ^= row_image;
        input ^= row_input;
      }
    }
    return std::pair{image, input};
  };
  for (std::size_t bit = 0; bit < map.size(); ++bit) {
    const auto row = eliminate(map[bit], 1U << bit);
    if (row.first != 0) rows.push_back(row);
  }
  const auto [rest, input] = eliminate(output, 0);
  if (rest != 0) return std::nullopt;
  return input;
}

std::uint32_t reach(const LinearMap& map) {
  std::uint32_t bits = 0;
  for (const std::uint32_t image : map) bits |= image;
  return bits;
}

LinearMap identity_map(int bits) {
  LinearMap map;
  for (int bit = 0; bit < bits; ++bit) map.push_back(1U << bit);
  return map;
}

std::uint32_t Layout::copy_bits() const {
  std::uint32_t bits = 0;
  for (std::size_t bit = 0; bit < threads.size(); ++bit) {
    if (threads[bit] == 0) bits |= 1U << bit;
  }
  return bits;
}

Layout Layout::through(const LinearMap& map) const {
  Layout layout{compose(map, registers), compose(map, threads)};
  std::erase(layout.registers, 0U);
  return layout;
}

}  // namespace tilewire::ir
