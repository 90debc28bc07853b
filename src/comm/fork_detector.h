#pragma once

namespace tilewire::comm {

/// Tells the process that made it from the children that it forks, with no system call.
class ForkDetector {
 public:
  [[nodiscard]] bool is_inherited() const { return forks_ != forks(); }

 private:
  /// How many lie between this process and the first that asked.
  static int forks();

  int forks_ = forks();
};

}  // namespace tilewire::comm
