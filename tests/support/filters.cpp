#include "tests/support/filters.hpp"

#include <doctest/doctest.h>
#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace jitccl::test {
namespace {

using Names = std::set<std::string>;

struct Ran {
  bool is_run = false;  ///< False if the program was only asked for a list, or for help.
  Names suites;
  Names cases;
};

Ran& ran() {
  static Ran instance;
  return instance;
}

struct Recorder : doctest::IReporter {
  explicit Recorder(const doctest::ContextOptions& /*options*/) {}

  void test_run_start() override { ran().is_run = true; }
  void test_case_start(const doctest::TestCaseData& test) override {
    ran().suites.insert(test.m_test_suite);
    ran().cases.insert(test.m_name);
  }

  void report_query(const doctest::QueryData& /*query*/) override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*subcase*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*assertion*/) override {}
  void log_message(const doctest::MessageData& /*message*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*test*/) override {}
};

REGISTER_LISTENER("recorder", 0, Recorder);

/// Splits at the commas that no backslash protects, and gives patterns for fnmatch.
std::vector<std::string> patterns_in(std::string_view list) {
  std::vector<std::string> patterns(1);
  for (const char letter : list) {
    if (letter == ',' && !patterns.back().ends_with('\\')) {
      patterns.emplace_back();
    } else {
      patterns.back() += letter == '[' ? "\\[" : std::string(1, letter);
    }
  }
  return patterns;
}

bool all_match(std::string_view argument, std::string_view option, const Names& names) {
  if (!argument.starts_with(option)) return true;
  return std::ranges::all_of(patterns_in(argument.substr(option.size())), [&](const auto& pattern) {
    const bool found = std::ranges::any_of(names, [&](const std::string& name) {
      return ::fnmatch(pattern.c_str(), name.c_str(), FNM_CASEFOLD) == 0;
    });
    if (!found) fmt::print("error: {}{} matches no test that ran\n", option, pattern);
    return found;
  });
}

}  // namespace

bool check_filters(std::span<char* const> arguments) {
  if (!ran().is_run) return true;
  if (ran().cases.empty()) {
    fmt::print("error: the filters match no test\n");
    return false;
  }
  return std::ranges::all_of(arguments, [](std::string_view argument) {
    return all_match(argument, "--test-suite=", ran().suites) &&
           all_match(argument, "--test-case=", ran().cases);
  });
}

}  // namespace jitccl::test
