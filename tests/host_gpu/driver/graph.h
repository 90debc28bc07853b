#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "driver/scheduler.h"
#include "driver/types.h"

namespace host_gpu {

/// Makes a piece of work afresh for each replay.
using Node = std::function<std::unique_ptr<Work>()>;

/// What one stream was given during a capture, in order.
struct Graph {
  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

/// Puts work on a stream, or in the graph that the stream is being captured into.
void enqueue(Stream& stream, Node node);

/// For a call that cannot be captured. If `stream` is being captured, that fails, and so does this.
int check_not_captured(Stream& stream, const char* call);

/// For a call that CUDA forbids during a capture, even another thread's, unless the calling thread
/// has relaxed its mode. It fails likewise.
int check_no_capture_minds(const char* call);

}  // namespace host_gpu
