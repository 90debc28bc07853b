#pragma once

#include <memory>

#include "driver/scheduler.h"
#include "machine/block.h"

namespace host_gpu {

inline constexpr u32 kMaxSharedBytes = 232448;

/// How many blocks of a kernel fit on one SM of an H100.
u32 blocks_per_sm(const Kernel& kernel, u32 threads, u32 shared_bytes);

/// One launch. Blocks start in order, and no more are resident than the partition has room for.
class Launch : public Work {
 public:
  /// Copies what `grid.parameters` point to.
  Launch(Grid grid, Partition& partition, bool may_start_early);
  ~Launch() override;

  bool advance(bool previous_done) override;
  [[nodiscard]] bool lets_next_start() const override;
  [[nodiscard]] bool may_start_early() const override { return may_start_early_; }

  [[nodiscard]] u64 blocks() const { return u64{grid_.size[0]} * grid_.size[1] * grid_.size[2]; }

 private:
  Grid grid_;
  Partition& partition_;
  bool may_start_early_;
  double sms_per_block_;
  std::vector<std::vector<TensorMap>> parameters_;  // as the most aligned type
  u64 started_ = 0;
  std::vector<std::unique_ptr<Block>> resident_;
};

}  // namespace host_gpu
