#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tests/support/temp_dir.hpp"

namespace jitccl::test {

using Json = nlohmann::json;
using Words = std::vector<std::string>;

struct Outcome {
  int status = -1;  ///< 128 + N after signal N.
  std::string out;
  std::string err;

  [[nodiscard]] Json json() const { return Json::parse(out); }
};

/// Runs the built program with a home folder and a cache of its own, and no shell.
class Sandbox {
 public:
  Sandbox();

  /// Standard output goes to the descriptor `out`, if one is given, and likewise standard error.
  [[nodiscard]] Outcome run(Words arguments, int out = -1, int err = -1) const;
  [[nodiscard]] Outcome run_other(Words argv, int out = -1, int err = -1) const;
  /// Adds --json, and requires success.
  [[nodiscard]] Json json(Words arguments) const;
  /// Writes a file in `folder`, and returns its path.
  [[nodiscard]] std::string write(const std::string& name, const std::string& content) const;

  TempDir folder;
  std::map<std::string, std::string> environment;
};

inline bool has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}
/// Splits at blanks.
Words words(const std::string& line);
std::string read_file(const std::filesystem::path& path);

}  // namespace jitccl::test
