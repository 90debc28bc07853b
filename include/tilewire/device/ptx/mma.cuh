#pragma once

#include "tilewire/device/abi.h"

/// The tensor cores. One instruction is 32 bytes deep along K. `Acc` is float, or i32 for the
/// 8-bit integers, whose sums saturate after each instruction.
namespace tilewire::device {

enum class Input { f16, bf16, tf32, e4m3, e5m2, s8, u8 };

namespace detail {

template <Input>
inline constexpr char kInput[] = ".f16";
#define TILEWIRE_NAME(input) \
  template <>                \
  inline constexpr char kInput<Input::input>[] = "." #input
TILEWIRE_NAME(bf16);
TILEWIRE_NAME(tf32);
TILEWIRE_NAME(e4m3);
TILEWIRE_NAME(e5m2);
TILEWIRE_NAME(s8);
TILEWIRE_NAME(u8);
#undef TILEWIRE_NAME

template <Input kA>
inline constexpr int kDepth = kA <= Input::bf16   ? 16
                              : kA == Input::tf32 ? 8
                                                  : 32;

// WGMMA's last operands: scale-d, for floats the signs, then for 16-bit inputs the transposes.
template <bool kAdds>
inline constexpr char kScale[] = {'0' + kAdds, '\0'};
template <int kDepth, bool kSharedA, bool kAdds, bool kTransposeA, bool kTransposeB>
inline constexpr char kOptions[] = {'0' + kAdds, ',', '1', ',', '1', '\0'};
template <bool kAdds, bool kTransposeA, bool kTransposeB>
inline constexpr char kOptions<16, true, kAdds, kTransposeA, kTransposeB>[] = {
    '0' + kAdds, ',', '1', ',', '1', ',', '0' + kTransposeA, ',', '0' + kTransposeB, '\0'};
template <bool kAdds, bool kTransposeA, bool kTransposeB>
inline constexpr char kOptions<16, false, kAdds, kTransposeA, kTransposeB>[] = {
    '0' + kAdds, ',', '1', ',', '1', ',', '0' + kTransposeB, '\0'};

}  // namespace detail

/// `mma.sync.m16n8`: d[0..3] += a[0..3] x b[0..1], in the fragments of the PTX manual. The whole
/// warp calls it. Not for the 8-bit floats.
template <Input kA, Input kB, class Acc>
TILEWIRE_DEVICE void mma_sync(Acc* d, const u32* a, const u32* b) {
#define TILEWIRE_MMA(overflow, type, constraint)                                                   \
  asm("mma.sync.aligned.m16n8k%10.row.col" overflow type "%11%12" type                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
      : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "n"(detail::kDepth<kA>), \
        "C"(detail::kInput<kA>), "C"(detail::kInput<kB>))
  if constexpr (kA >= Input::s8) {
    TILEWIRE_MMA(".satfinite", ".s32", "+r");
  } else {
    TILEWIRE_MMA("", ".f32", "+f");
  }
#undef TILEWIRE_MMA
}

// The rest is sm_90a only, and a whole warpgroup calls it.

/// Comes before the first `wgmma` that uses registers which ordinary code has touched.
TILEWIRE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TILEWIRE_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// All but the newest `kPending` groups are done with their registers and shared memory.
template <int kPending>
TILEWIRE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the C++ compiler from moving an access to this register across a fence or a wait.
TILEWIRE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TILEWIRE_DEVICE void pin(i32& value) { asm volatile("" : "+r"(value)::"memory"); }
TILEWIRE_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// An instruction names each of its N / 2 accumulator registers, so every N needs a text of its own.
// The accumulators must be the first operands, which moves the numbers of the others.
// clang-format off
#define TILEWIRE_D4(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define TILEWIRE_D8(c, i) TILEWIRE_D4(c, i), TILEWIRE_D4(c, (i) + 4)
#define TILEWIRE_D16(c, i) TILEWIRE_D8(c, i), TILEWIRE_D8(c, (i) + 8)
#define TILEWIRE_D32(c, i) TILEWIRE_D16(c, i), TILEWIRE_D16(c, (i) + 16)
#define TILEWIRE_D64(c, i) TILEWIRE_D32(c, i), TILEWIRE_D32(c, (i) + 32)
#define TILEWIRE_D128(c, i) TILEWIRE_D64(c, i), TILEWIRE_D64(c, (i) + 64)
#define TILEWIRE_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define TILEWIRE_LIST4 "%0,%1,%2,%3"
#define TILEWIRE_LIST8 TILEWIRE_LIST4 ",%4,%5,%6,%7"
#define TILEWIRE_LIST16 TILEWIRE_LIST8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TILEWIRE_LIST32 TILEWIRE_LIST16 ",%16,%17,%18,%19" TILEWIRE_TEN(2) ",%30,%31"
#define TILEWIRE_LIST64 TILEWIRE_LIST32 ",%32,%33,%34,%35,%36,%37,%38,%39" TILEWIRE_TEN(4) \
  TILEWIRE_TEN(5) ",%60,%61,%62,%63"
#define TILEWIRE_LIST128 TILEWIRE_LIST64 ",%64,%65,%66,%67,%68,%69" TILEWIRE_TEN(7) TILEWIRE_TEN(8) \
  TILEWIRE_TEN(9) TILEWIRE_TEN(10) TILEWIRE_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define TILEWIRE_SIZE(count, n, k, ta, tb, options, db, a0, a1, a2, a3)                          \
  if constexpr (kN == 2 * count) {                                                               \
    TILEWIRE_FORMS(count, "%" #n "k%" #k, "%" #ta "%" #tb, "%" #db ", %" #options, "%" #a0,      \
                   "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}")                                      \
  }
#define TILEWIRE_WGMMA(count, name, c, a_text, rest, options, ...)                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" name " {" TILEWIRE_LIST##count "}, "          \
               a_text ", " rest ";"                                                              \
               : TILEWIRE_D##count(c, 0)                                                         \
               : "n"(kN), "n"(detail::kDepth<kA>), "C"(detail::kInput<kA>),                      \
                 "C"(detail::kInput<kB>), "C"(options), "l"(b), __VA_ARGS__);
#define TILEWIRE_OPTIONS (detail::kOptions<detail::kDepth<kA>, kSharedA, kAdds, kTransposeA, kTransposeB>)
#define TILEWIRE_FORMS(count, shape, inputs, rest, shared_a, register_a)                         \
  if constexpr (kSharedA && kA >= Input::s8)                                                     \
    TILEWIRE_WGMMA(count, shape ".satfinite.s32" inputs, "+r", shared_a, rest,                   \
                   detail::kScale<kAdds>, "l"(a))                                                \
  else if constexpr (kSharedA)                                                                   \
    TILEWIRE_WGMMA(count, shape ".f32" inputs, "+f", shared_a, rest, TILEWIRE_OPTIONS, "l"(a))   \
  else                                                                                           \
    TILEWIRE_WGMMA(count, shape ".f32" inputs, "+f", register_a, rest, TILEWIRE_OPTIONS,         \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

/// Starts d[0..N/2) += A[64, K] x B[K, N], for N a power of two from 8 to 256. `b` is a descriptor
/// of shared memory. `a` is one too (a `u64`), or for floats this thread's four words (a `const
/// u32*`). A transposed operand is MN-major, which only 16-bit inputs can be. Unless it `kAdds`, it
/// overwrites d.
template <int kN, Input kA, Input kB, bool kTransposeA, bool kTransposeB, bool kAdds = true,
          class Acc, class A>
TILEWIRE_DEVICE void wgmma(Acc* d, A a, u64 b) {
  constexpr bool kSharedA = requires { a & 1; };
  TILEWIRE_SIZE(4, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13)
  TILEWIRE_SIZE(8, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17)
  TILEWIRE_SIZE(16, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25)
  TILEWIRE_SIZE(32, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41)
  TILEWIRE_SIZE(64, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73)
  TILEWIRE_SIZE(128, 128, 129, 130, 131, 132, 133, 134, 135, 136, 137)
}
// clang-format on

}  // namespace tilewire::device
