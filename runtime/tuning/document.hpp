#pragma once

// JSON as people edit it, read into a tree that remembers where each value stands.

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace jitccl::tuning {

struct Node {
  enum class Kind { null, scalar, array, object };

  Kind kind = Kind::null;
  std::string key;   ///< As it was spelled, for a member of an object.
  std::string text;  ///< A scalar is kept as text, so that 8, 8.0 and "8" read alike.
  std::vector<Node> children;
  int line = 1;
  std::size_t begin = 0;  ///< The offset of an array's or an object's opening bracket.
  std::size_t end = 0;    ///< The offset after the value.

  /// The member of an object with this key, however it is spelled; null if there is none.
  [[nodiscard]] const Node* find(std::string_view wanted) const;
};

/// Parses what `text::read_utf8` gave. Comments (//, /* */, #) and trailing commas are allowed, and
/// a key that is given twice is not. `source` names the text in errors.
Node parse_document(std::string_view text, std::string_view source);

/// Parses a text of any number of objects, such as `example`, and hands each to `visit`. Members
/// that are arrays or objects come without their content. An Error, from `visit` too, is reported
/// at the object's first line.
void parse_lines(std::string_view text, std::string_view source, std::string_view example,
                 const std::function<void(const Node&)>& visit);

/// The text as a JSON string, with its quotes.
std::string string_literal(std::string_view text);

/// The comments in the text between two values.
std::vector<std::string_view> comments_in(std::string_view gap);

/// Throws Error{invalid_argument}: "source:line: problem".
[[noreturn]] void refuse_at(std::string_view source, int line, std::string_view problem);

}  // namespace jitccl::tuning
