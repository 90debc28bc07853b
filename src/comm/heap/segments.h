#pragma once

#include <map>
#include <memory>

#include "comm/heap/allocation.h"
#include "comm/heap/range_pool.h"

namespace tilewire::comm {

/// The memory that one PE's small allocations in one team share. Its parts alone keep a segment
/// alive. Members that take and drop alike get the same places. While this object lives, only its
/// thread may drop a part.
class Segments {
 public:
  struct Part {
    std::shared_ptr<const Allocation> segment;
    std::shared_ptr<std::byte> memory;  // null if there was no room
  };

  Part take(std::size_t bytes);
  Part take_from_new(const std::shared_ptr<const Allocation>& segment, std::size_t bytes);

 private:
  struct Segment {
    std::weak_ptr<const Allocation> whole;
    std::weak_ptr<RangePool> parts;
  };
  using ById = std::map<std::int64_t, Segment>;

  Part take_from(const Segment& segment, std::size_t bytes);

  /// A segment that has refused a part is not asked again until it has got one back.
  std::shared_ptr<ById> open_ = std::make_shared<ById>();
};

}  // namespace tilewire::comm
