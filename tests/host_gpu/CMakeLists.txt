# The GPU emulator: an emulated libcuda, which is NVSHMEM and NVML too, and an emulated libnvrtc,
# which is nvJitLink too. See docs/testing.md.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(STATUS "The GPU emulator needs x86-64, and is left out")
  return()
endif()

file(GLOB driver_sources CONFIGURE_DEPENDS driver/*.cpp machine/*.cpp nvshmem/*.cpp)
add_library(host_cuda SHARED ${driver_sources} process.cpp
            "${PROJECT_SOURCE_DIR}/src/support/dtype.cpp"
            "${PROJECT_SOURCE_DIR}/src/support/float_formats.cpp")
add_library(host_nvrtc MODULE compiler/nvrtc.cpp compiler/nvjitlink.cpp process.cpp)

foreach(library host_cuda host_nvrtc)
  target_include_directories(${library} PRIVATE . include "${PROJECT_SOURCE_DIR}/include"
                                                "${PROJECT_SOURCE_DIR}/src")
  # A fault's report follows frame pointers, and a shadow stack cannot follow a fiber.
  target_compile_options(${library} PRIVATE -O2 -Wall -Wextra -Wno-missing-field-initializers
                                            -fno-omit-frame-pointer -fcf-protection=none)
  target_link_libraries(${library} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
set_source_files_properties(machine/tensor_cores.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(machine/arithmetic.cpp PROPERTIES COMPILE_OPTIONS -frounding-math)

target_compile_definitions(host_nvrtc PRIVATE HOST_COMPILER="${CMAKE_CXX_COMPILER}"
                           HOST_HEADERS="${CMAKE_CURRENT_SOURCE_DIR}/include"
                           HOST_DRIVER="$<TARGET_FILE:host_cuda>")
# Compiled kernels are cached under the library's date, so a changed header must change that.
file(GLOB_RECURSE host_headers CONFIGURE_DEPENDS include/*)
set_target_properties(host_nvrtc PROPERTIES LINK_DEPENDS "${host_headers}")

# With this beside it, nothing looks for NVSHMEM's headers.
file(TOUCH "${CMAKE_CURRENT_BINARY_DIR}/libnvshmem_device.ltoir.fatbin")

add_custom_target(host_gpu DEPENDS host_cuda host_nvrtc)
