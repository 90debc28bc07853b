# The program of the benchmark group `cpp`, which builds it.
cmake_minimum_required(VERSION 3.25)
project(tilewire_bench LANGUAGES CXX)

find_package(tilewire REQUIRED)

add_executable(compare compare.cpp)
target_include_directories(compare PRIVATE ../../examples/cpp)
target_link_libraries(compare PRIVATE tilewire::tilewire)
