#include <gtest/gtest.h>

#include <array>
#include <random>

#include "comm/heap/allocation_table.h"
#include "comm/heap/range_pool.h"
#include "comm/heap/segments.h"

namespace tilewire::comm {
namespace {

using Ids = std::vector<std::int64_t>;

constexpr Members kPair{0, 1, 2};
constexpr Members kEveryone{0, 1, 4};

class HeapTest : public testing::Test {
 protected:
  static constexpr std::size_t kBytes = 64;

  /// The `id`th run of `kBytes`.
  std::shared_ptr<const Allocation> make(std::int64_t id, const Members& members = kPair) {
    const auto allocation = std::make_shared<Allocation>();
    allocation->id = id;
    allocation->members = members;
    allocation->bytes = kBytes;
    allocation->data = at(id);
    return allocation;
  }

  std::byte* at(std::int64_t id) { return &memory_.at(id * kBytes); }

 private:
  std::array<std::byte, 4 * kBytes> memory_{};
};

TEST_F(HeapTest, ADropIsReportedOnceAndOnlyWhereAllMembersHear) {
  AllocationTable table;
  table.add(make(1, kPair));
  table.add(make(2, kEveryone));
  const auto held = table.add(make(3, kPair));

  EXPECT_EQ(table.drops_to_report(kPair), Ids{1});
  table.note_reports(kPair, Ids{1, 3});
  EXPECT_NE(table.find({at(1)}), nullptr);

  EXPECT_EQ(table.drops_to_report(kEveryone), Ids{2});
  table.note_reports(kEveryone, Ids{2, 1});
  EXPECT_EQ(table.find({at(1)}), nullptr);
  EXPECT_EQ(table.find({at(3)}), held.get());
  EXPECT_EQ(table.drops_to_report(kEveryone), Ids{});
}

TEST_F(HeapTest, PartsNeverOverlapAndTheirGapsJoinAgain) {
  const auto pool = std::make_shared<RangePool>(
      std::shared_ptr<std::byte>(std::shared_ptr<void>(), at(0)), 4 * kBytes);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable
  std::array<std::pair<std::shared_ptr<std::byte>, std::size_t>, 16> parts;
  for (int step = 0; step < 2000; ++step) {
    const std::size_t slot = random() % parts.size();
    auto& [part, bytes] = parts.at(slot);
    const auto mark = static_cast<std::byte>(slot);
    if (part) {
      ASSERT_EQ(std::count(part.get(), part.get() + bytes, mark), bytes);
    }
    bytes = 1 + random() % 32;
    part = pool->take(bytes);
    if (part) std::fill_n(part.get(), bytes, mark);
  }
  parts = {};
  EXPECT_EQ(pool->take(4 * kBytes).get(), at(0));
}

TEST_F(HeapTest, AFullSegmentServesAgainOnceItHasAPartBack) {
  Segments segments;
  Segments::Part first = segments.take_from_new(make(0), kBytes / 2);
  Segments::Part second = segments.take(kBytes / 2);
  EXPECT_EQ(second.memory.get(), at(0) + kBytes / 2);
  EXPECT_EQ(segments.take(1).memory, nullptr);

  const std::weak_ptr<const Allocation> segment = first.segment;
  first = {};
  EXPECT_EQ(segments.take(1).memory.get(), at(0));
  second = {};
  EXPECT_TRUE(segment.expired());
  EXPECT_EQ(segments.take(1).memory, nullptr);
}

}  // namespace
}  // namespace tilewire::comm
