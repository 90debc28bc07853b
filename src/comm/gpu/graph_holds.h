#pragma once

#include <memory>
#include <set>

#include "driver/types.h"

namespace tilewire::comm {

/// The memory whose addresses one PE's CUDA graphs hold. It lasts as long as this object or any of
/// those graphs, so a replay after the end of the world touches nobody else's memory.
class GraphHolds {
 public:
  void add(std::shared_ptr<const void> memory) { held_->insert(std::move(memory)); }
  void attach_to(driver::Graph graph) const;

  /// Ends this object's hold, and says whether any graph still has one.
  bool release();

  /// Frees what only graphs held, once they are gone. Their destructors must not call CUDA.
  static void free_unneeded();

 private:
  std::shared_ptr<std::set<std::shared_ptr<const void>>> held_ =
      std::make_shared<std::set<std::shared_ptr<const void>>>();
};

}  // namespace tilewire::comm
