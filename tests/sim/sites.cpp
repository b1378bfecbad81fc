#include "tests/sim/sites.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>

namespace jitccl::test {
namespace {

struct Removable {
  std::string_view name;
  /// What is left of it. {0} stands for its bracketed arguments, and {1} for what qualifies it.
  std::string_view without;
};

constexpr std::array kRemovables{
    Removable{"barrier", "true"},
    Removable{"early_barrier", "true"},
    Removable{"exit_barrier", "void()"},
    Removable{"handshake", "void()"},
    Removable{"vote", "{1}waiter().healthy()"},
    Removable{"await_copies", "void()"},
    Removable{"block_sync", "void()"},
    Removable{"shared_sync", "void()"},
    Removable{"block_all", "{0}"},
    Removable{"fence_release", "void()"},
    Removable{"fence_acquire", "void()"},
    Removable{"local_fence", "void()"},
    Removable{"load_acquire", "jitccl::load_relaxed{0}"},
    Removable{"await_previous_kernel", "void()"},
    Removable{"Ordering::release", "Ordering::relaxed"},
};

bool is_word(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

/// Where the name that ends at `at` begins, with the objects and namespaces that qualify it.
std::size_t qualified_start(std::string_view code, std::size_t at) {
  while (at > 0) {
    if (code.substr(0, at).ends_with("->")) {
      at -= 2;
    } else if (is_word(code[at - 1]) || code[at - 1] == '.' || code[at - 1] == ':') {
      --at;
    } else {
      break;
    }
  }
  return at;
}

/// Just past the brackets that open at `at`, if any do.
std::size_t arguments_end(std::string_view code, std::size_t at) {
  if (code.at(at) != '(') return at;
  int depth = 0;
  do {
    depth += static_cast<int>(code.at(at) == '(') - static_cast<int>(code.at(at) == ')');
    ++at;
  } while (depth != 0);
  return at;
}

/// Takes the line up to a name. A declaration has its return type there.
bool is_use(std::string_view before) {
  if (before.find("//") != std::string_view::npos) return false;
  while (before.ends_with(' ')) before.remove_suffix(1);
  return before.empty() || !is_word(before.back()) || before.ends_with("return") ||
         before.ends_with("else");
}

void instrument_file(const std::string& file, std::string& text, std::vector<Site>& sites) {
  const std::string_view code = text;
  std::multimap<std::size_t, std::string, std::greater<>> insertions;
  for (const auto& [name, without] : kRemovables) {
    for (auto at = code.find(name); at != std::string_view::npos; at = code.find(name, at + 1)) {
      const std::size_t after = at + name.size();
      if ((at > 0 && is_word(code[at - 1])) || is_word(code.at(after))) continue;
      const std::size_t start = qualified_start(code, at);
      const std::size_t line_start = code.rfind('\n', start) + 1;
      if (!is_use(code.substr(line_start, start - line_start))) continue;
      const std::size_t end = arguments_end(code, after);
      insertions.emplace(start, fmt::format("(jitccl_keeps_site({}) ? ", sites.size()));
      insertions.emplace(end,
                         " : " +
                             fmt::format(fmt::runtime(without), code.substr(after, end - after),
                                         code.substr(start, at - start)) +
                             ')');
      sites.push_back({file, 1 + static_cast<int>(std::ranges::count(code.substr(0, at), '\n')),
                       std::string(code.substr(start, end - start))});
    }
  }
  for (const auto& [at, inserted] : insertions) text.insert(at, inserted);
}

}  // namespace

Instrumented instrument(jit::Templates templates) {
  std::vector<Site> sites;
  for (auto& [file, text] : templates) {
    // The simulator runs neither a family's primitives nor the main loop of sm90.
    if (!file.starts_with("arch/") && file != "gemm/sm90.cuh") instrument_file(file, text, sites);
  }
  templates.at("abi.cuh") += "extern \"C\" bool jitccl_keeps_site(int site);\n";
  return {std::move(templates), std::move(sites)};
}

}  // namespace jitccl::test
