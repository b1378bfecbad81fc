#pragma once

#include <array>
#include <cstddef>

namespace jitccl {

/// A table with a row for each of the `Count` enumerators, in their order. One with a row too few
/// does not compile.
template <class Enum, std::size_t Count, class Row>
class EnumTable {
 public:
  template <class... Rows>
    requires(sizeof...(Rows) == Count)
  constexpr explicit EnumTable(const Rows&... rows) : rows_{rows...} {}

  constexpr const Row& operator[](Enum key) const {
    return rows_.at(static_cast<std::size_t>(key));
  }

 private:
  std::array<Row, Count> rows_;
};

}  // namespace jitccl
