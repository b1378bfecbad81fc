// libFuzzer's entry points. It leaves alone the flags that start with two dashes:
//
//   --parser=NAME    the one to run; without it, the names are printed
//   --seeds=FOLDER   where to write its seeds first

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "tests/fuzz/parsers.hpp"

namespace {

using jitccl::fuzz::Parser;

const Parser* chosen = nullptr;

std::string value_of(std::string_view flag, std::span<char*> arguments) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(flag)) return std::string(argument.substr(flag.size()));
  }
  return {};
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-non-const-parameter): libFuzzer's interface
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::span arguments(*argv, static_cast<std::size_t>(*argc));
  const std::string name = value_of("--parser=", arguments);
  for (const Parser& parser : jitccl::fuzz::parsers()) {
    if (name.empty()) std::puts(std::string(parser.name).c_str());
    if (name == parser.name) chosen = &parser;
  }
  if (name.empty()) std::exit(0);
  if (chosen == nullptr) {
    std::fprintf(stderr, "there is no parser '%s'\n", name.c_str());
    std::exit(2);
  }
  if (const std::string folder = value_of("--seeds=", arguments); !folder.empty()) {
    int count = 0;
    for (const std::string& seed : chosen->seeds()) {
      std::ofstream(folder + "/seed-" + std::to_string(++count), std::ios::binary) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen->check({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming,readability-non-const-parameter)
