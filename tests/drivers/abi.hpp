#pragma once

// Compares jitccl's declarations of a driver's interface with those of the vendor's header.

#include <doctest/doctest.h>

#include <cstddef>
#include <fstream>
#include <set>
#include <string>
#include <type_traits>

#include "runtime/device/gpu_api.hpp"

namespace jitccl::test::abi {

/// The vendor's struct that one of ours stands for.
template <class Ours>
struct Counterpart {
  using type = Ours;
};

/// Integers and enums of one size travel alike, and a handle may be a pointer or a 64-bit integer.
template <class Ours, class Theirs>
constexpr bool alike() {
  using O = std::remove_cv_t<Ours>;
  using T = std::remove_cv_t<Theirs>;
  if constexpr (std::is_void_v<O> || std::is_void_v<T>) {
    return std::is_void_v<O>;
  } else if constexpr (std::is_function_v<O> || std::is_function_v<T>) {
    return std::is_same_v<O, T>;
  } else if constexpr (std::is_pointer_v<O> && std::is_pointer_v<T>) {
    return alike<std::remove_pointer_t<O>, std::remove_pointer_t<T>>();
  } else if constexpr (std::is_class_v<O> || std::is_class_v<T> || std::is_floating_point_v<O> ||
                       std::is_floating_point_v<T>) {
    return std::is_same_v<typename Counterpart<O>::type, T>;
  } else {
    return sizeof(O) == sizeof(T);
  }
}

template <class Ours, class Theirs>
inline constexpr bool kSameCall = false;
template <class... Ours, class Status, class... Theirs>
  requires(sizeof...(Ours) == sizeof...(Theirs))
inline constexpr bool kSameCall<gpu::Call<Ours...>, Status(Theirs...)> =
    alike<int, Status>() && (alike<Ours, Theirs>() && ...);

/// The names that a test has compared, so that a new declaration cannot go unchecked.
class Compared {
 public:
  void add(const std::string& name) { names_.insert(name.substr(name.rfind(':') + 1)); }

  /// Requires every constant and struct of a header of runtime/device/, but for `own` ones.
  void expect_all_of(const std::string& header, const std::set<std::string>& own) const {
    std::ifstream file(JITCCL_DEVICE_DIR "/" + header);
    REQUIRE(file.is_open());
    for (std::string line; std::getline(file, line);) {
      if (!line.starts_with("inline constexpr ") && !line.starts_with("struct ")) continue;
      line.erase(line.find_first_of("=:{;"));
      line.erase(line.find_last_not_of(' ') + 1);
      const std::string name = line.substr(line.rfind(' ') + 1);
      CHECK_MESSAGE((names_.contains(name) || own.contains(name)), name, " is not compared");
    }
  }

 private:
  std::set<std::string> names_;
};

}  // namespace jitccl::test::abi

#define COUNTERPART(ours, theirs)               \
  template <>                                   \
  struct jitccl::test::abi::Counterpart<ours> { \
    using type = theirs;                        \
  }
// These two need a `Compared compared` in scope.
#define SAME_VALUE(ours, theirs) \
  compared.add(#ours);           \
  CHECK(static_cast<long>(ours) == static_cast<long>(theirs))
#define SAME_SIZE(ours)                                        \
  compared.add(#ours);                                         \
  CHECK(sizeof(ours) == sizeof(abi::Counterpart<ours>::type)); \
  CHECK(alignof(ours) >= alignof(abi::Counterpart<ours>::type))
#define SAME_FIELD(ours, field, theirs)                                           \
  CHECK(offsetof(ours, field) == offsetof(abi::Counterpart<ours>::type, theirs)); \
  CHECK(sizeof(decltype(ours::field)) == sizeof(decltype(abi::Counterpart<ours>::type::theirs)))
#define SAME_CALL(api, member, symbol) \
  CHECK_MESSAGE((abi::kSameCall<decltype(api::member), decltype(symbol)>), #symbol);
