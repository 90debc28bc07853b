// The emulated NVRTC: compiles a kernel's source, unchanged, with the host's C++ compiler.

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "driver/types.h"
#include "image.h"
#include "process.h"

namespace tilewire::driver {

struct OpaqueNvrtcProgram {
  std::string source;
  std::vector<std::pair<std::string, std::string>> headers;  // name and text
  std::string log;
  std::string cubin;
};

}  // namespace tilewire::driver

namespace host_gpu {
namespace {

namespace fs = std::filesystem;
using Program = tilewire::driver::OpaqueNvrtcProgram;

constexpr int kCompilationFailed = 6;
constexpr std::array kArchitectures{80, 86, 87, 89, 90, 100, 120};
constexpr char kPtx[] = "// The GPU emulator has no PTX.\n";

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string pattern = fs::temp_directory_path() / "tilewire-host-gpu-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
    path = pattern;
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  fs::path path;
};

void write_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  if (!(std::ofstream(path) << text)) throw std::runtime_error("cannot write " + path.string());
}

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

/// Reads `extern "C" __global__ void __launch_bounds__(threads[, blocks]) NAME(`.
ImageHeader describe_kernel(const std::string& source) {
  const std::size_t start = ("\n" + source).find("\nextern \"C\" __global__");
  ImageHeader header;
  unsigned blocks = 1;
  int used = 0;
  const char* text = source.c_str() + std::min(start, source.size());
  std::sscanf(text, "extern \"C\" __global__ void __launch_bounds__ ( %u %n", &header.max_threads,
              &used);
  std::sscanf(text + used, ", %u", &blocks);
  if (used == 0 || header.max_threads == 0 ||
      std::sscanf(text + std::strcspn(text, ")"), ") %1023[A-Za-z0-9_]", header.entry) != 1) {
    throw std::runtime_error(
        "no line starts with: extern \"C\" __global__ void __launch_bounds__(");
  }
  header.registers = std::min(255U, 65536 / (header.max_threads * std::max(blocks, 1U)) / 8 * 8);
  return header;
}

/// A fault's report quotes generated lines, so the line table must name those, not the user's.
std::string without_line_directives(std::string source) {
  for (auto at = source.find("\n#line "); at != std::string::npos;
       at = source.find("\n#line ", at)) {
    source.replace(at + 1, 2, "//");
  }
  return source;
}

/// Device code has no recursion, so the sum of all frames bounds the stack.
std::uint64_t sum_frames(const fs::path& folder) {
  std::uint64_t bytes = 0;
  for (const auto& file : fs::directory_iterator(folder)) {
    if (file.path().extension() != ".su") continue;
    std::ifstream lines(file.path());
    for (std::string line; std::getline(lines, line);) {
      bytes += std::strtoull(line.c_str() + line.find('\t') + 1, nullptr, 10);
    }
  }
  return bytes;
}

void compile(Program& program, const std::vector<std::string>& options) {
  if (std::ranges::count(options, "-rdc=true") > 0) return;  // a companion of the real NVSHMEM
  ImageHeader header = describe_kernel(program.source);
  const TemporaryFolder folder;
  for (const auto& [name, text] : program.headers) {
    if (!name.starts_with("tilewire/device/ptx/")) write_file(folder.path / name, text);
  }
  write_file(folder.path / kSourceName, without_line_directives(program.source) +
                                            "\nHOST_GPU_EXPORT_KERNEL(" + header.entry + ")\n");

  // Without optimisation it compiles fastest, and every call has a frame for a fault's report.
  // clang-format off
  std::vector<std::string> command{
      HOST_COMPILER, "-x", "c++", folder.path / kSourceName, "-o", folder.path / "kernel.so",
      "-std=c++20", "-O0", "-g1", "-w", "-Wno-psabi", "-pipe", "-fmax-errors=5", "-nostdinc",
      "-ffp-contract=off", "-fno-strict-aliasing", "-fno-stack-protector", "-fcf-protection=none",
      "-fstack-usage", "-fvisibility=hidden", "-fPIC", "-shared", "-nostdlib",
      "-I", HOST_HEADERS, "-I", folder.path, "-include", "host_gpu/prelude.h",
      "-x", "none", HOST_DRIVER};
  // clang-format on
  std::string architecture = "sm_90a";
  for (const std::string& option : options) {
    if (option.starts_with("-D")) command.push_back(option);
    if (option.starts_with("-arch=") || option.starts_with("--gpu-architecture=")) {
      architecture = option.substr(option.find('=') + 1);
    }
  }
  const int sm = std::stoi(architecture.substr(architecture.find('_') + 1));
  command.push_back("-D__CUDA_ARCH__=" + std::to_string(sm * 10));

  const ProcessResult result = run_process(command);
  if (!result.succeeded) throw std::runtime_error(result.output);

  const std::string object = read_file(folder.path / "kernel.so");
  header.source_bytes = program.source.size();
  header.object_bytes = object.size();
  header.stack_bytes = sum_frames(folder.path);
  program.cubin.assign(reinterpret_cast<const char*>(&header), sizeof header);
  program.cubin += program.source + object;

  const std::string entry = header.entry;
  program.log = "ptxas info    : Compiling entry function '" + entry + "' for '" + architecture +
                "'\nptxas info    : Function properties for " + entry +
                "\nptxas         .     0 bytes stack frame, 0 bytes spill stores, 0 bytes spill "
                "loads\nptxas info    : Used " +
                std::to_string(header.registers) + " registers\n";
}

}  // namespace
}  // namespace host_gpu

using namespace tilewire::driver;

#pragma GCC visibility push(default)
extern "C" {

#define TILEWIRE_FUNCTION(member, name, parameters) int name parameters;
#include "driver/libnvrtc.def"
#undef TILEWIRE_FUNCTION

int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return kSuccess;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = host_gpu::kArchitectures.size();
  return kSuccess;
}

int nvrtcGetSupportedArchs(int* sms) {
  std::ranges::copy(host_gpu::kArchitectures, sms);
  return kSuccess;
}

int nvrtcCreateProgram(NvrtcProgram* program, const char* source, const char*, int header_count,
                       const char* const* headers, const char* const* header_names) {
  *program = new OpaqueNvrtcProgram{source};
  for (int i = 0; i < header_count; ++i) {
    (*program)->headers.emplace_back(header_names[i], headers[i]);
  }
  return kSuccess;
}

int nvrtcDestroyProgram(NvrtcProgram* program) {
  delete *program;
  *program = nullptr;
  return kSuccess;
}

int nvrtcCompileProgram(NvrtcProgram program, int option_count, const char* const* options) {
  try {
    host_gpu::compile(*program, {options, options + option_count});
    return kSuccess;
  } catch (const std::exception& error) {
    program->log = error.what();
    return host_gpu::kCompilationFailed;
  }
}

int nvrtcGetProgramLogSize(NvrtcProgram program, std::size_t* bytes) {
  *bytes = program->log.size() + 1;
  return kSuccess;
}

int nvrtcGetProgramLog(NvrtcProgram program, char* log) {
  std::memcpy(log, program->log.c_str(), program->log.size() + 1);
  return kSuccess;
}

int nvrtcGetPTXSize(NvrtcProgram, std::size_t* bytes) {
  *bytes = sizeof host_gpu::kPtx;
  return kSuccess;
}

int nvrtcGetPTX(NvrtcProgram, char* ptx) {
  std::strcpy(ptx, host_gpu::kPtx);
  return kSuccess;
}

int nvrtcGetCUBINSize(NvrtcProgram program, std::size_t* bytes) {
  *bytes = program->cubin.size();
  return kSuccess;
}

int nvrtcGetCUBIN(NvrtcProgram program, char* cubin) {
  program->cubin.copy(cubin, program->cubin.size());
  return kSuccess;
}

// There is nothing to link: the emulated libcuda is NVSHMEM too.

int nvrtcGetLTOIRSize(NvrtcProgram program, std::size_t* bytes) {
  return nvrtcGetCUBINSize(program, bytes);
}

int nvrtcGetLTOIR(NvrtcProgram program, char* ir) { return nvrtcGetCUBIN(program, ir); }

}  // extern "C"
#pragma GCC visibility pop
