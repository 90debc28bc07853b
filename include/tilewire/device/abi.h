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
  collective_timeout,   // `other_pe` never arrived
  collective_mismatch,  // `awaited` is our signature, and `seen` is that of `other_pe`
  pe_out_of_range,      // `other_pe`
  flag_out_of_range,    // `index` along axis `seen`, whose extent is `awaited`
  loop_timeout,         // a loop polled memory until the deadline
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
};

/// One PE's view of its world.
struct World {
  i32 my_pe;
  u32 kernel;  // the host's name for the running kernel, copied into a failure
  u64 timeout_ns;
  u32* dead;           // mapped host memory, one word for the world; not zero ends every wait
  Failure* failure;    // mapped host memory, zeroed
  u32* failure_claim;  // device memory, zeroed; the thread that sets it writes `failure`
};

/// A symmetric allocation: the word that counts its epochs, and the bytes to each PE's copy.
template <int kPes>
struct Symmetric {
  u32* epoch;
  i64 peer_offsets[kPes];
};

struct Grid {
  i32 size[3];
  i32 first[3];  // added to `blockIdx`, for a grid too large for one launch
  u32* counter;  // zero between launches; hands out block ids
};

/// The 128 opaque bytes that `cuTensorMapEncodeTiled` fills.
struct alignas(64) TensorMap {
  u64 words[16];
};

// Enumerators, because NVRTC puts a constant variable in device memory.
enum : int {
  /// The start of shared memory holds the word that says the thread block has seen a failure.
  kReservedSharedBytes = 16,

  /// Blocks whose ids are equal modulo this take turns in one slot of the collectives' scratch.
  kCollectiveSlots = 64,
  /// A tile travels in rounds of this many 32-bit words.
  kRoundWords = 2048,
};

/// What one PE has sent in one round. A line holds a word and the round's number, so it vouches for
/// itself and needs no fence.
struct alignas(128) Inbox {
  u64 lines[kRoundWords];
  u64 signature;  // a line that says which collective the sender is in
};

/// Followed by two `Inbox`es for each PE, which successive rounds use in turn.
struct alignas(128) SlotHeader {
  u32 turn;   // how many blocks of this launch are done with the slot
  u32 round;  // the last one's number
};

}  // namespace tilewire::device
