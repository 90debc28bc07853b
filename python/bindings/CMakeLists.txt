execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# The stable ABI takes effect where `wheel.py-api` asks for it, as in scripts/wheel.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_link_libraries(_core PRIVATE tilewire)

if(SKBUILD)
  # A wheel carries its own hidden C++ library, since the one beside a Python may be older.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_link_options(_core PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
  endif()
  install(TARGETS _core LIBRARY DESTINATION tilewire)
else()
  # A plain CMake build puts the module beside the sources, for use with PYTHONPATH=python.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/tilewire")

  # The type stub is checked in, so that mypy needs no build. This target renews it.
  add_custom_target(stub
    COMMAND "${Python_EXECUTABLE}" -m nanobind.stubgen --quiet --include-private --exclude-docstrings
            -m tilewire._core -o tilewire/_core.pyi
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/python"
    DEPENDS _core
    VERBATIM)
endif()
