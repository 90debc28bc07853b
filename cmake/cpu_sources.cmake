# The CPU back end's inner loops are optimised in every build: tests run through them, and the
# files for wider vectors must inline everything (see src/cpu/simd/loop_forms.h).

function(add_cpu_options options)
  list(TRANSFORM ARGN PREPEND "${PROJECT_SOURCE_DIR}/src/cpu/")
  set_property(SOURCE ${ARGN} APPEND PROPERTY COMPILE_OPTIONS ${options})
endfunction()

# A slot of a frame holds values of different types in turn.
file(GLOB_RECURSE cpu_sources RELATIVE "${PROJECT_SOURCE_DIR}/src/cpu" "${PROJECT_SOURCE_DIR}/src/cpu/*.cpp")
add_cpu_options(-fno-strict-aliasing ${cpu_sources})

add_cpu_options(-O2 simd/loops.cpp steps/strided_copy.cpp steps/tile_steps.cpp steps/memory_steps.cpp
                steps/control_steps.cpp interpreter.cpp)
set_property(SOURCE "${PROJECT_SOURCE_DIR}/src/sync/atomics.cpp" APPEND PROPERTY COMPILE_OPTIONS -O2 -fno-strict-aliasing)

# The last option lets the matrix product use fused multiply-adds.
set(vector_options -O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Counts are powers of two, so code for the end of a loop would be wasted.
  list(APPEND vector_options --param=vect-epilogues-nomask=0 --param=max-completely-peel-times=4)
endif()
add_cpu_options("${vector_options}" simd/loops_baseline.cpp simd/loops_avx2.cpp simd/loops_avx512.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_options("-mavx2;-mfma;-mf16c" simd/loops_avx2.cpp simd/loops_avx512.cpp)
  add_cpu_options("-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mprefer-vector-width=512" simd/loops_avx512.cpp)
endif()
