#pragma once

#include <string>
#include <vector>

#include "cuda/compile.h"
#include "ir/ir.h"

namespace tilewire::cuda {

/// Collects what the passes have to tell the user, each line's remark once.
class Remarks {
 public:
  void add(const ir::Op& op, std::string text);
  [[nodiscard]] const std::vector<Remark>& all() const { return remarks_; }

 private:
  std::vector<Remark> remarks_;
};

}  // namespace tilewire::cuda
