#pragma once

#include <span>
#include <vector>

#include "cpu/monitors/footprint.h"

namespace tilewire::cpu::check {

/// An element that an atomic access is about to touch.
struct Word {
  std::byte* address;
  std::int64_t before;
};

/// The elements of an atomic access, each once. An object serves one access after another.
class Words {
 public:
  void read(const Footprint& footprint, int width);
  void clear() { words_.clear(); }
  [[nodiscard]] std::span<const Word> all() const { return words_; }

 private:
  std::vector<Word> words_;
  std::vector<const std::byte*> table_;
};

}  // namespace tilewire::cpu::check
