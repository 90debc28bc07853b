#pragma once

#ifdef __CUDACC__
#define TILEWIRE_DEVICE __device__ __forceinline__
#define TILEWIRE_HOST_DEVICE __host__ __device__
#else
#define TILEWIRE_DEVICE inline
#define TILEWIRE_HOST_DEVICE
#endif

// The architecture, as 900 for sm_90. nvcc also parses device code for the host, where there is
// none.
#ifdef __CUDA_ARCH__
#define TILEWIRE_ARCH __CUDA_ARCH__
#else
#define TILEWIRE_ARCH 900
#endif

/// What the host and a kernel share. Plain C++ with no includes, so that NVRTC reads it too.
namespace tilewire::device {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

enum class Reduction { sum, min, max, prod, bit_and, bit_or, bit_xor };

enum class FailureKind : u32 {
  none,
  wait_timeout,         // `index` of the flag, `awaited`, `seen`
  wait_any_timeout,     // there are `index` flags; `awaited`, and `seen` in the first
  collective_timeout,   // `other_pe` never made the call `ours`
  collective_mismatch,  // `other_pe` made the call `theirs`
  slot_timeout,         // the block with linear id `index` kept its slot of a team's scratch
  loop_timeout,         // a loop polled memory until the deadline
  pe_out_of_range,      // `other_pe`, where there are `awaited`
  no_copy,              // `other_pe` is outside the team that allocated the array
  flag_out_of_range,    // `index` along axis `seen`, whose extent is `awaited`
  second_arrive,
  await_without_arrive,
  assertion,
  check,  // one that the language makes, such as of an index into a list
};

enum class Collective : u32 {
  barrier,
  all_reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  all_to_all,
  exchange,  // a round that hand-written code fills
};

/// What the members of a collective must agree on. It travels with every round, in 60 bits a word.
struct Call {
  enum : int { kTypeBit = 3, kReductionBit = 8, kRootBit = 11, kBlocksBit = 27, kBits = 60 };

  /// A grid of one axis is known by its size, and any other by a hash of its extents with this bit.
  enum : u32 { kHashedGrid = 1U << 31 };

  u64 what;  // the `Collective`, and from the bits above: DType, `Reduction`, root, grid
  /// From the high end, for each axis: a one, then as many zeros as its extent's logarithm.
  u64 shape;
};

/// The first thing that went wrong on a PE. `kind` is written last.
struct Failure {
  FailureKind kind;
  u32 kernel;
  u32 site;
  i32 other_pe;
  i32 block[3];
  i64 index;
  i64 awaited;
  i64 seen;
  Call ours;
  Call theirs;
};

/// One PE's view of its world.
struct World {
  i32 my_pe;
  u32 kernel;  // the host's name for the running kernel, copied into a failure
  u64 timeout_ns;
  /// Two zeroed words of mapped host memory for the world, aligned to 8 bytes. The first ends every
  /// wait once it is set. While the second is set, no wait's time runs.
  u32* dead;
  Failure* failure;    // mapped host memory, zeroed
  u32* failure_claim;  // device memory, zeroed; the thread that sets it writes `failure`
};

/// An offset that leads nowhere.
enum : i64 { kAbsent = -0x7fffffffffffffff - 1 };

/// The bytes from this PE's copy of an allocation to each copy, and to their multicast address.
template <int kCount>
struct Copies {
  i64 offsets[kCount];
  i64 multicast_offset = kAbsent;
};

/// A symmetric allocation, and the word that counts its epochs.
template <int kPes>
struct Symmetric {
  u32* epoch;
  Copies<kPes> copies;
};

/// A PE's place in a team, whose member i is PE `start + i * stride`.
struct Membership {
  i32 rank;
  i32 start;
  i32 stride;
  u32 number;     // among the kernel's teams; two that are the same team have one number
  u32 slots;      // in `scratch`. Blocks whose ids are equal modulo this share one, in order
  char* scratch;  // symmetric, zeroed once, `slots * slot_bytes(members)` long
};

template <int kMembers>
struct Team : Membership {
  Copies<kMembers> scratch_copies;  // by rank
};

/// In a world that spans a network, a peer's address is its NVSHMEM symmetric address with a tag in
/// the high bits: NVSHMEM's number for the PE, plus one, and whether the PE's memory is unmapped.
enum : int { kUnmappedBit = 55, kTagBit = 56 };

TILEWIRE_HOST_DEVICE constexpr u64 network_tag(i32 pe, bool is_mapped) {
  return static_cast<u64>(pe + 1) << kTagBit | (is_mapped ? 0 : u64{1} << kUnmappedBit);
}

enum : u32 { kStagingSlots = 256, kStagingSlotBytes = 64 << 10 };

/// One PE's means of reaching such peers.
struct Network {
  i32 my_pe;      // NVSHMEM's number
  u32* locks;     // one for each slot; zero while it is free
  char* staging;  // the slots, in NVSHMEM's heap: a network can reach no other memory
};

/// What one PE knows of an emulated link. Times are those of `now_ns`, and only grow.
struct LinkClocks {
  enum : u32 { kStamps = 1 << 15 };

  u64 sent;             // when the last byte that the PE has put will have left
  u64 fetched;          // and the last that it has asked for will have come
  u64 stamps[kStamps];  // by a hash of a flag's address: when its last signal arrives
};

struct LinkModel {
  LinkClocks* clocks;  // symmetric, and zeroed once
  u32 latency_ns;
  float ns_per_byte;
};

template <int kPes>
struct EmulatedLink : LinkModel {
  Copies<kPes> copies;
};

struct Grid {
  i32 size[3];
  i32 first[3];  // added to `blockIdx`, for a grid too large for one launch
  u32* counter;  // two words, zero between launches, that hand out block ids and transfers
};

/// The end of a span of the timeline, which began at the same role's previous event.
struct Event {
  u64 time_ns;  // zero in a place that was reserved and not used
  u64 address;  // of the flag, or in the array
  i64 value;
  i64 seen;
  u32 launch;
  u32 mark;  // the place in the kernel
  u32 cta;
  u32 block;
};

/// What the host asks of a kernel that is compiled to be observed.
struct Observation {
  u64* reserved;  // counts places in `events`; null if nothing is recorded
  Event* events;
  u64 capacity;
  u64 delay_seed;  // zero for no delays
  u32 launch;
};

/// The 128 opaque bytes that `cuTensorMapEncodeTiled` fills.
struct alignas(64) TensorMap {
  u64 words[16];
};

/// A `MapSwitch` cycles through this many maps: more than a channel has stages in flight.
enum : int { kMapSlots = 8 };

// Enumerators, because NVRTC puts a constant variable in device memory.
enum : int {
  /// The start of shared memory holds the word that says the CTA has seen a failure.
  kReservedSharedBytes = 16,

  /// An inbox holds what a block receives in one round of a collective: a 16-byte place for each
  /// vector, in an area for each `Wire`. A flagged place takes two lines.
  kFlaggedPlaces = 1024,
  kLamportPlaces = 2048,
  kPlainPlaces = 4096,
  kMostMembers = kFlaggedPlaces,
  kSlotHeaderBytes = 128,
};

/// After the three areas come a spare plain place and a line for the `Call` of each member.
TILEWIRE_HOST_DEVICE constexpr u64 inbox_lines(int members) {
  const int padded = (members + 7) / 8 * 8;
  return 2 * kFlaggedPlaces + kLamportPlaces + kPlainPlaces + 2 * padded;
}

/// A slot starts with a word whose low half is its last round's number, and whose high half counts
/// the blocks of this launch that are done with it. Successive rounds use its two inboxes in turn.
TILEWIRE_HOST_DEVICE constexpr u64 slot_bytes(int members) {
  return kSlotHeaderBytes + inbox_lines(members) * 2 * 16;
}

}  // namespace tilewire::device
