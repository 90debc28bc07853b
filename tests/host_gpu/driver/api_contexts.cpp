// libcuda's errors, devices, contexts and partitions.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>
#include <vector>

#include "driver/api.h"
#include "driver/graph.h"
#include "machine/global_memory.h"

namespace host_gpu {
namespace {

thread_local Fault last_error{tilewire::driver::kSuccess, ""};
thread_local std::vector<tilewire::driver::Context> context_stack;

}  // namespace

int refuse(int result, std::string message) {
  last_error = {result, std::move(message)};
  return result;
}

int report_fault() {
  const std::optional<Fault> fault = Scheduler::instance().take_fault();
  return fault ? refuse(fault->result, fault->message) : tilewire::driver::kSuccess;
}

bool has_context() { return !context_stack.empty() && context_stack.back() != nullptr; }

Partition& current_partition() {
  return has_context() ? *reinterpret_cast<Partition*>(context_stack.back())
                       : Scheduler::instance().devices[0].whole;
}

Device& current_device() { return Scheduler::instance().devices.at(current_partition().device); }

int check_device(int ordinal) {
  constexpr int kInvalidDevice = 101;
  if (ordinal >= 0 && ordinal < device_count()) return tilewire::driver::kSuccess;
  return refuse(kInvalidDevice, text("there is no device %d", ordinal));
}

int device_count() { return std::min<int>(setting("TILEWIRE_HOST_GPU_DEVICES", 1), kMaxDevices); }
bool has_links() { return setting("TILEWIRE_HOST_GPU_UNLINKED", 0) == 0; }
bool has_multicast() { return setting("TILEWIRE_HOST_GPU_MULTICAST", 0) != 0; }
bool has_fabric() { return setting("TILEWIRE_HOST_GPU_FABRIC", 0) != 0; }

}  // namespace host_gpu

namespace tilewire::driver {

using host_gpu::check_device;
using host_gpu::current_device;
using host_gpu::kInvalidValue;
using host_gpu::Partition;
using host_gpu::refuse;
using host_gpu::Scheduler;

namespace {

std::size_t stack_limit = 1024;

host_gpu::Device& device_at(int ordinal) { return Scheduler::instance().devices.at(ordinal); }

Resource resource_of(unsigned sms) { return {.type = ResourceType::sms, .sm_count = sms}; }

template <class T, class Value>
int give(T* place, Value value) {
  *place = value;
  return kSuccess;
}

}  // namespace

int cuInit(unsigned) { return kSuccess; }

int cuDriverGetVersion(int* version) { return give(version, 13000); }

int cuGetErrorName(int result, const char** name) {
  switch (result) {
    case kSuccess: return give(name, "CUDA_SUCCESS");
    case kInvalidValue: return give(name, "CUDA_ERROR_INVALID_VALUE");
    case kOutOfMemory: return give(name, "CUDA_ERROR_OUT_OF_MEMORY");
    case host_gpu::kInvalidContext: return give(name, "CUDA_ERROR_INVALID_CONTEXT");
    case host_gpu::kAssertionFailed: return give(name, "CUDA_ERROR_ASSERT");
    case host_gpu::kLaunchFailed: return give(name, "CUDA_ERROR_LAUNCH_FAILED");
    default: return give(name, "CUDA_ERROR_UNKNOWN");
  }
}

int cuGetErrorString(int result, const char** text) {
  const host_gpu::Fault& last = host_gpu::last_error;
  return last.result == result ? give(text, last.message.c_str()) : cuGetErrorName(result, text);
}

int cuDeviceGetCount(int* count) { return give(count, host_gpu::device_count()); }

int cuDeviceGet(int* device, int ordinal) { return check_device(*device = ordinal); }

int cuDeviceGetName(char* name, int size, int device) {
  std::snprintf(name, size, "Tilewire GPU emulator");
  return check_device(device);
}

int cuDeviceGetUuid_v2(Uuid* uuid, int device) {
  *uuid = {static_cast<char>(1 + device)};
  uuid->back() = static_cast<char>(host_gpu::setting("TILEWIRE_HOST_GPU_SERIAL", 0));
  return check_device(device);
}

int cuDeviceGetPCIBusId(char* name, int size, int device) {
  std::snprintf(name, size, "FFFF:%02X:00.0", device);
  return check_device(device);
}

int cuDeviceGetP2PAttribute(int* value, PeerAttribute, int from, int to) {
  *value = host_gpu::has_links() ? 1 : 0;
  return from == to ? refuse(kInvalidValue, "the devices must differ")
                    : check_device(std::max(from, to));
}

int cuDeviceGetAttribute(int* value, DeviceAttribute attribute, int device) {
  if (const int result = check_device(device)) return result;
  switch (attribute) {
    case DeviceAttribute::sm_count: return give(value, device_at(device).whole.sms);
    case DeviceAttribute::l2_bytes: return give(value, 1 << 16);
    case DeviceAttribute::major: return give(value, 9);
    case DeviceAttribute::minor: return give(value, 0);
    case DeviceAttribute::descriptor_handles: return give(value, 1);
    case DeviceAttribute::rdma_writes_ordering: return give(value, host_gpu::rdma_ordering());
    case DeviceAttribute::fabric_handles:
      return give(value, 1);  // a card's says so with no IMEX too
    case DeviceAttribute::multicast: return give(value, host_gpu::has_multicast());
    default: return refuse(kInvalidValue, "the emulator does not know this attribute");
  }
}

int cuDevicePrimaryCtxRetain(Context* context, int device) {
  if (const int result = check_device(device)) return result;
  return give(context, reinterpret_cast<Context>(&device_at(device).whole));
}

int cuCtxGetCurrent(Context* context) {
  return give(context, host_gpu::has_context() ? host_gpu::context_stack.back() : nullptr);
}

int cuCtxPushCurrent_v2(Context context) {
  host_gpu::context_stack.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(Context* context) {
  HOST_GPU_NEEDS_CONTEXT();
  if (context != nullptr) *context = host_gpu::context_stack.back();
  host_gpu::context_stack.pop_back();
  return kSuccess;
}

int cuCtxGetDevice(int* device) {
  HOST_GPU_NEEDS_CONTEXT();
  return give(device, current_device().ordinal);
}

int cuCtxEnablePeerAccess(Context peer, unsigned) {
  HOST_GPU_NEEDS_CONTEXT();
  const int from = current_device().ordinal;
  const int to = reinterpret_cast<Partition*>(peer)->device;
  if (from == to || !host_gpu::has_links()) return refuse(kInvalidValue, "these are not peers");
  return host_gpu::global_memory::enable_peer_access(from, to) ? kSuccess
                                                               : kPeerAccessAlreadyEnabled;
}

int cuCtxSynchronize() {
  HOST_GPU_NEEDS_CONTEXT();
  if (const int result = host_gpu::check_no_capture_minds("cuCtxSynchronize")) return result;
  Scheduler::instance().await_all(current_device());
  return host_gpu::report_fault();
}

int cuCtxGetLimit(std::size_t* value, Limit) { return give(value, stack_limit); }

int cuCtxSetLimit(Limit, std::size_t value) {
  Scheduler::instance().await_all(current_device());
  return give(&stack_limit, value);
}

int cuDeviceGetDevResource(int device, Resource* resource, ResourceType) {
  if (const int result = check_device(device)) return result;
  return give(resource, resource_of(device_at(device).whole.sms));
}

int cuDevSmResourceSplitByCount(Resource* groups, unsigned* count, const Resource* whole,
                                Resource* rest, unsigned flags, unsigned min_sms) {
  if (min_sms > whole->sm_count) return refuse(kInvalidValue, "a group needs more SMs than exist");
  const unsigned step = (flags & kSplitIgnoringClusters) != 0 ? 2 : 8;
  const unsigned sms = std::max(step, (min_sms + step - 1) / step * step);
  const unsigned possible = whole->sm_count / sms;
  *count = groups == nullptr ? possible : std::min(*count, possible);
  if (groups != nullptr) std::fill_n(groups, *count, resource_of(sms));
  if (rest != nullptr) *rest = resource_of(whole->sm_count - *count * sms);
  return kSuccess;
}

// A description, the green context made from it, and that as a context, are all a `Partition`.

int cuDevResourceGenerateDesc(ResourceDescription* description, Resource* resources,
                              unsigned count) {
  auto* partition = new Partition;
  for (unsigned i = 0; i < count; ++i) partition->sms += resources[i].sm_count;
  return give(description, reinterpret_cast<ResourceDescription>(partition));
}

int cuGreenCtxCreate(GreenContext* context, ResourceDescription description, int device,
                     unsigned flags) {
  if (flags != kGreenContextDefaultStream) return refuse(kInvalidValue, "the flag is required");
  reinterpret_cast<Partition*>(description)->device = device;
  *context = reinterpret_cast<GreenContext>(description);
  return check_device(device);
}

int cuGreenCtxGetDevResource(GreenContext context, Resource* resource, ResourceType) {
  return give(resource, resource_of(reinterpret_cast<Partition*>(context)->sms));
}

int cuCtxFromGreenCtx(Context* context, GreenContext green) {
  return give(context, reinterpret_cast<Context>(green));
}

int cuStreamGetGreenCtx(Stream stream, GreenContext* context) {
  Partition* partition = host_gpu::stream_of(stream).partition;
  const bool green = partition != &device_at(partition->device).whole;
  return give(context, green ? reinterpret_cast<GreenContext>(partition) : nullptr);
}

}  // namespace tilewire::driver
