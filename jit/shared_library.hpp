#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace jitccl::jit {

/// Where to look for a library that is opened at run time.
struct LibrarySearch {
  std::string what;                  ///< "NVRTC", for messages.
  std::vector<std::string> sonames;  ///< Best first.
  std::string variable;              ///< The variable that points to it, for messages.
  /// That variable's value, a file or a folder. If set, no other place is tried.
  std::optional<std::filesystem::path> chosen;
  std::vector<std::filesystem::path> folders;  ///< Tried after the dynamic loader's own places.
};

/// Finds every copy of the library, best first, and loads none. If there is none, it throws as
/// SharedLibrary's constructor does.
std::vector<std::filesystem::path> locate_libraries(const LibrarySearch& search);
inline std::filesystem::path locate_library(const LibrarySearch& search) {
  return locate_libraries(search).front();
}
/// The file of a library that this process has already loaded.
std::optional<std::filesystem::path> loaded_library(const std::string& soname);

/// A library opened with dlopen. It is never unloaded: drivers and compilers do not survive that.
class SharedLibrary {
 public:
  /// Throws an Error that names the library, the places tried and the variable.
  explicit SharedLibrary(const LibrarySearch& search);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Null if the library lacks the symbol.
  [[nodiscard]] void* find(const char* symbol) const;
  /// Throws if the library lacks the symbol.
  [[nodiscard]] void* require(const char* symbol) const;

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(require(symbol));
  }

 private:
  void* handle_ = nullptr;
  std::filesystem::path path_;
};

}  // namespace jitccl::jit
