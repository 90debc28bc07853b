# The headers of {fmt} and DLPack come from the build requirements in pyproject.toml, or the system.

if(Python_EXECUTABLE)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(sys.path[1:]), end='')"
                  OUTPUT_VARIABLE python_path)
endif()

# Sets `variable` to the folder with `header`, which is new enough if `condition` compiles and holds.
function(find_header variable header wheel_folder condition requirement)
  find_path(${variable} ${header} HINTS ${python_path} PATH_SUFFIXES ${wheel_folder})
  set(folder "${${variable}}")
  set(remedy "Install ${requirement}, or set ${variable}.")
  if(NOT EXISTS "${folder}/${header}")
    unset(${variable} CACHE)  # so that the next run searches again
    message(FATAL_ERROR "${header} was not found. ${remedy}")
  endif()
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(is_new_enough
              SOURCE_FROM_CONTENT check.cpp "#include \"${folder}/${header}\"\nstatic_assert(${condition});\n"
              COMPILE_DEFINITIONS -w NO_CACHE)
  if(NOT is_new_enough)
    unset(${variable} CACHE)
    message(FATAL_ERROR "${folder}/${header} is too old. ${remedy}")
  endif()
endfunction()

find_header(FMT_INCLUDE_DIR fmt/format.h cmeel.prefix/include "FMT_VERSION >= 90100"
            "{fmt} 9.1 or later (libfmt-dev)")
if(TILEWIRE_PYTHON)
  find_header(DLPACK_INCLUDE_DIR dlpack/dlpack.h tvm_ffi/include "sizeof(DLPackExchangeAPI) > 0"
              "DLPack 1.3 or later for the Python module (pip install apache-tvm-ffi)")
else()
  find_header(DLPACK_INCLUDE_DIR dlpack/dlpack.h tvm_ffi/include "kDLCUDAManaged > 0"
              "DLPack 0.6 or later (libdlpack-dev)")
endif()
