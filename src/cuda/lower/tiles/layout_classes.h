#pragma once

#include <deque>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/layout.h"

namespace tilewire::cuda {

/// Sets of tiles and operations that share a layout, and the maps that lead from one set to
/// another.
class LayoutClasses {
 public:
  using Node = const void*;

  void join(Node a, Node b) {
    if (!together(a, b)) parents_[root(a)] = root(b);
  }

  bool together(Node a, Node b) { return root(a) == root(b); }

  /// Call once all is joined.
  void link(Node from, Node to, ir::LinearMap map) {
    links_[root(from)].emplace_back(to, std::move(map));
  }

  /// Gives `layout` to a set that has none, and what follows from it to the sets linked to that.
  void offer(Node node, const ir::Layout& layout) {
    std::deque<std::pair<Node, ir::Layout>> offers{{node, layout}};
    for (; !offers.empty(); offers.pop_front()) {
      const auto& [to, offered] = offers.front();
      if (!layouts_.try_emplace(root(to), offered).second) continue;
      for (const auto& [next, map] : links_[root(to)])
        offers.emplace_back(next, offered.through(map));
    }
  }

  bool is_decided(Node node) { return layouts_.contains(root(node)); }

  const ir::Layout& layout(Node node) { return layouts_.at(root(node)); }

 private:
  Node root(Node node) {
    Node top = node;
    for (auto up = parents_.find(top); up != parents_.end(); up = parents_.find(top))
      top = up->second;
    while (node != top) node = std::exchange(parents_[node], top);
    return top;
  }

  std::unordered_map<Node, Node> parents_;
  std::unordered_map<Node, std::vector<std::pair<Node, ir::LinearMap>>> links_;
  std::unordered_map<Node, ir::Layout> layouts_;
};

}  // namespace tilewire::cuda
