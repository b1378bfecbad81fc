#include "jit/build_id.hpp"

#include <fmt/core.h>

#include <jitccl/error.hpp>
#include <vector>

#include "cache/key.hpp"
#include "jit/elf.hpp"
#include "jit/files.hpp"
#include "jit/shared_library.hpp"

namespace jitccl::jit {
namespace {

namespace fs = std::filesystem;

Elf elf_of(const InputFile& file) {
  return Elf([&file](std::uint64_t at, std::uint64_t count) { return file.read(at, count); });
}

/// The linker's build id, or else the size of the code and samples of it. Code is full of relative
/// addresses, so a change that moves anything shows throughout. Data is left out because
/// installers such as conda write their prefix into it.
std::string fingerprint(const InputFile& file, const Elf& elf) {
  constexpr std::uint64_t kSamples = 16;
  constexpr std::uint64_t kSampleBytes = 1024;
  std::string print = elf.note("GNU", NT_GNU_BUILD_ID);
  if (!print.empty()) return print;
  for (const Elf64_Phdr& segment : elf.segments()) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_X) == 0) continue;
    print += fmt::format("{}:", segment.p_filesz);
    const std::uint64_t step = segment.p_filesz / kSamples;
    for (std::uint64_t i = 0; i < kSamples; ++i) {
      print += file.read(segment.p_offset + (i * step), std::min(step, kSampleBytes));
    }
  }
  return print;
}

fs::path locate_dependency(const fs::path& dependant, const std::string& soname) {
  const fs::path folder = real_path(dependant).parent_path();
  for (const fs::path& near : {folder / soname, folder.parent_path() / "lib" / soname}) {
    if (is_file(near)) return near;
  }
  try {
    return locate_library({.what = soname, .sonames = {soname}});
  } catch (const Error&) {
    return {};  // Loading or running the dependant will say what is wrong, if anything is.
  }
}

}  // namespace

std::optional<std::string> build_id(const fs::path& file) {
  const InputFile input(file);
  const Elf elf = elf_of(input);
  if (!elf) return {};
  std::string prints = fingerprint(input, elf);
  // Distributions build clang and comgr as thin shells around these.
  for (const std::string& soname : elf.needed()) {
    if (!soname.starts_with("libLLVM") && !soname.starts_with("libclang")) continue;
    const InputFile library(locate_dependency(file, soname));
    prints += fingerprint(library, elf_of(library));
  }
  return cache::digest({prints}).hex();
}

}  // namespace jitccl::jit
