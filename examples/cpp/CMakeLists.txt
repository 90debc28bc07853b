# cmake -S examples/cpp -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(tilewire_examples LANGUAGES CXX)

find_package(tilewire REQUIRED)

foreach(example remote_add all_gather_matmul launch_exported)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE tilewire::tilewire)
endforeach()
