#pragma once

// Device code of the caller's own. docs/custom-code.md says how to write it.

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <source_location>
#include <span>
#include <string_view>
#include <variant>

namespace jitccl {

namespace custom {
struct Code;
struct Access;
}  // namespace custom

/// `count` elements in device memory, of the type that the code declares for them.
struct TensorRef {
  const void* data = nullptr;
  std::size_t count = 0;
};

/// A tensor or a number. A call converts a number to the declared type, if it fits.
class Argument {
 public:
  Argument() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  Argument(TensorRef tensor) : value_(tensor) {}
  Argument(std::signed_integral auto number) : value_(std::int64_t{number}) {}
  Argument(std::unsigned_integral auto number) : value_(std::uint64_t{number}) {}
  Argument(std::floating_point auto number) : value_(static_cast<double>(number)) {}
  Argument(const void*) = delete;  // A tensor needs its length too: TensorRef{data, count}.
                                   // NOLINTEND(google-explicit-constructor)

 private:
  friend struct custom::Access;
  std::variant<std::int64_t, std::uint64_t, double, TensorRef> value_;
};

/// Where a text stands, for error messages. It is no part of a kernel's identity.
struct CodeOrigin {
  std::string_view file;
  int line = 1;  ///< The line on which the text starts.
};

/// What Epilogue and CustomKernel share. Making one reads and hashes its text, and throws if the
/// parameters are wrong; the first call compiles it. Copies are cheap, and never change, so any
/// threads and communicators may share them.
template <class Self>
class CustomCode {
 public:
  static constexpr std::size_t kMaxArguments = 12;

  /// A copy with these arguments, for a call. That call checks them.
  template <std::convertible_to<Argument>... Values>
  [[nodiscard]] Self operator()(const Values&... values) const {
    static_assert(sizeof...(Values) <= kMaxArguments, "custom code takes at most 12 arguments");
    return bind(std::array<Argument, sizeof...(Values)>{values...});
  }
  /// Binds a list of arguments that is only known at run time.
  [[nodiscard]] Self bind(std::span<const Argument> arguments) const;

  [[nodiscard]] static Self from_file(const std::filesystem::path& file);

 private:
  friend Self;
  friend struct custom::Access;

  CustomCode() = default;
  CustomCode(std::string_view text, CodeOrigin origin);
  CustomCode(std::string_view text, std::source_location call, bool call_is_at_end);

  // Of a call that spans lines, clang reports the first and GCC the last.
#ifdef __clang__
  static constexpr bool kCallIsAtEnd = false;
#else
  static constexpr bool kCallIsAtEnd = true;
#endif

  std::shared_ptr<const custom::Code> code_;
  std::size_t count_ = 0;
  std::array<Argument, kMaxArguments> arguments_;
};

/// A lambda that a reduction applies to each element of its result, before it is rounded:
///
///   const Epilogue biased("[](float x, i64 i, Tensor<T> b) { return x + b[i % b.size()]; }");
///   comm.all_reduce(in, out, count, dtype, stream, {.epilogue = biased(TensorRef{bias, n})});
class Epilogue : public CustomCode<Epilogue> {
 public:
  Epilogue() = default;  ///< None.
  explicit Epilogue(std::string_view text,
                    std::source_location call = std::source_location::current())
      : CustomCode(text, call, kCallIsAtEnd) {}
  Epilogue(std::string_view text, CodeOrigin origin) : CustomCode(text, origin) {}
};

/// A kernel template, for Communicator::launch.
class CustomKernel : public CustomCode<CustomKernel> {
 public:
  CustomKernel() = default;  ///< None; it cannot be launched.
  explicit CustomKernel(std::string_view text,
                        std::source_location call = std::source_location::current())
      : CustomCode(text, call, kCallIsAtEnd) {}
  CustomKernel(std::string_view text, CodeOrigin origin) : CustomCode(text, origin) {}

  /// A copy in which one of the template's `int` parameters has this value. It hashes again.
  [[nodiscard]] CustomKernel with(std::string_view constant, int value) const;
};

}  // namespace jitccl
