#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace jitccl::cache {

/// A filesystem_error whose text is fit to show as it is.
class Failure : public std::filesystem::filesystem_error {
 public:
  Failure(const std::string& text, const std::filesystem::path& path, int error)
      : filesystem_error(text, path, std::error_code(error, std::generic_category())),
        text_(text) {}

  [[nodiscard]] const char* what() const noexcept override { return text_.what(); }
  [[nodiscard]] int error() const { return code().value(); }

 private:
  std::runtime_error text_;  // Unlike a string, it is copied without throwing.
};

[[noreturn]] inline void fail(std::string_view verb, const std::filesystem::path& path, int error) {
  throw Failure(
      fmt::format("cannot {} {}: {}", verb, path.string(), std::generic_category().message(error)),
      path, error);
}

/// Lets a pass over many files go on after a failure, and report it at the end.
class Failures {
 public:
  template <class Step>
  void attempt(const Step& step) {
    try {
      step();
    } catch (const Failure& failure) {
      if (count_++ == 0) first_ = failure;
    }
  }

  void throw_if_any() const {
    if (!first_) return;
    const std::string more = count_ > 1 ? fmt::format(" (and {} more)", count_ - 1) : "";
    throw Failure(first_->what() + more, first_->path1(), first_->error());
  }

 private:
  std::optional<Failure> first_;
  std::size_t count_ = 0;
};

}  // namespace jitccl::cache
