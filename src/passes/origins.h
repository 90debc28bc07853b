#pragma once

#include <cstddef>
#include <set>
#include <unordered_map>

#include "ir/ir.h"

namespace tilewire::passes {

/// Which parameters each array may be a view of. Distinct parameters never overlap; views of one
/// parameter, its peers' copies and the arrays of one list may.
class Origins {
 public:
  struct Origin {
    std::set<std::size_t> parameters;
    bool remote = false;  // it may be another PE's copy

    bool operator==(const Origin&) const = default;
  };

  explicit Origins(const ir::Kernel& kernel);

  [[nodiscard]] const Origin& of(const ir::Value* array) const;
  [[nodiscard]] bool may_overlap(const ir::Value* a, const ir::Value* b) const;

 private:
  std::unordered_map<const ir::Value*, Origin> origins_;
};

}  // namespace tilewire::passes
