#include "runtime/tuning/document.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <jitccl/error.hpp>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <sstream>
#include <utility>

#include "jit/text.hpp"

namespace jitccl::tuning {
namespace {

constexpr std::size_t kMaxDepth = 32;
constexpr std::size_t kNone = std::string_view::npos;

void append_utf8(std::string& text, char32_t code) {
  const int tail = (code >= 0x80 ? 1 : 0) + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  constexpr std::array<char32_t, 4> kLead{0, 0xC0, 0xE0, 0xF0};
  text += static_cast<char>(kLead.at(tail) | code >> 6 * tail);
  for (int k = tail - 1; k >= 0; --k) text += static_cast<char>(0x80 | (code >> 6 * k & 0x3F));
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](std::size_t at) -> char32_t {
    if (at + 1 >= bytes.size()) return 0xFFFD;
    const auto first = static_cast<unsigned char>(bytes[at]);
    const auto second = static_cast<unsigned char>(bytes[at + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >> 10 == 0xD800 >> 10 && unit(at + 2) >> 10 == 0xDC00 >> 10) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10) + (unit(at) & 0x3FF);
    }
    append_utf8(text, code);
  }
  return text;
}

int line_at(std::string_view text, std::size_t offset) {
  return 1 + static_cast<int>(std::ranges::count(text.substr(0, offset), '\n'));
}

/// Of the comment that `text` starts with: zero if there is none, and kNone if it is never closed.
std::size_t comment_length(std::string_view text) {
  if (text.starts_with('#') || text.starts_with("//"))
    return std::min(text.find('\n'), text.size());
  if (!text.starts_with("/*")) return 0;
  const std::size_t close = text.find("*/", 2);
  return close == kNone ? kNone : close + 2;
}

/// Turns comments and trailing commas into blanks, so that everything else keeps its place.
std::string strict_json(std::string_view text, std::string_view source) {
  std::string json(text);
  std::size_t comma = kNone;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::size_t comment = comment_length(text.substr(at));
    if (comment == kNone) refuse_at(source, line_at(text, at), "this comment is never closed");
    if (comment != 0) {
      std::ranges::replace_if(
          std::span(json).subspan(at, comment), [](char c) { return c != '\n'; }, ' ');
      at += comment - 1;
      continue;
    }
    const char c = text[at];
    if (c == ' ' || c == '\t' || c == '\n') continue;
    // The parser would take it for the end of the text.
    if (c == '\0') refuse_at(source, line_at(text, at), "a zero byte; save the file as UTF-8 text");
    if ((c == ']' || c == '}') && comma != kNone) json[comma] = ' ';
    comma = c == ',' ? at : kNone;
    if (c != '"') continue;
    for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at) {
      if (text[at] == '\\') ++at;
    }
  }
  return json;
}

/// Takes the parser's events. They carry no position, so it is read off the stream.
class TreeBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  TreeBuilder(const std::string& json, std::string_view source)
      : json_(json), source_(source), stream_(json) {}

  Node build() {
    nlohmann::json::sax_parse(stream_, this);
    return std::move(root_);
  }

  bool null() override { return add({}); }
  bool boolean(bool value) override { return scalar(value ? "true" : "false"); }
  bool string(std::string& value) override { return scalar(value); }
  bool binary(binary_t& /*value*/) override { return add({}); }
  bool number_integer(number_integer_t value) override { return number(std::to_string(value)); }
  bool number_unsigned(number_unsigned_t value) override { return number(std::to_string(value)); }
  bool number_float(double value, const std::string& /*text*/) override {
    return number(fmt::format("{}", value));
  }
  bool start_object(std::size_t /*size*/) override { return open(Node::Kind::object); }
  bool start_array(std::size_t /*size*/) override { return open(Node::Kind::array); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& key) override {
    if (!open_.back().keys.insert(text::fold(key)).second) {
      refuse_at(source_, line(), text::quote(key) + " is given twice");
    }
    key_ = key;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // The parser's text starts with its own position, and may quote any amount of the file.
    std::string_view reason = error.what();
    if (const std::size_t dash = reason.find(" - "); dash != kNone) reason.remove_prefix(dash + 3);
    refuse_at(source_, line(),
              fmt::format("not valid JSON: {:.200}", reason.substr(0, reason.find("; last read"))));
  }

 private:
  struct Open {
    Node node;
    std::set<std::string> keys;
  };

  std::size_t position() {
    return static_cast<std::size_t>(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in));
  }

  /// Of the last character that was read.
  int line() {
    for (const std::size_t end = position(); counted_ + 1 < end; ++counted_) {
      if (json_[counted_] == '\n') ++line_;
    }
    return line_;
  }

  bool add(Node node, std::size_t lookahead = 0) {
    node.key = std::exchange(key_, "");
    node.line = line();
    return attach(std::move(node), position() - lookahead);
  }
  bool scalar(const std::string& text) { return add({.kind = Node::Kind::scalar, .text = text}); }
  /// The parser knows that a number has ended only by reading on.
  bool number(const std::string& text) {
    return add({.kind = Node::Kind::scalar, .text = text}, 1);
  }

  bool attach(Node node, std::size_t end) {
    node.end = end;
    (open_.empty() ? root_ : open_.back().node.children.emplace_back()) = std::move(node);
    return true;
  }

  bool open(Node::Kind kind) {
    if (open_.size() == kMaxDepth) {
      refuse_at(source_, line(), fmt::format("values are nested more than {} deep", kMaxDepth));
    }
    open_.push_back(
        {{.kind = kind, .key = std::exchange(key_, ""), .line = line(), .begin = position() - 1}});
    return true;
  }

  bool close() {
    Node node = std::move(open_.back().node);
    open_.pop_back();
    return attach(std::move(node), position());
  }

  std::string_view json_;
  std::string_view source_;
  std::istringstream stream_;
  std::size_t counted_ = 0;
  int line_ = 1;
  std::string key_;
  std::vector<Open> open_;
  Node root_;
};

}  // namespace

const Node* Node::find(std::string_view wanted) const {
  const auto found = std::ranges::find(children, text::fold(wanted),
                                       [](const Node& child) { return text::fold(child.key); });
  return found == children.end() ? nullptr : &*found;
}

std::string decode_text(std::string_view bytes) {
  // A document starts with ASCII, so without a mark UTF-16 shows by a zero byte.
  const bool big_endian = bytes.starts_with("\xFE\xFF") || bytes.starts_with('\0');
  const bool little_endian = bytes.starts_with("\xFF\xFE") || bytes.substr(0, 2).ends_with('\0');
  return text::plain_lines(big_endian || little_endian ? from_utf16(bytes, big_endian)
                                                       : std::string(bytes));
}

Node parse_document(std::string_view text, std::string_view source) {
  const std::string json = strict_json(text, source);
  return TreeBuilder(json, source).build();
}

std::vector<std::string_view> comments_in(std::string_view gap) {
  std::vector<std::string_view> comments;
  while (!gap.empty()) {
    const std::size_t length = std::min(comment_length(gap), gap.size());
    if (length != 0) comments.push_back(gap.substr(0, length));
    gap.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return comments;
}

void refuse_at(std::string_view source, int line, std::string_view problem) {
  throw Error(ErrorCode::invalid_argument, fmt::format("{}:{}: {}", source, line, problem));
}

}  // namespace jitccl::tuning
