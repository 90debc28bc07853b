#include "runtime/kernel_file.h"

#include <fstream>

#include "cuda/launch/interface.h"
#include "ir/text.h"
#include "support/fingerprint.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::runtime {
namespace {

using cuda::Interface;

constexpr std::string_view kMagic = "tilewire kernels";
constexpr std::uint64_t kFormatVersion = 1;
constexpr std::size_t kHeaderBytes = kMagic.size() + 3 * sizeof(std::uint64_t);

/// Each `fields` names a structure's parts once, for a `Writer` and for a `Reader`. A number of any
/// type takes 8 bytes, and a text or a vector follows its length.
class Writer {
 public:
  template <class... Fields>
  void operator()(const Fields&... each) {
    (add(each), ...);
  }

  std::string bytes;

 private:
  void add(const std::string& text) { bytes += pack(text); }
  template <class T>
  void add(const std::vector<T>& items) {
    add(items.size());
    for (const T& item : items) add(item);
  }
  void add(const Location& line) { (*this)(line ? line->file : "", line ? line->line : 0); }
  template <class T>
  void add(const T& value);
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : in_(bytes) {}

  template <class... Fields>
  void operator()(Fields&... each) {
    (take(each), ...);
  }
  [[nodiscard]] bool has_more() const { return !in_.rest().empty(); }

 private:
  void take(std::string& text) { text = in_.text(); }
  template <class T>
  void take(std::vector<T>& items) {
    for (auto count = in_.value<std::uint64_t>(); count > 0; --count) take(items.emplace_back());
  }
  void take(Location& line) {
    Frame frame;
    (*this)(frame.file, frame.line);
    frame.last_line = frame.line;
    if (frame.line > 0) line = std::make_shared<Frame>(std::move(frame));
  }
  template <class T>
  void take(T& value);

  Unpacker in_;
};

/// The cubin and its launch are apart, behind their version, so that a release which launches
/// kernels differently can skip them and compile the IR.
struct StoredProgram {
  int launch_version = cuda::kLaunchVersion;
  std::string bytes;
};

struct StoredVariant {
  std::string ir;
  std::vector<ExportedVariant::StaticAxis> static_axes;
  std::vector<StoredProgram> programs;
};

void fields(auto& visit, StoredProgram& x) { visit(x.launch_version, x.bytes); }
void fields(auto& visit, StoredVariant& x) { visit(x.ir, x.static_axes, x.programs); }
void fields(auto& visit, ExportedVariant::StaticAxis& x) {
  visit(x.parameter, x.axis, x.is_stride, x.value);
}
void fields(auto& visit, cuda::Target& x) { visit(x.sm, x.portable, x.n_pes, x.system_scope); }
void fields(auto& visit, Interface::Map& x) {
  visit(x.parameter, x.axes, x.box, x.stores, x.is_seed, x.elements);
}
void fields(auto& visit, Interface::Site& x) { visit(x.location, x.array, x.compare, x.text); }
void fields(auto& visit, Interface& x) {
  visit(x.n_pes, x.symmetric, x.takes_everyone, x.needs_slot_each, x.maps, x.map_switches, x.sites);
}
void fields(auto& visit, cuda::Program& x) {
  visit(x.entry, x.binary.cubin, x.threads, x.shared_bytes, x.registers, x.spilled_bytes,
        x.schedule);
}

template <class T>
void Writer::add(const T& value) {
  if constexpr (std::is_scalar_v<T>) {
    bytes += pack(static_cast<std::int64_t>(value));
  } else {
    fields(*this, const_cast<T&>(value));
  }
}

template <class T>
void Reader::take(T& value) {
  if constexpr (std::is_scalar_v<T>) {
    value = static_cast<T>(in_.value<std::int64_t>());
  } else {
    fields(*this, value);
  }
}

ExportedVariant::Compiled decode_program(std::string_view bytes, const ir::Kernel& kernel) {
  cuda::Target target;
  const auto program = std::make_shared<cuda::Program>();
  const auto interface = std::make_shared<Interface>();
  Reader read(bytes);
  read(target, *program, *interface);
  if (read.has_more()) read(interface->fills_sms);  // A kernel with no transfers may lack it.
  for (const auto& parameter : kernel.body->arguments)
    interface->parameters.push_back(parameter->type);
  program->interface = interface;
  return {target, program};
}

std::vector<ExportedVariant> decode(std::string_view file) {
  const auto refuse = [](const std::string& reason) {
    throw Error(ErrorKind::argument_value, reason);
  };
  if (!kMagic.starts_with(file.substr(0, kMagic.size())))
    refuse("`tilewire export` did not write it");
  if (file.size() < kHeaderBytes) refuse("it is cut short");
  Unpacker header(file.substr(kMagic.size()));
  if (const auto version = header.value<std::uint64_t>(); version != kFormatVersion) {
    refuse(
        format("it has format {}, and Tilewire {} reads only format {}; a newer Tilewire may have "
               "written it",
               version, TILEWIRE_VERSION, kFormatVersion));
  }
  const auto length = header.value<std::uint64_t>();
  const auto checksum = header.value<std::uint64_t>();
  const std::string_view contents = header.rest();
  if (contents.size() < length)
    refuse(format("it is cut short by {} bytes", length - contents.size()));
  if (contents.size() > length || fingerprint(contents) != checksum)
    refuse("it is corrupt: its checksum does not match");

  std::vector<StoredVariant> stored;
  Reader{contents}(stored);
  if (stored.empty()) refuse("it holds no kernel");
  std::vector<ExportedVariant> variants;
  for (StoredVariant& one : stored) {
    ExportedVariant& variant =
        variants.emplace_back(ExportedVariant{ir::parse(one.ir), std::move(one.static_axes)});
    for (const auto& [launch_version, bytes] : one.programs) {
      if (launch_version == cuda::kLaunchVersion)
        variant.compiled.push_back(decode_program(bytes, variant.kernel));
    }
  }
  return variants;
}

}  // namespace

std::string encode_kernel_file(const std::vector<ExportedVariant>& variants) {
  std::vector<StoredVariant> stored;
  for (const ExportedVariant& variant : variants) {
    StoredVariant& one =
        stored.emplace_back(StoredVariant{ir::to_text(variant.kernel), variant.static_axes});
    for (const auto& [target, program] : variant.compiled) {
      Writer write;
      write(target, *program, *program->interface, program->interface->fills_sms);
      one.programs.push_back({.bytes = std::move(write.bytes)});
    }
  }
  Writer write;
  write(stored);
  return std::string(kMagic) +
         pack(kFormatVersion, std::uint64_t{write.bytes.size()}, fingerprint(write.bytes)) +
         write.bytes;
}

std::vector<ExportedVariant> read_kernel_file(const std::filesystem::path& path) {
  try {
    std::error_code error;
    const std::uintmax_t size = std::filesystem::file_size(path, error);
    if (error) throw Error(ErrorKind::argument_value, error.message());
    std::ifstream file(path, std::ios::binary);
    // The first bytes decide whether a file of any size is worth reading.
    std::string bytes(std::min<std::uintmax_t>(size, kMagic.size()), '\0');
    if (file.read(bytes.data(), std::ssize(bytes)) && bytes == kMagic) {
      bytes.resize(size);
      file.read(&bytes[kMagic.size()], std::ssize(bytes) - std::ssize(kMagic));
    }
    if (!file) throw Error(ErrorKind::argument_value, "it cannot be read");
    return decode(bytes);
  } catch (const Error& error) {
    throw Error(ErrorKind::argument_value,
                format("Cannot load kernels from {}: {}", path.string(), error.what()));
  }
}

std::shared_ptr<const Variant> make_variant(const ExportedVariant& exported,
                                            const ir::Aliasing& aliasing,
                                            const std::optional<cuda::Target>& target) {
  ir::Kernel kernel = ir::with_aliasing(exported.kernel, aliasing);
  const bool as_exported = aliasing == exported.kernel.aliasing;
  for (const auto& [stored, program] : exported.compiled) {
    // A kernel that was compiled for no world runs in any.
    const bool fits = as_exported && target && !target->observed && !target->emulates_link &&
                      !target->spans_network() && stored.architecture() == target->architecture() &&
                      (stored.n_pes == 0 || stored.system_scope == target->system_scope);
    if (fits) return std::make_shared<Variant>(std::move(kernel), program);
  }
  try {
    return std::make_shared<Variant>(std::move(kernel), target, Settings::from_environment());
  } catch (const Error& error) {
    if (!target) throw;
    throw Error(
        error.kind(),
        format("{}() was exported with no cubin for {} on {}, and compiling one failed: {}",
               exported.kernel.name, as_exported ? "this launch" : "arguments that overlap so",
               target->architecture(), error.what()),
        error.location());
  }
}

}  // namespace tilewire::runtime
