#pragma once

#include <memory>
#include <span>

#include "cpu/monitors/monitor.h"
#include "support/array_view.h"

/// Finds races by happens-before. docs/debugging.md states the rules.
namespace tilewire::cpu::check {

class History;

/// Follows the launches and host calls of the PEs of one process. Every member is thread-safe, and
/// throws what it finds as an error of the kind `race`.
class Checker {
 public:
  explicit Checker(int n_pes);
  ~Checker();

  /// Symmetric memory, for as long as it has an owner. If it is `blank` this fills it with a
  /// pattern by which to tell what nothing has written.
  void watch(const std::shared_ptr<std::byte>& memory, std::size_t bytes, bool blank);

  /// Comes before a copy between `view` and private memory. `line` is the caller's.
  void copy_on_host(int pe, const tilewire::ArrayView& view, bool writes, const Location& line);

  /// These come before and after every host collective of a team.
  void arrive(int pe, const ir::Team& team);
  void depart(int pe);

  /// Looks for the races that signals have shown since the waits that they could have ended.
  void review();

  /// `code` is that of `launch`, and has probes.
  std::unique_ptr<Monitor> follow(const LaunchContext& launch, std::shared_ptr<const Code> code,
                                  std::span<const ir::Argument> arguments);

 private:
  std::unique_ptr<History> history_;
};

}  // namespace tilewire::cpu::check
