#include "cpu/checker/words.h"

#include <bit>

namespace tilewire::cpu::check {

/// By hashing, since to sort the tile of a histogram takes several times as long as to add it.
void Words::read(const Footprint& footprint, int width) {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  words_.clear();
  const std::size_t count = footprint.bytes() / width;
  if (count == 1) {
    std::byte* const address = footprint.runs().front().start;
    return words_.push_back({address, read_word(address, width)});
  }
  const std::size_t places = std::bit_ceil(4 * count + 2);
  const int shift = 64 - std::countr_zero(places);
  table_.assign(places, nullptr);
  footprint.for_each_element(width, [&](std::byte* address) {
    std::size_t place = reinterpret_cast<std::uintptr_t>(address) * kGoldenRatio >> shift;
    while (table_[place] != nullptr && table_[place] != address) place = (place + 1) & (places - 1);
    if (table_[place] != nullptr) return;
    table_[place] = address;
    words_.push_back({address, read_word(address, width)});
  });
}

}  // namespace tilewire::cpu::check
