#pragma once

#include <cstring>
#include <functional>
#include <jitccl/error.hpp>
#include <optional>
#include <type_traits>

#include "runtime/bootstrap/launcher.hpp"
#include "runtime/bootstrap/mesh.hpp"

namespace jitccl::bootstrap {

/// The steps that the hosts take together, and the failure that ends them for good.
class Group {
 public:
  using Timeout = Mesh::Timeout;

  Group(const Membership& membership, Timeout timeout)
      : mesh_(membership.group, membership.rank, membership.world, timeout), timeout_(timeout) {}

  [[nodiscard]] int rank() const { return mesh_.rank(); }
  [[nodiscard]] int world() const { return mesh_.world(); }
  [[nodiscard]] Timeout timeout() const { return timeout_; }
  [[nodiscard]] bool has_gone(int peer) const { return mesh_.has_gone(peer); }

  /// Runs `work` on every rank, and returns what each made. If it throws on one rank, this throws
  /// on all, and they stay in step. If a rank is late or gone, the group fails.
  std::vector<Message> gather(std::string_view step, const std::function<Message()>& work,
                              std::optional<Timeout> timeout = {}, RankMask ranks = kEveryRank);
  /// The same for work with no result.
  void together(std::string_view step, const std::function<void()>& work,
                std::optional<Timeout> timeout = {}, RankMask ranks = kEveryRank);

  [[nodiscard]] bool failed() const { return failure_.has_value(); }
  /// Throws the failure, if there has been one.
  void check() const {
    if (failure_) throw Error(*failure_);
  }
  [[noreturn]] void fail(const Error& error);

 private:
  Mesh mesh_;
  Timeout timeout_;
  std::optional<Error> failure_;
};

// Ranks run the same version of the protocol on one host, so plain structs travel as they are.
template <class T>
  requires std::is_trivially_copyable_v<T>
Message encode(const T& value, UniqueFd fd = {}) {
  return {std::string(reinterpret_cast<const char*>(&value), sizeof value), std::move(fd)};
}

template <class T>
  requires std::is_trivially_copyable_v<T>
T decode(const Message& message) {
  if (message.bytes.size() != sizeof(T)) {
    throw Error(ErrorCode::mismatch, "the ranks run different versions of jitccl");
  }
  T value;
  std::memcpy(&value, message.bytes.data(), sizeof value);
  return value;
}

}  // namespace jitccl::bootstrap
