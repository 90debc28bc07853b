#pragma once

#include <cstddef>
#include <set>
#include <unordered_map>

#include "ir/ir.h"

namespace tilewire::passes {

/// Which parameters each array may be a view of. Views of one parameter, its peers' copies, the
/// arrays of one list and the parameters of one alias group may overlap, and nothing else does.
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
  /// Whether, in two arrays that overlap, equal indices and no others name the same element.
  [[nodiscard]] bool are_indexed_alike(const ir::Value* a, const ir::Value* b) const;

 private:
  [[nodiscard]] ir::Alias alias_of(std::size_t parameter) const {
    return aliasing_.empty() ? ir::Alias{} : aliasing_[parameter];
  }

  ir::Aliasing aliasing_;
  std::unordered_map<const ir::Value*, Origin> origins_;
};

}  // namespace tilewire::passes
