#include "ir/attributes.h"

#include <algorithm>
#include <bit>

#include "support/words.h"

namespace tilewire::ir {

std::span<const AttrInfo> attribute_table() {
  static const std::vector<AttrInfo> table{
#define TILEWIRE_ROW(name, kind, choices) {Attr::name, #name, AttrKind::kind, words(choices)},
      TILEWIRE_ATTRIBUTES(TILEWIRE_ROW)
#undef TILEWIRE_ROW
  };
  return table;
}

const AttrInfo& info(Attr attr) { return attribute_table()[static_cast<int>(attr)]; }

Attributes::Attributes(std::initializer_list<Entry> entries) {
  for (const Entry& entry : entries) set(entry);
}

void Attributes::set(Entry entry) {
  std::erase_if(entries_, [&](const Entry& old) { return old.attr == entry.attr; });
  if (entry.value == AttrValue{std::int64_t{0}}) return;
  const auto later = std::find_if(entries_.begin(), entries_.end(),
                                  [&](const Entry& other) { return other.attr > entry.attr; });
  entries_.insert(later, std::move(entry));
}

template <class T>
T Attributes::find(Attr attr) const {
  for (const Entry& entry : entries_) {
    if (entry.attr == attr) return std::get<T>(entry.value);
  }
  return T{};
}

std::int64_t Attributes::integer(Attr attr) const { return find<std::int64_t>(attr); }

double Attributes::real(Attr attr) const { return find<double>(attr); }

std::vector<std::int64_t> Attributes::integers(Attr attr) const {
  return find<std::vector<std::int64_t>>(attr);
}

std::string Attributes::text(Attr attr) const { return find<std::string>(attr); }

bool Attributes::operator==(const Attributes& other) const {
  const auto same = [](const Entry& a, const Entry& b) {
    const auto* x = std::get_if<double>(&a.value);
    const auto* y = std::get_if<double>(&b.value);
    if (a.attr != b.attr) return false;
    if (x == nullptr || y == nullptr) return a.value == b.value;
    return std::bit_cast<std::uint64_t>(*x) == std::bit_cast<std::uint64_t>(*y);
  };
  return std::equal(entries_.begin(), entries_.end(), other.entries_.begin(), other.entries_.end(),
                    same);
}

}  // namespace tilewire::ir
