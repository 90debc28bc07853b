#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

/// The types and numbers of the CUDA driver's ABI that Tilewire uses, so that it builds with no
/// toolkit.
namespace tilewire::driver {

using Context = struct OpaqueContext*;
using GreenContext = struct OpaqueGreenContext*;
using ResourceDescription = struct OpaqueResourceDescription*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Graph = struct OpaqueGraph*;
using UserObject = struct OpaqueUserObject*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using NvrtcProgram = struct OpaqueNvrtcProgram*;
using LinkJob = struct OpaqueLinkJob*;

enum class LinkInput : int { lto_ir = 3, any = 10 };
using MemoryHandle = unsigned long long;
using FabricHandle = std::array<unsigned char, 64>;
using Uuid = std::array<char, 16>;

/// GPUs past this many are not used.
inline constexpr int kMaxGpus = 64;

// Results.
inline constexpr int kSuccess = 0;
inline constexpr int kOutOfMemory = 2;
inline constexpr int kStubLibrary = 34;
inline constexpr int kNoDevice = 100;
inline constexpr int kNotReady = 600;
inline constexpr int kPeerAccessAlreadyEnabled = 704;

// Flags.
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventWithoutTiming = 2;
inline constexpr unsigned kPinnedPortableAndMapped = 1 | 2;
inline constexpr unsigned kGreenContextDefaultStream = 1;
inline constexpr unsigned kSplitIgnoringClusters = 1;
inline constexpr unsigned kUserObjectWithoutSync = 1;
inline constexpr unsigned kMoveUserObject = 1;
inline constexpr int kReadAndWrite = 3;

/// Handles 0 and 1 name the legacy default stream, and 2 the calling thread's own.
inline constexpr std::uintptr_t kPerThreadStream = 2;

enum class DeviceAttribute : int {
  sm_count = 16,
  l2_bytes = 38,
  major = 75,
  minor = 76,
  descriptor_handles = 103,
  rdma_writes_ordering = 118,
  fabric_handles = 128,
  multicast = 132,
};
enum class PeerAttribute : int { access = 2, native_atomics = 3 };
enum class PointerAttribute : int { device_ordinal = 9, access = 16 };
enum class HandleType : int { none, descriptor, fabric = 8 };
enum class Granularity : int { minimum, recommended };
enum class FunctionAttribute : int { local_bytes = 3, max_dynamic_shared_bytes = 8 };
enum class Limit : int { stack_bytes = 0 };
enum class CaptureStatus : int { none, active, invalidated };
enum class CaptureMode : int { global, this_thread, relaxed };
enum class ResourceType : int { invalid, sms };
enum class MapType : int {
  uint8 = 0,
  uint16 = 1,
  uint32 = 2,
  uint64 = 4,
  float16 = 6,
  float32 = 7,
  bfloat16 = 9,
  tfloat32 = 11
};
enum class MapSwizzle : int { none, bytes_32, bytes_64, bytes_128 };
enum class MapPromotion : int { none, bytes_64, bytes_128, bytes_256 };
enum class LaunchAttributeId : int {
  cooperative = 2,
  cluster_size = 4,
  programmatic_serialization = 6
};

/// `CUdevResource`, version 1.
struct alignas(8) Resource {
  ResourceType type;
  unsigned char internal[92];
  unsigned sm_count;
  unsigned char rest[44];
};
static_assert(sizeof(Resource) == 144);

/// `CUmemLocation`, of a device.
struct MemoryLocation {
  int type = 1;
  int device = 0;
};

/// `CUmemAllocationProp`, of pinned memory.
struct MemoryProperties {
  int type = 1;
  HandleType shared_by = HandleType::none;
  MemoryLocation location;
  void* windows_security = nullptr;
  std::uint64_t flags = 0;
};
static_assert(sizeof(MemoryProperties) == 32);

/// `CUmemAccessDesc`.
struct MemoryAccess {
  MemoryLocation location;
  int rights = 0;
};

/// `CUmulticastObjectProp`.
struct MulticastProperties {
  unsigned devices = 0;
  std::size_t bytes = 0;
  unsigned long long shared_by = 0;
  unsigned long long flags = 0;
};

/// `CUlaunchAttribute`, whose union we use for a flag or for a cluster's three extents.
struct LaunchAttribute {
  LaunchAttributeId id;
  alignas(8) int values[16];
};
static_assert(sizeof(LaunchAttribute) == 72);

struct LaunchConfig {
  unsigned blocks[3];
  unsigned threads[3];
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};
static_assert(sizeof(LaunchConfig) == 56);

}  // namespace tilewire::driver
