// libcuda's capture and replay of graphs, each the work of one stream.

#include <map>
#include <utility>

#include "driver/api.h"
#include "driver/graph.h"

namespace host_gpu {
namespace {

using tilewire::driver::CaptureMode;
using tilewire::driver::kSuccess;

constexpr int kIllegalState = 401;
constexpr int kCaptureUnsupported = 900;
constexpr int kCaptureInvalidated = 901;

struct Capture {
  CaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::unique_ptr<Graph> graph = std::make_unique<Graph>();
  const char* spoiled_by = nullptr;
};

std::mutex mutex;
auto& captures = *new std::map<const Stream*, Capture>;
thread_local CaptureMode this_threads_mode = CaptureMode::global;

int spoil(Capture& capture, const char* call) {
  capture.spoiled_by = call;
  return refuse(kCaptureUnsupported, text("%s is not permitted during a capture", call));
}

/// Holds a graph's user objects until a replay has ended.
struct Hold : Work {
  std::vector<std::shared_ptr<void>> user_objects;
  bool advance(bool) override { return true; }
};

Graph& graph_of(void* handle) { return *static_cast<Graph*>(handle); }

}  // namespace

void enqueue(Stream& stream, Node node) {
  {
    const std::lock_guard lock(mutex);
    if (const auto found = captures.find(&stream); found != captures.end()) {
      return found->second.graph->nodes.push_back(std::move(node));
    }
  }
  Scheduler::instance().submit(stream, node());
}

int check_not_captured(Stream& stream, const char* call) {
  const std::lock_guard lock(mutex);
  const auto found = captures.find(&stream);
  return found == captures.end() ? kSuccess : spoil(found->second, call);
}

int check_no_capture_minds(const char* call) {
  if (this_threads_mode == CaptureMode::relaxed) return kSuccess;
  const std::lock_guard lock(mutex);
  for (auto& [stream, capture] : captures) {
    const bool minds =
        capture.thread == std::this_thread::get_id()
            ? capture.mode != CaptureMode::relaxed
            : capture.mode == CaptureMode::global && this_threads_mode == CaptureMode::global;
    if (minds) return spoil(capture, call);
  }
  return kSuccess;
}

}  // namespace host_gpu

namespace tilewire::driver {

using host_gpu::captures;
using host_gpu::graph_of;
using host_gpu::refuse;
using host_gpu::stream_of;

int cuStreamBeginCapture_v2(Stream stream, CaptureMode mode) {
  const std::lock_guard lock(host_gpu::mutex);
  if (captures.emplace(&stream_of(stream), host_gpu::Capture{mode}).second) return kSuccess;
  return refuse(host_gpu::kIllegalState, "the stream is being captured already");
}

int cuStreamEndCapture(Stream stream, Graph* graph) {
  const std::lock_guard lock(host_gpu::mutex);
  const auto ended = captures.extract(&stream_of(stream));
  if (!ended) return refuse(host_gpu::kIllegalState, "the stream is not being captured");
  if (const char* call = ended.mapped().spoiled_by) {
    return refuse(host_gpu::kCaptureInvalidated, host_gpu::text("%s spoiled the capture", call));
  }
  *graph = reinterpret_cast<Graph>(ended.mapped().graph.release());
  return kSuccess;
}

int cuStreamGetCaptureInfo_v2(Stream stream, CaptureStatus* status, std::uint64_t*, Graph* graph,
                              const void**, std::size_t*) {
  const std::lock_guard lock(host_gpu::mutex);
  const auto found = captures.find(&stream_of(stream));
  *status = found == captures.end()    ? CaptureStatus::none
            : found->second.spoiled_by ? CaptureStatus::invalidated
                                       : CaptureStatus::active;
  if (*status == CaptureStatus::active && graph != nullptr) {
    *graph = reinterpret_cast<Graph>(found->second.graph.get());
  }
  return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  std::swap(*mode, host_gpu::this_threads_mode);
  return kSuccess;
}

int cuUserObjectCreate(UserObject* object, void* data, void (*destroy)(void*), unsigned references,
                       unsigned) {
  if (references != 1) return refuse(host_gpu::kInvalidValue, "the emulator counts only one");
  *object = reinterpret_cast<UserObject>(new std::shared_ptr<void>(data, destroy));
  return kSuccess;
}

int cuGraphRetainUserObject(Graph graph, UserObject object, unsigned, unsigned flags) {
  if (flags != kMoveUserObject) return refuse(host_gpu::kInvalidValue, "the object must be moved");
  const std::unique_ptr<std::shared_ptr<void>> moved(
      reinterpret_cast<std::shared_ptr<void>*>(object));
  graph_of(graph).user_objects.push_back(*moved);
  return kSuccess;
}

// An executable graph is a copy of the one that it was made from.

int cuGraphInstantiateWithFlags(Graph* executable, Graph graph, unsigned long long) {
  *executable = reinterpret_cast<Graph>(new host_gpu::Graph(graph_of(graph)));
  return kSuccess;
}

int cuGraphLaunch(Graph executable, Stream stream) {
  for (const host_gpu::Node& node : graph_of(executable).nodes) enqueue(stream_of(stream), node);
  enqueue(stream_of(stream), [user_objects = graph_of(executable).user_objects] {
    auto hold = std::make_unique<host_gpu::Hold>();
    hold->user_objects = user_objects;
    return hold;
  });
  return kSuccess;
}

int cuGraphDestroy(Graph graph) {
  delete &graph_of(graph);
  return kSuccess;
}

int cuGraphExecDestroy(Graph executable) { return cuGraphDestroy(executable); }

}  // namespace tilewire::driver
