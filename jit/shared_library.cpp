#include "jit/shared_library.hpp"

#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>

#include <jitccl/error.hpp>
#include <set>

#include "jit/elf.hpp"
#include "jit/files.hpp"
#include "jit/process.hpp"

namespace jitccl::jit {
namespace {

namespace fs = std::filesystem;

fs::path path_of(void* handle) {
  link_map* map = nullptr;
  return ::dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

/// What to try, best first. A bare soname stands for the dynamic loader's own places.
std::vector<fs::path> candidates(const LibrarySearch& search) {
  if (search.chosen && !is_folder(*search.chosen)) {
    const bool bare_file = !search.chosen->has_parent_path() && is_file(*search.chosen);
    return {bare_file ? real_path(*search.chosen) : *search.chosen};
  }
  std::vector<fs::path> files;
  for (const std::string& soname : search.sonames) {
    if (search.chosen) {
      for (const char* inner : {"", "lib", "lib64"}) {
        files.push_back(*search.chosen / inner / soname);
      }
    } else {
      files.emplace_back(soname);
      for (const fs::path& folder : search.folders) files.push_back(folder / soname);
    }
  }
  return files;
}

[[noreturn]] void throw_missing(const LibrarySearch& search, const std::string& details) {
  const std::vector<fs::path> sonames(search.sonames.begin(), search.sonames.end());
  std::string places = "the dynamic loader's places (LD_LIBRARY_PATH, ldconfig)";
  if (!search.folders.empty()) places += ", " + list_paths(search.folders);
  std::string advice = "Install it";
  if (!search.variable.empty()) advice += fmt::format(", or set {} to its file", search.variable);
  if (search.chosen) {
    places = search.chosen->string();
    if (!search.variable.empty()) advice = fmt::format("Correct or unset {}", search.variable);
  }
  throw Error(ErrorCode::not_found, fmt::format("Cannot open {} ({}). Tried {}. {}{}.", search.what,
                                                list_paths(sonames), places, details, advice));
}

/// LD_LIBRARY_PATH, run paths and the system's folders.
std::vector<fs::path> loader_folders() {
  std::vector<fs::path> folders;
  void* program = ::dlopen(nullptr, RTLD_LAZY);
  Dl_serinfo size{};
  if (program == nullptr || ::dlinfo(program, RTLD_DI_SERINFOSIZE, &size) != 0) return folders;
  std::vector<Dl_serinfo> info((size.dls_size / sizeof size) + 1, size);
  if (::dlinfo(program, RTLD_DI_SERINFO, info.data()) != 0) return folders;
  for (const Dl_serpath& entry : std::span(&info[0].dls_serpath[0], size.dls_cnt)) {
    folders.emplace_back(entry.dls_name);
  }
  return folders;
}

/// The loader cannot be asked where it would find a library, so this looks where it looks.
std::vector<fs::path> loader_files(const std::string& soname) {
  std::vector<fs::path> files = loader_folders();
  for (fs::path& file : files) file /= soname;
  // In every version of its format, ldconfig's cache holds paths as strings that end in NUL.
  const std::string cache = InputFile("/etc/ld.so.cache").read();
  const std::string ending = '/' + soname + '\0';
  for (auto at = cache.find(ending); at != std::string::npos; at = cache.find(ending, at + 1)) {
    files.emplace_back(&cache[cache.rfind('\0', at) + 1]);
  }
  // Last, so that the choice depends as little as it can on what else the program has loaded.
  if (const auto loaded = loaded_library(soname)) files.push_back(*loaded);
  return files;
}

/// dlopen raises SIGBUS on a library that is cut short, so files are looked at first.
bool is_whole_library(const fs::path& path) {
  const InputFile file(path);
  return bool{Elf([&](std::uint64_t at, std::uint64_t count) { return file.read(at, count); })};
}

std::string not_a_library(const fs::path& file) {
  return is_file(file) ? fmt::format("{} is not a whole 64-bit library. ", file.string()) : "";
}

}  // namespace

std::optional<fs::path> loaded_library(const std::string& soname) {
  void* handle = ::dlopen(soname.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return {};
  fs::path path = path_of(handle);
  ::dlclose(handle);
  return path;
}

std::vector<fs::path> locate_libraries(const LibrarySearch& search) {
  std::string details;
  std::vector<fs::path> found;
  std::set<fs::path> seen;
  for (const fs::path& candidate : candidates(search)) {
    for (const fs::path& file :
         candidate.has_parent_path() ? std::vector{candidate} : loader_files(candidate)) {
      if (!is_whole_library(file)) {
        details += not_a_library(file);
      } else if (seen.insert(real_path(file)).second) {
        found.push_back(file.is_absolute() ? file : real_path(file));
      }
    }
  }
  if (found.empty()) throw_missing(search, details);
  return found;
}

SharedLibrary::SharedLibrary(const LibrarySearch& search) {
  std::string details;
  for (const fs::path& candidate : candidates(search)) {
    if (candidate.has_parent_path() && !is_whole_library(candidate)) {
      details += not_a_library(candidate);
      continue;
    }
    handle_ = ::dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (handle_ != nullptr) {
      path_ = path_of(handle_);
      return;
    }
    // That the soname is absent needs no saying; that a dependency of it is absent does.
    const std::string reason = ::dlerror();
    if (!reason.starts_with(candidate.string() + ": cannot open")) details += reason + ". ";
  }
  throw_missing(search, details);
}

void* SharedLibrary::find(const char* symbol) const { return ::dlsym(handle_, symbol); }

void* SharedLibrary::require(const char* symbol) const {
  if (void* address = find(symbol)) return address;
  throw Error(ErrorCode::not_found,
              fmt::format("{} lacks {}: it is too old, or not the library that was meant.",
                          path_.string(), symbol));
}

}  // namespace jitccl::jit
