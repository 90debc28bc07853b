find_package(GTest REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpp/*.cpp)
add_executable(tilewire_tests ${sources})
target_link_libraries(tilewire_tests PRIVATE tilewire GTest::gmock_main)
add_test(NAME tilewire_tests COMMAND tilewire_tests)
set_source_files_properties(cpp/text_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            IR_TEXT_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/ir_text")
set_source_files_properties(cpp/aliasing_test.cpp cpp/api_channels_test.cpp cpp/api_world_test.cpp
                            PROPERTIES COMPILE_DEFINITIONS STORED_FILES="${CMAKE_CURRENT_SOURCE_DIR}/stored")

# For clang-tidy's database only: the benchmark builds this against the installed package.
add_library(bench_compare OBJECT EXCLUDE_FROM_ALL ../bench/cpp/compare.cpp)
target_include_directories(bench_compare PRIVATE ../examples/cpp)
target_link_libraries(bench_compare PRIVATE tilewire)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_subdirectory(host_gpu)
endif()
