#include <fmt/core.h>

#include <jitccl/error.hpp>

#include "jit/files.hpp"
#include "jit/inspect.hpp"
#include "jit/process.hpp"
#include "jit/text.hpp"

namespace jitccl::jit {
namespace {

struct Tool {
  std::vector<std::string> names;
  std::vector<std::string> options;
  std::string_view package;
  std::string_view code_mark;  ///< The listing proper starts at the line that holds this.
};

Tool tool_for(const Target& target) {
  if (target.is_simulated)
    return {{"objdump"}, {"--disassemble", "--demangle"}, "binutils", "Disassembly of"};
  if (vendor(target.family) == Vendor::nvidia) {
    return {{"nvdisasm"},
            {"--print-code"},
            "the CUDA toolkit, or conda-forge's cuda-nvdisasm",
            ".target"};
  }
  return {llvm_program_names("llvm-objdump"),
          {"--disassemble", "--mcpu=" + target.arch},
          "llvm-22",
          "Disassembly of"};
}

}  // namespace

std::string disassemble(std::string_view image, const Target& target, const Toolchain& toolchain) {
  Tool tool = tool_for(target);
  const auto programs = find_programs(tool.names, toolchain.program_folders);
  if (programs.empty()) {
    throw Error(
        ErrorCode::not_found,
        fmt::format("Cannot find {}, which lists assembly. Tried {}. Install {}, and put "
                    "it on PATH.",
                    tool.names.back(), list_paths(toolchain.program_folders), tool.package));
  }
  const TempFolder folder;
  tool.options.push_back(folder.write("kernel.bin", image));
  // An old copy of the tool may stand ahead of one that knows the target.
  std::string failures;
  for (const auto& program : programs) {
    const auto [succeeded, output] = run_process(program, tool.options);
    if (succeeded) {
      const std::size_t mark = output.find(tool.code_mark);
      return mark == std::string::npos ? output : output.substr(output.rfind('\n', mark) + 1);
    }
    failures += fmt::format("\n{}: {}", program.string(), text::trim(output));
  }
  throw Error(ErrorCode::unsupported,
              fmt::format("No {} here can list code for {}. Install {}.{}", tool.names.back(),
                          target.name(), tool.package, failures));
}

}  // namespace jitccl::jit
