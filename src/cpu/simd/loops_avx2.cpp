#ifdef __x86_64__
#include "cpu/simd/vector_loops.h"

constinit const tilewire::cpu::VectorLoops tilewire::cpu::kAvx2Loops = vector_loops_named("avx2");
#endif
