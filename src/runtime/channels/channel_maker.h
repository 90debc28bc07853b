#pragma once

#include <optional>
#include <string_view>

#include "comm/team.h"
#include "runtime/channels/workspace.h"

/// The host's side of channels between PEs: their buffers and flags, for one launch's shapes.
namespace tilewire::runtime {

/// A kernel takes a channel as its team and then these, with a gathered matrix's shard after the
/// buffer. ir/builder/channels.h says what each means. Exported kernels rely on all of it.
struct ChannelFields {
  WorkspaceArray state;
  std::int32_t signature;
  std::vector<WorkspaceArray> buffers;
  std::vector<std::int32_t> numbers;
};

/// Lays channels out in a workspace, and refuses what makes none. Every call is collective.
class ChannelMaker {
 public:
  using Shape = std::vector<std::int64_t>;

  /// The members must also agree on `tag`.
  ChannelMaker(const comm::Team& team, Workspace& workspace, Workspace::Allocate allocate,
               std::int64_t tag = 0)
      : team_(team), workspace_(workspace), allocate_(std::move(allocate)), tag_(tag) {}

  [[nodiscard]] ChannelFields gathered(const ArrayView& shard) const;
  [[nodiscard]] ChannelFields gathered_from_blocks(const ArrayLayout& whole) const;
  [[nodiscard]] ChannelFields scattered_sum(const ArrayLayout& owned, const Shape& tile,
                                            std::optional<std::int64_t> round_rows) const;
  [[nodiscard]] ChannelFields queue(std::vector<ArrayLayout> arrays, std::int64_t slots,
                                    std::int64_t writers, std::int64_t readers,
                                    std::int64_t shift) const;
  [[nodiscard]] ChannelFields counters(std::int64_t count) const;

 private:
  [[nodiscard]] ChannelFields make(std::string_view kind, std::span<const ArrayLayout> layouts,
                                   std::int64_t flags, const Shape& numbers) const;

  const comm::Team& team_;
  Workspace& workspace_;
  Workspace::Allocate allocate_;
  std::int64_t tag_;
};

}  // namespace tilewire::runtime
