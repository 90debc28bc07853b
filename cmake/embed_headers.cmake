# Writes OUTPUT, a C++ file that holds the headers in INCLUDE_DIR/tilewire/device as strings, so
# that NVRTC needs no file of ours at run time.
file(GLOB_RECURSE headers RELATIVE "${INCLUDE_DIR}" "${INCLUDE_DIR}/tilewire/device/*")
set(rows "")
foreach(header IN LISTS headers)
  file(READ "${INCLUDE_DIR}/${header}" text)
  string(APPEND rows "      {\"${header}\", R\"tilewire_header(${text})tilewire_header\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"cuda/compile.h\"

const std::vector<tilewire::cuda::Header>& tilewire::cuda::device_headers() {
  static const std::vector<Header> headers{
${rows}  };
  return headers;
}
")
