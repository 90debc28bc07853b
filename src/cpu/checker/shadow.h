#pragma once

#include <map>
#include <memory>
#include <vector>

#include "cpu/checker/access.h"
#include "cpu/monitors/footprint.h"

namespace tilewire::cpu::check {

/// For each byte of the memory under watch, the accesses that a new one could race with.
///
/// Bytes with the same history share one record. A page has a cell for each aligned piece of the
/// smallest size that an access has told apart, so a tile costs about one cell for each of its
/// rows. A gather or an atomic would give each of its elements a history of its own, so it is only
/// checked and noted, and enters the records if an access that may conflict with it comes.
class Shadow {
 public:
  /// Hears of what an access meets, and says whether it is ordered.
  class Listener {
   public:
    /// `older` conflicts with the access at `piece`. Called once for each record, not each piece.
    virtual void meets(Access& older, Run piece) = 0;
    /// Nothing has written `piece`, as far as the checker has seen.
    virtual void reads_unwritten(Run piece) = 0;

   protected:
    ~Listener() = default;
  };

  /// Memory under watch. It must not outlive its shadow.
  class Region {
   public:
    Region(Shadow& shadow, Run memory, bool blank);
    Region(const Region&) = delete;
    ~Region();

    /// Checks `access` against the history of `runs`, and adds it. What lies outside is ignored.
    void touch(std::span<const Run> runs, const Ref<Access>& access, Listener& listener);
    /// For when all that is yet to happen comes after all that has.
    void forget_postponed();

    /// The parts of `run` whose history holds `access`.
    [[nodiscard]] std::vector<Run> find(Run run, const Access& access) const;
    /// The last plain write of a byte; null if there was none.
    [[nodiscard]] const Access* last_write(const std::byte* address) const;

    const Run memory;

   private:
    struct Page {
      std::uint8_t shift;       // a cell stands for 2^shift bytes
      std::uint32_t whole = 0;  // the only cell, until the page is split
      std::unique_ptr<std::uint32_t[]> cells;

      [[nodiscard]] std::uint32_t* data() { return cells ? cells.get() : &whole; }
      [[nodiscard]] std::uint32_t at(std::size_t offset) const {
        return cells ? cells[offset >> shift] : whole;
      }
      void split(int finer_shift);
    };

    /// An access that has been checked, and is not in the records.
    struct Postponed {
      Ref<Access> access;
      std::size_t width;  // of each piece
      std::vector<std::uint32_t> offsets;
    };

    bool postpone(std::span<const Run> runs, const Ref<Access>& access, Listener& listener);
    void check_piece(Run piece, std::uint32_t number, const Access& access, Listener& listener);
    void enter_postponed(AccessKind kind);
    void enter(std::span<const Run> runs, const Ref<Access>& access, Listener& listener);
    void enter(Run run, const Ref<Access>& access, Listener& listener);
    void touch_page(std::size_t number, std::size_t begin, std::size_t end,
                    const Ref<Access>& access, Listener& listener);
    [[nodiscard]] std::uint32_t record_at(const std::byte* address) const;

    Shadow& shadow_;
    bool blank_;
    std::vector<Page> pages_;
    std::array<std::vector<Postponed>, 3> postponed_;  // by `AccessKind`
    std::size_t postponed_bytes_ = 0;
  };

 private:
  /// A list of accesses of one kind, newest first. Lists share their tails.
  struct Link : Counted {
    std::uint32_t length;
    /// The length at which to weed the list again.
    std::uint32_t limit;
    /// The serial of a launch that began after this access and all those behind it.
    mutable std::uint32_t precedes;
    Ref<Access> access;
    mutable Ref<const Link> next;

    ~Link();
  };

  struct Record {
    Ref<Access> write;
    /// Since that write, by `AccessKind`.
    std::array<Ref<const Link>, 3> lists;
    std::uint64_t bytes = 0;  // that have this history
    /// The access that last met this record, and the record that it made of it.
    std::uint64_t met_by = 0;
    std::uint32_t successor = 0;
    std::uint32_t predecessor = 0;
    std::uint64_t made_by = 0;
    /// The postponed access that was last checked against it.
    std::uint64_t checked_by = 0;

    [[nodiscard]] bool holds(const Access& access) const;
  };

  std::uint32_t successor_of(std::uint32_t number, const Ref<Access>& access, Run piece,
                             Listener& listener);
  static void check(const Record& record, const Access& access, Run piece, Listener& listener);
  static Ref<const Link> extended(Ref<const Link> list, const Ref<Access>& access);
  static Ref<const Link> weeded(const Link& list, const Access& newest);
  std::uint32_t add(Record record);
  void release(std::uint32_t number, std::size_t bytes);

  std::vector<Record> records_{1};  // the first is that of untouched memory
  std::vector<std::uint32_t> free_;
  std::uint32_t last_written_ = 0;
};

}  // namespace tilewire::cpu::check
