#include "runtime/dispatch/custom/source.hpp"

#include <fmt/core.h>

#include <array>
#include <cctype>

#include "runtime/base/names.hpp"

namespace jitccl::custom {
namespace {

/// As one word of a shell's command line.
std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return word + "'";
}

}  // namespace

jit::UsersText users_text(const Code& code, const jit::Target& target) {
  std::string macro(target.is_simulated ? "simulated" : name(target.family));
  for (char& letter : macro) letter = static_cast<char>(std::toupper(letter));
  return {
      .before = fmt::format("\n#define JITCCL_{} 1\nnamespace jitccl::custom::user {{\n", macro),
      .text = code.text,
      .origin = code.origin};
}

std::string arguments_of(const Code& code, DType dtype, std::string_view slots) {
  std::string list;
  int windows = 0;
  for (std::size_t index = 0; index < code.parameters.size(); ++index) {
    const Parameter& parameter = code.parameters[index];
    constexpr std::array kMakers{"scalar", "Tensor", "Output", "Peers"};
    list += fmt::format(
        ",\n        {}<{}>({}{}.of[{}])", kMakers.at(parameter.kind),
        parameter.type->bytes != 0 ? parameter.type->name : name(dtype),
        parameter.kind == Parameter::peers ? fmt::format("args.peers[{}], ", windows++) : "", slots,
        index);
  }
  return list;
}

std::string suffix(const Code& code) { return fmt::format("_{:016x}", code.digest.low); }

std::string warm_options(const Code& code) {
  std::string line = code.constants().empty() ? "" : " --constant " + code.constants();
  line += fmt::format(" --{} ", name(code.role));
  if (code.origin.kind == jit::Origin::whole_file) return line + shell_word(code.origin.file);
  return fmt::format("{}FILE\nFILE holds the text of {}. Or use JITCCL_RECORD and warm --from.",
                     line, code.describe());
}

}  // namespace jitccl::custom
