#include "runtime/tuning/document.hpp"

#include <fmt/core.h>

#include <algorithm>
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
constexpr std::size_t kMaxKeysOfLine = 64;
constexpr std::size_t kNone = std::string_view::npos;

[[noreturn]] void refuse(const std::string& problem) {
  throw Error(ErrorCode::invalid_argument, problem);
}

int line_at(std::string_view text, std::size_t offset) {
  return 1 + static_cast<int>(std::ranges::count(text.substr(0, offset), '\n'));
}

/// The length of the comment that `text` starts with: zero if there is none, and kNone if it is
/// never closed.
std::size_t comment_length(std::string_view text) {
  if (text.starts_with('#') || text.starts_with("//"))
    return std::min(text.find('\n'), text.size());
  if (!text.starts_with("/*")) return 0;
  const std::size_t close = text.find("*/", 2);
  return close == kNone ? kNone : close + 2;
}

/// Turns comments, trailing commas and the byte order marks of concatenated files into blanks, so
/// that everything else keeps its place.
std::string strict_json(std::string_view text, std::string_view source) {
  std::string json(text);
  std::size_t comma = kNone;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    const std::size_t comment =
        rest.starts_with(text::kByteOrderMark) ? text::kByteOrderMark.size() : comment_length(rest);
    if (comment == kNone) refuse_at(source, line_at(text, at), "this comment is never closed");
    if (comment != 0) {
      std::ranges::replace_if(
          std::span(json).subspan(at, comment), [](char c) { return c != '\n'; }, ' ');
      at += comment - 1;
      continue;
    }
    const char c = text[at];
    if (c == ' ' || c == '\t' || c == '\n') continue;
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
  /// The lines of a list are read one by one, and only their own members are kept. That bounds the
  /// memory which a large list can take.
  enum class Form { document, lines };

  TreeBuilder(std::string json, Form form) : json_(std::move(json)), form_(form), stream_(json_) {}

  Node build() {
    nlohmann::json::sax_parse(stream_, this, nlohmann::json::input_format_t::json,
                              /*strict=*/form_ == Form::document);
    return std::move(root_);
  }

  /// Skips blanks, and returns the character after them, or zero at the end.
  char peek() {
    const std::size_t next = std::min(json_.find_first_not_of(" \t\n", position()), json_.size());
    stream_.seekg(static_cast<std::streamoff>(next));
    return json_[next];
  }

  /// The line of the last character that was read, or of the one `ahead` of it.
  int line(std::size_t ahead = 0) {
    for (const std::size_t end = position() + ahead; counted_ + 1 < end; ++counted_) {
      if (json_[counted_] == '\n') ++line_;
    }
    return line_;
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
    if (is_skipped()) return true;
    std::set<std::string>& keys = open_.back().keys;
    if (!keys.insert(text::fold(key)).second) refuse(text::quote(key) + " is given twice");
    if (form_ == Form::lines && keys.size() > kMaxKeysOfLine) {
      refuse(fmt::format("a line has at most {} keys", kMaxKeysOfLine));
    }
    key_ = key;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // The parser's text starts with its own position, and may quote any amount of the file.
    std::string_view reason = error.what();
    if (const std::size_t dash = reason.find(" - "); dash != kNone) reason.remove_prefix(dash + 3);
    refuse(fmt::format("not valid JSON: {:.200}", reason.substr(0, reason.find("; last read"))));
  }

 private:
  struct Open {
    Node node;
    std::set<std::string> keys;
  };

  std::size_t position() {
    return static_cast<std::size_t>(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in));
  }

  [[nodiscard]] bool is_skipped() const { return form_ == Form::lines && open_.size() > 1; }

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
    if (is_skipped()) return true;
    node.end = end;
    (open_.empty() ? root_ : open_.back().node.children.emplace_back()) = std::move(node);
    return true;
  }

  bool open(Node::Kind kind) {
    if (open_.size() == kMaxDepth) {
      refuse(fmt::format("values are nested more than {} deep", kMaxDepth));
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

  std::string json_;
  Form form_;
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

Node parse_document(std::string_view text, std::string_view source) {
  TreeBuilder builder(strict_json(text, source), TreeBuilder::Form::document);
  try {
    return builder.build();
  } catch (const Error& error) {
    refuse_at(source, builder.line(), error.what());
  }
}

void parse_lines(std::string_view text, std::string_view source, std::string_view example,
                 const std::function<void(const Node&)>& visit) {
  TreeBuilder builder(strict_json(text, source), TreeBuilder::Form::lines);
  while (const char first = builder.peek()) {
    const int line = builder.line(1);
    try {
      if (first != '{') refuse(fmt::format("expected a line such as {}", example));
      visit(builder.build());
    } catch (const Error& error) {
      refuse_at(source, line, error.what());
    }
  }
}

std::string string_literal(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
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
  refuse(fmt::format("{}:{}: {}", source, line, problem));
}

}  // namespace jitccl::tuning
