#include "cpu/steps/collective_matcher.h"

#include <algorithm>
#include <cstring>

#include "cpu/world_state.h"
#include "support/format.h"
#include "support/packing.h"
#include "sync/team_ranks.h"
#include "sync/transport.h"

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

void PendingCollective::throw_if_mismatched() const {
  if (!mismatch_.empty()) throw Error(ErrorKind::comm, "the PEs disagree: " + mismatch_);
}

std::string PendingCollective::describe() const {
  const std::lock_guard lock(*mutex_);
  std::vector<int> absent;
  for (int rank = 0; rank < team_.size; ++rank) {
    if (!contributions_[rank].has_arrived) absent.push_back(sync::member_of(team_, rank));
  }
  return format("{} to reach {}", sync::describe_pes(absent), spell(first_.signature, first_.root));
}

void PendingCollective::abandon() {
  if (over_) return;
  const std::lock_guard lock(*mutex_);
  abandoned_ = true;
}

void PendingCollective::compare(const CallInfo<std::string_view>& info) {
  if (over_) return;
  if (info.signature != first_.signature || info.root != first_.root) {
    mismatch_ =
        format("PE {} is in {}{}, but PE {} is in {}{}", info.pe, spell(info.signature, info.root),
               info.site, first_.pe, spell(first_.signature, first_.root), first_.site);
  } else if (info.grid != first_.grid) {
    mismatch_ = format("{} needs equal grids, but that of PE {} is ({}) and that of PE {} is ({})",
                       spell(info.signature, info.root), info.pe, join(info.grid), first_.pe,
                       join(first_.grid));
  }
  if (!mismatch_.empty()) over_ = true;
}

void PendingCollective::write_result(int rank) const {
  const Collective& collective = *collective_;
  const std::size_t bytes = collective.row_bytes;
  const auto row_from = [&](int member) {
    const Contribution& contribution = contributions_[member];
    const bool is_whole =
        contribution.result != nullptr && has_row_for_each_member(collective.kind);
    return contribution.tile + (is_whole ? rank * bytes : 0);
  };
  std::byte* const result = contributions_[rank].result;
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

void PendingCollective::complete() {
  if (over_ || abandoned_) return;
  const std::byte* total = nullptr;
  for (int rank = 0; rank < team_.size; ++rank) {
    std::byte* const result = contributions_[rank].result;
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

std::shared_ptr<PendingCollective> CollectiveMatcher::match(
    std::int64_t block, const ir::Team& team,
    const PendingCollective::CallInfo<std::string_view>& info,
    PendingCollective::Contribution&& contribution, const Collective* collective) {
  Shard& shard = shards_[block % shards_.size()];
  const std::lock_guard lock(shard.mutex);
  const auto entry = shard.open.try_emplace({block, team.id}).first;
  std::vector<std::shared_ptr<PendingCollective>>& queue = entry->second;
  const int rank = sync::rank_of(team, info.pe);
  auto place = std::ranges::partition_point(
      queue, [rank](const auto& pending) { return pending->contributions_[rank].has_arrived; });
  if (place == queue.end()) {
    place = queue.insert(place, std::make_shared<PendingCollective>());
    PendingCollective& opened = **place;
    opened.mutex_ = &shard.mutex;
    opened.team_ = team;
    opened.first_ = {std::string(info.signature), std::string(info.site), info.grid, info.root,
                     info.pe};
    opened.contributions_.resize(team.size);
    opened.absent_ = team.size;
  }
  std::shared_ptr<PendingCollective> pending = *place;
  pending->compare(info);
  pending->contributions_[rank] = std::move(contribution);
  if (collective != nullptr) pending->collective_ = collective;
  if (--pending->absent_ > 0) return pending;
  pending->complete();
  queue.erase(place);
  if (queue.empty()) shard.open.erase(entry);
  return pending;
}

std::shared_ptr<PendingCollective> CollectiveMatcher::post(const Block& block, const Call& call) {
  const LaunchContext& launch = *block.launch;
  const Collective& collective = *call.collective;
  const ir::Team& team = call.team;
  sync::Transport* const transport = launch.world->transport;
  if (transport != nullptr) {
    std::string header = pack(block.number, team, collective.signature, collective.site,
                              launch.grid, call.root, std::int32_t{launch.pe});
    header.resize((header.size() + kTileAlignment - 1) / kTileAlignment * kTileAlignment);
    // Each starts with another member, so that they do not all queue at one.
    const int me = sync::rank_of(team, launch.pe);
    for (int step = 1; step < team.size; ++step) {
      const int rank = (me + step) % team.size;
      transport->send(sync::member_of(team, rank), header, part_for(call, me, rank));
    }
  }
  std::shared_ptr<PendingCollective> pending =
      match(block.number, team,
            {collective.signature, collective.site, launch.grid, call.root, launch.pe},
            {true, call.tile, call.result}, &collective);
  if (transport != nullptr) {
    transport->progress();
  } else if (pending->is_over()) {
    for (int rank = 0; rank < team.size; ++rank)
      launch.world->rendezvous.wake(sync::member_of(team, rank));
  }
  return pending;
}

void CollectiveMatcher::receive(std::string message) {
  // The message is too long to lie inside the string, so these views survive its move.
  Unpacker fields(message);
  const auto block = fields.value<std::int64_t>();
  const auto team = fields.value<ir::Team>();
  const PendingCollective::CallInfo<std::string_view> info{
      fields.text(), fields.text(), fields.value<ir::Grid>(), fields.value<std::int32_t>(),
      fields.value<std::int32_t>()};
  const std::size_t padding = (fields.rest().size() - message.size()) % kTileAlignment;
  const auto* tile = reinterpret_cast<const std::byte*>(fields.rest().data() + padding);
  match(block, team, info, {true, tile, nullptr, std::move(message)}, nullptr);
}

}  // namespace tilewire::cpu
