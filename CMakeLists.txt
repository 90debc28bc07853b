cmake_minimum_required(VERSION 3.25)
project(tilewire VERSION 0.1.0 LANGUAGES CXX)

option(TILEWIRE_PYTHON "Build the Python module" ON)
option(TILEWIRE_TESTS "Build the C++ tests and the GPU emulator" OFF)
option(TILEWIRE_FUZZ "Build the libFuzzer targets; needs Clang" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
if(TILEWIRE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
else()
  find_package(Python QUIET COMPONENTS Interpreter)
endif()
include(cmake/headers.cmake)

file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS include/tilewire/device/*)
add_custom_command(
  OUTPUT device_headers.cpp
  COMMAND "${CMAKE_COMMAND}" "-DINCLUDE_DIR=${PROJECT_SOURCE_DIR}/include" -DOUTPUT=device_headers.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake"
  DEPENDS ${device_headers} cmake/embed_headers.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(tilewire STATIC ${sources} device_headers.cpp)
include(cmake/cpu_sources.cmake)
add_library(tilewire::tilewire ALIAS tilewire)
# Targets of this project see the internals. Users of the installed package see only include/.
add_library(tilewire_internals INTERFACE)
target_include_directories(tilewire_internals INTERFACE include src)
target_include_directories(tilewire_internals SYSTEM INTERFACE "${FMT_INCLUDE_DIR}" "${DLPACK_INCLUDE_DIR}")
target_compile_definitions(tilewire_internals INTERFACE FMT_HEADER_ONLY TILEWIRE_VERSION="${PROJECT_VERSION}")
target_compile_options(tilewire_internals INTERFACE -Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # It takes `"text" + std::string()` for an overlapping copy.
  target_compile_options(tilewire_internals INTERFACE -Wno-restrict)
endif()
target_compile_features(tilewire PUBLIC cxx_std_20)
target_link_libraries(tilewire PUBLIC $<BUILD_INTERFACE:tilewire_internals> Threads::Threads ${CMAKE_DL_LIBS})
include(cmake/package.cmake)

if(TILEWIRE_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(TILEWIRE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TILEWIRE_FUZZ)
  add_executable(ir_text_fuzzer tests/fuzz/ir_text_fuzzer.cpp)
  target_link_libraries(ir_text_fuzzer PRIVATE tilewire -fsanitize=fuzzer)
endif()
