#include "driver/launch.h"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace host_gpu {

u32 blocks_per_sm(const Kernel& kernel, u32 threads, u32 shared_bytes) {
  threads = (threads + kLanes - 1) / kLanes * kLanes;
  const u32 registers = (kernel.header.registers + 7) / 8 * 8;
  return std::min({32U, 2048 / threads, 65536 / (registers * threads),
                   (kMaxSharedBytes + kSharedBase) / (shared_bytes + kSharedBase)});
}

Launch::Launch(Grid grid, Partition& partition, bool may_start_early)
    : grid_(std::move(grid)),
      partition_(partition),
      may_start_early_(may_start_early),
      sms_per_block_(1.0 / blocks_per_sm(*grid_.kernel, grid_.threads, grid_.shared_bytes)) {
  static std::atomic<u32> launches;
  std::seed_seq seed{setting("TILEWIRE_HOST_GPU_SEED", 1), launches++};
  grid_.random.seed(seed);
  for (std::size_t i = 0; i < grid_.parameters.size(); ++i) {
    const u32 bytes = grid_.kernel->entry->parameter_sizes[i];
    void* copy = parameters_.emplace_back(bytes / sizeof(TensorMap) + 1).data();
    grid_.parameters[i] = std::memcpy(copy, grid_.parameters[i], bytes);
  }
}

Launch::~Launch() {
  if (!resident_.empty()) partition_.busy_sms -= resident_.size() * sms_per_block_;
}

bool Launch::advance(bool previous_done) {
  grid_.previous_grid_done = previous_done;
  // Most blocks end in their first time slice, so starting a few at a time keeps few stacks in use.
  constexpr double kSlack = 1e-6;
  for (u32 count = 1 + grid_.random() % 3; count > 0 && started_ < blocks(); --count) {
    const u32 cluster = grid_.cluster_blocks;
    // Tests go down to one SM, on which no card would be asked to run a cluster.
    const double room = std::max<double>(partition_.sms, cluster * sms_per_block_);
    if (partition_.busy_sms + cluster * sms_per_block_ > room + kSlack) break;
    for (u32 i = 0; i < cluster; ++i)
      resident_.push_back(std::make_unique<Block>(grid_, started_++));
    if (cluster == 2) resident_.back()->pair_with(*resident_[resident_.size() - 2]);
    partition_.busy_sms += cluster * sms_per_block_;
  }
  std::ranges::shuffle(resident_, grid_.random);
  for (const auto& block : resident_) block->advance();
  partition_.busy_sms -= sms_per_block_ * std::erase_if(resident_, [](const auto& block) {
                           return block->finished();
                         });
  return started_ == blocks() && resident_.empty();
}

bool Launch::lets_next_start() const {
  return started_ == blocks() && std::ranges::all_of(resident_, [](const auto& block) {
           return block->let_next_grid_start;
         });
}

}  // namespace host_gpu
