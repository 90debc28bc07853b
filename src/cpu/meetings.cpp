#include "cpu/meetings.h"

#include <algorithm>
#include <cstring>

#include "cpu/peers.h"
#include "cpu/world_state.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::cpu {
namespace {

using Kind = Collective::Kind;

/// A tile follows its header at a multiple of this, so that its elements are aligned.
constexpr std::size_t kTileAlignment = 16;

bool has_row_for_each_member(Kind kind) {
  return kind == Kind::reduce_scatter || kind == Kind::all_to_all;
}

/// What the member `to` needs of the tile of the member `from`.
std::span<const std::byte> part_for(const Call& call, int from, int to) {
  const Collective& collective = *call.collective;
  if (collective.kind == Kind::broadcast && from != call.root) return {};
  const std::size_t row = has_row_for_each_member(collective.kind) ? to : 0;
  return {call.tile + row * collective.row_bytes, collective.row_bytes};
}

std::string spell(std::string_view signature, std::int32_t root) {
  if (root < 0) return std::string(signature);
  return format("{}, root={})", signature.substr(0, signature.size() - 1), root);
}

}  // namespace

void Meeting::throw_if_disputed() const {
  if (!dispute_.empty()) throw Error(ErrorKind::comm, "the PEs disagree: " + dispute_);
}

std::string Meeting::describe() const {
  const std::lock_guard lock(*mutex_);
  std::vector<int> absent;
  for (int rank = 0; rank < team_.size; ++rank) {
    if (!seats_[rank].taken) absent.push_back(member_of(team_, rank));
  }
  return format("{} to reach {}", describe_pes(absent), spell(first_.signature, first_.root));
}

void Meeting::abandon() {
  if (over_) return;
  const std::lock_guard lock(*mutex_);
  abandoned_ = true;
}

void Meeting::compare(const Terms<std::string_view>& terms) {
  if (over_) return;
  if (terms.signature != first_.signature || terms.root != first_.root) {
    dispute_ = format("PE {} is in {}{}, but PE {} is in {}{}", terms.pe,
                      spell(terms.signature, terms.root), terms.site, first_.pe,
                      spell(first_.signature, first_.root), first_.site);
  } else if (terms.grid != first_.grid) {
    dispute_ = format("{} needs equal grids, but that of PE {} is ({}) and that of PE {} is ({})",
                      spell(terms.signature, terms.root), terms.pe, join(terms.grid), first_.pe,
                      join(first_.grid));
  }
  if (!dispute_.empty()) over_ = true;
}

void Meeting::write_result(int rank) const {
  const Collective& collective = *collective_;
  const std::size_t bytes = collective.row_bytes;
  const auto row_from = [&](int member) {
    const Seat& seat = seats_[member];
    const bool is_whole = seat.result != nullptr && has_row_for_each_member(collective.kind);
    return seat.tile + (is_whole ? rank * bytes : 0);
  };
  std::byte* const result = seats_[rank].result;
  if (collective.combine != nullptr && team_.size > 1) {
    for (int member = 1; member < team_.size; ++member) {
      collective.combine(result, member == 1 ? row_from(0) : result, row_from(member), nullptr,
                         collective.row_elements);
    }
  } else if (collective.kind == Kind::all_gather || collective.kind == Kind::all_to_all) {
    for (int member = 0; member < team_.size; ++member) {
      std::memcpy(result + member * bytes, row_from(member), bytes);
    }
    std::fill(result + team_.size * bytes, result + collective.result_bytes, std::byte{});
  } else {
    std::memcpy(result, row_from(std::max(first_.root, 0)), bytes);
  }
}

void Meeting::complete() {
  if (over_ || abandoned_) return;
  const std::byte* total = nullptr;
  for (int rank = 0; rank < team_.size; ++rank) {
    std::byte* const result = seats_[rank].result;
    if (result == nullptr) continue;
    if (total != nullptr) {
      std::memcpy(result, total, collective_->row_bytes);
      continue;
    }
    write_result(rank);
    if (collective_->kind == Kind::all_reduce) total = result;
  }
  over_ = true;
}

std::shared_ptr<Meeting> Meetings::seat(std::int64_t block, const ir::Team& team,
                                        const Meeting::Terms<std::string_view>& terms,
                                        Meeting::Seat&& seat, const Collective* collective) {
  Shard& shard = shards_[block % shards_.size()];
  const std::lock_guard lock(shard.mutex);
  const auto entry = shard.open.try_emplace({block, team.id}).first;
  std::vector<std::shared_ptr<Meeting>>& queue = entry->second;
  const int rank = rank_of(team, terms.pe);
  auto place = std::ranges::partition_point(
      queue, [rank](const auto& meeting) { return meeting->seats_[rank].taken; });
  if (place == queue.end()) {
    place = queue.insert(place, std::make_shared<Meeting>());
    Meeting& opened = **place;
    opened.mutex_ = &shard.mutex;
    opened.team_ = team;
    opened.first_ = {std::string(terms.signature), std::string(terms.site), terms.grid, terms.root,
                     terms.pe};
    opened.seats_.resize(team.size);
    opened.absent_ = team.size;
  }
  std::shared_ptr<Meeting> meeting = *place;
  meeting->compare(terms);
  meeting->seats_[rank] = std::move(seat);
  if (collective != nullptr) meeting->collective_ = collective;
  if (--meeting->absent_ > 0) return meeting;
  meeting->complete();
  queue.erase(place);
  if (queue.empty()) shard.open.erase(entry);
  return meeting;
}

std::shared_ptr<Meeting> Meetings::attend(const Block& block, const Call& call) {
  const LaunchContext& launch = *block.launch;
  const Collective& collective = *call.collective;
  const ir::Team& team = call.team;
  Peers* const peers = launch.world->peers;
  if (peers != nullptr) {
    std::string header = pack(block.number, team, collective.signature, collective.site,
                              launch.grid, call.root, std::int32_t{launch.pe});
    header.resize((header.size() + kTileAlignment - 1) / kTileAlignment * kTileAlignment);
    // Each starts with another member, so that they do not all queue at one.
    const int me = rank_of(team, launch.pe);
    for (int step = 1; step < team.size; ++step) {
      const int rank = (me + step) % team.size;
      peers->post(member_of(team, rank), header, part_for(call, me, rank));
    }
  }
  std::shared_ptr<Meeting> meeting =
      seat(block.number, team,
           {collective.signature, collective.site, launch.grid, call.root, launch.pe},
           {true, call.tile, call.result}, &collective);
  if (peers != nullptr) {
    peers->progress();
  } else if (meeting->is_over()) {
    for (int rank = 0; rank < team.size; ++rank) launch.world->wake(member_of(team, rank));
  }
  return meeting;
}

void Meetings::receive(std::string message) {
  // The message is too long to lie inside the string, so these views survive its move.
  Unpacker fields(message);
  const auto block = fields.value<std::int64_t>();
  const auto team = fields.value<ir::Team>();
  const Meeting::Terms<std::string_view> terms{
      fields.text(), fields.text(), fields.value<ir::Grid>(), fields.value<std::int32_t>(),
      fields.value<std::int32_t>()};
  const std::size_t padding = (fields.rest().size() - message.size()) % kTileAlignment;
  const auto* tile = reinterpret_cast<const std::byte*>(fields.rest().data() + padding);
  seat(block, team, terms, {true, tile, nullptr, std::move(message)}, nullptr);
}

}  // namespace tilewire::cpu
