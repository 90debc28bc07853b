#include "comm/heap/segments.h"

namespace tilewire::comm {

Segments::Part Segments::take(std::size_t bytes) {
  for (; !open_->empty(); open_->erase(open_->begin())) {
    Part part = take_from(open_->begin()->second, bytes);
    if (part.memory) return part;
  }
  return {};
}

Segments::Part Segments::take_from_new(const std::shared_ptr<const Allocation>& segment,
                                       std::size_t bytes) {
  const auto parts = std::make_shared<RangePool>(std::shared_ptr<std::byte>(segment, segment->data),
                                                 segment->bytes);
  return take_from((*open_)[segment->id] = {segment, parts}, bytes);
}

Segments::Part Segments::take_from(const Segment& segment, std::size_t bytes) {
  const std::shared_ptr<RangePool> parts = segment.parts.lock();
  const std::shared_ptr<std::byte> part = parts ? parts->take(bytes) : nullptr;
  if (!part) return {};
  const std::shared_ptr<const Allocation> whole = segment.whole.lock();
  const auto reopen = [part, segment, id = whole->id, open = std::weak_ptr(open_)](std::byte*) {
    if (const std::shared_ptr<ById> segments = open.lock()) segments->emplace(id, segment);
  };
  return {whole, {part.get(), reopen}};
}

}  // namespace tilewire::comm
