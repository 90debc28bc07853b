#pragma once

/// NVSHMEM's device functions that Tilewire calls, as X(result, name, parameters). A kernel sees
/// only these prototypes. Their code comes in at link time, as LTO-IR: a call into relocatable code
/// would serialise WGMMA.
#define TILEWIRE_NVSHMEM_ELEMENT_CALLS(X, name, Type) \
  X(void, nvshmem_##name##_p, (Type*, Type, int))     \
  X(Type, nvshmem_##name##_g, (const Type*, int))

#define TILEWIRE_NVSHMEM_WORD_CALLS(X, name, Type)               \
  TILEWIRE_NVSHMEM_ELEMENT_CALLS(X, name, Type)                  \
  X(void, nvshmem_##name##_atomic_add, (Type*, Type, int))       \
  X(void, nvshmem_##name##_atomic_set, (Type*, Type, int))       \
  X(Type, nvshmem_##name##_atomic_fetch_add, (Type*, Type, int)) \
  X(Type, nvshmem_##name##_atomic_fetch_and, (Type*, Type, int)) \
  X(Type, nvshmem_##name##_atomic_fetch_or, (Type*, Type, int))  \
  X(Type, nvshmem_##name##_atomic_fetch_xor, (Type*, Type, int)) \
  X(Type, nvshmem_##name##_atomic_swap, (Type*, Type, int))      \
  X(Type, nvshmem_##name##_atomic_compare_swap, (Type*, Type, Type, int))

#define TILEWIRE_NVSHMEM_CALLS(X)                                       \
  X(void*, nvshmem_ptr, (const void*, int))                             \
  X(void, nvshmem_putmem_nbi, (void*, const void*, unsigned long, int)) \
  X(void, nvshmem_getmem_nbi, (void*, const void*, unsigned long, int)) \
  X(void, nvshmem_fence, ())                                            \
  X(void, nvshmem_quiet, ())                                            \
  X(int, nvshmem_uint_test, (unsigned*, int, unsigned))                 \
  TILEWIRE_NVSHMEM_ELEMENT_CALLS(X, uchar, unsigned char)               \
  TILEWIRE_NVSHMEM_ELEMENT_CALLS(X, ushort, unsigned short)             \
  TILEWIRE_NVSHMEM_WORD_CALLS(X, uint, unsigned)                        \
  TILEWIRE_NVSHMEM_WORD_CALLS(X, ulonglong, unsigned long long)
