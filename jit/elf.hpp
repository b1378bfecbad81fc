#pragma once

#include <elf.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace jitccl::jit {

/// Reads the little that is needed of a 64-bit ELF image, on disk or in memory.
class Elf {
 public:
  /// Returns the bytes at an offset; fewer where the image ends.
  using Reader = std::function<std::string(std::uint64_t offset, std::uint64_t count)>;

  explicit Elf(Reader read);

  /// False for anything else, and for an image that is cut short.
  explicit operator bool() const { return !segments_.empty(); }
  [[nodiscard]] const std::vector<Elf64_Phdr>& segments() const { return segments_; }
  /// The content of a note; empty if there is none.
  [[nodiscard]] std::string note(std::string_view owner, std::uint32_t type) const;
  /// The sonames of the libraries that it links.
  [[nodiscard]] std::vector<std::string> needed() const;

 private:
  Reader read_;
  Elf64_Ehdr header_{};
  std::vector<Elf64_Phdr> segments_;
};

}  // namespace jitccl::jit
