#include "runtime/nvrtc.h"

#include <algorithm>

#include "driver/library.h"
#include "support/format.h"

namespace tilewire::runtime {

std::vector<const char*> c_strings(const std::vector<std::string>& options) {
  std::vector<const char*> pointers(options.size());
  std::ranges::transform(options, pointers.begin(), &std::string::c_str);
  return pointers;
}

std::vector<std::string> with_supported_architecture(std::vector<std::string> options) {
  constexpr std::string_view kPrefix = "--gpu-architecture=sm_";
  const driver::Nvrtc& nvrtc = driver::nvrtc();
  int count = 0;
  nvrtc.architecture_count(&count);
  std::vector<int> supported(count);
  nvrtc.architectures(supported.data());
  for (std::string& option : options) {
    if (!option.starts_with(kPrefix)) continue;
    const int sm = std::stoi(option.substr(kPrefix.size()));
    if (std::ranges::count(supported, sm) > 0) continue;
    // A cubin runs on the later GPUs of its major version. The nearest one will not do: it may be
    // a Tegra's, such as sm_101 for sm_103, whose code runs on nothing else.
    const int first = sm / 10 * 10;
    if (std::ranges::count(supported, first) == 0) {
      throw Error(ErrorKind::compiler_failed,
                  format("NVRTC {}.{} ({}) cannot compile for sm_{}: install a later one, or set "
                         "TILEWIRE_LIBNVRTC to its path",
                         nvrtc.major, nvrtc.minor, nvrtc.path, sm));
    }
    option = format("{}{}", kPrefix, first);
  }
  return options;
}

cuda::Binary run_nvrtc(const std::string& source, const std::vector<std::string>& options,
                       const std::atomic<bool>& cancelled) {
  const driver::Nvrtc& nvrtc = driver::nvrtc();
  std::vector<const char*> header_names;
  std::vector<const char*> header_texts;
  for (const cuda::Header& header : cuda::device_headers()) {
    header_names.push_back(header.name);
    header_texts.push_back(header.text);
  }

  driver::NvrtcProgram program = nullptr;
  nvrtc.create(&program, source.c_str(), "kernel.cu", static_cast<int>(header_names.size()),
               header_texts.data(), header_names.data());
  const std::shared_ptr<void> destroy(nullptr, [&](void*) { nvrtc.destroy.attempt(&program); });
  const std::atomic<bool>* flag = &cancelled;
  if (nvrtc.set_flow_callback.address) {
    const auto cancel = [](void* data, void*) {
      return **static_cast<decltype(flag)*>(data) ? 1 : 0;
    };
    nvrtc.set_flow_callback(program, cancel, static_cast<void*>(&flag));
  }
  const int result =
      nvrtc.compile.attempt(program, static_cast<int>(options.size()), c_strings(options).data());

  std::string log = text_of(program, nvrtc.log_size, nvrtc.log);
  if (result != driver::kSuccess) {
    throw Error(ErrorKind::compiler_failed, format("NVRTC {}.{} could not compile the kernel:\n{}",
                                                   nvrtc.major, nvrtc.minor, log));
  }
  if (std::ranges::count(options, cuda::kLinkOption) > 0)
    return {"", output_of(program, nvrtc.lto_ir_size, nvrtc.lto_ir), std::move(log)};
  return {text_of(program, nvrtc.ptx_size, nvrtc.ptx),
          output_of(program, nvrtc.cubin_size, nvrtc.cubin), std::move(log)};
}

}  // namespace tilewire::runtime
