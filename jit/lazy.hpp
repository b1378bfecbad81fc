#pragma once

#include <functional>
#include <jitccl/error.hpp>
#include <mutex>
#include <optional>

namespace jitccl::jit {

/// A value that is made at its first use, once, from any thread. If making it throws an Error,
/// every use throws that, unless it was the operating system's refusal, which may pass.
template <class T>
class Lazy {
 public:
  explicit Lazy(std::function<T()> make) : make_(std::move(make)) {}

  const T& get() const {
    const std::scoped_lock lock(mutex_);
    if (error_) throw Error(*error_);
    try {
      return value_ ? *value_ : value_.emplace(make_());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::system) error_ = error;
      throw;
    }
  }

 private:
  std::function<T()> make_;
  mutable std::mutex mutex_;
  mutable std::optional<T> value_;
  mutable std::optional<Error> error_;
};

}  // namespace jitccl::jit
