#include "tools/cli/output.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <jitccl/error.hpp>
#include <mutex>
#include <nlohmann/json.hpp>
#include <system_error>

namespace jitccl::cli {
namespace {

bool write_all(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
         std::fflush(stream) == 0;
}

/// Writes `note` where the status line was, then the status line, or its replacement, below it.
void write_to_stderr(std::string_view note, const std::string_view* new_status) {
  static std::mutex mutex;
  static std::string status;
  const std::scoped_lock lock(mutex);
  // Blanks erase on every terminal, which an escape sequence does not.
  const std::string erase = status.empty() ? "" : fmt::format("\r{:{}}\r", "", status.size());
  if (new_status != nullptr) status = *new_status;
  write_all(stderr, fmt::format("{}{}{}", erase, note, status));  // A failure has nobody to tell.
}

}  // namespace

void print(std::string_view text) {
  if (write_all(stdout, text)) return;
  throw Error(ErrorCode::system,
              "cannot write to standard output: " + std::generic_category().message(errno));
}

void print_json(const Json& value) {
  print(value.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n');
}

void print_note(std::string_view line) { write_to_stderr(fmt::format("{}\n", line), nullptr); }

void print_status(std::string_view line) { write_to_stderr("", &line); }

std::string table(const std::vector<Row>& rows, std::string_view alignment) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const bool right = column < alignment.size() && alignment[column] == 'r';
      const std::string padding(widths[column] - row[column].size(), ' ');
      line += right ? padding + row[column] : row[column] + padding;
      line += "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    text += line + '\n';
  }
  return text;
}

std::string count_of(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace jitccl::cli
