#include "runtime/dispatch/custom/spec.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <jitccl/error.hpp>

#include "runtime/base/names.hpp"
#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/registry.hpp"
#include "templates/abi.cuh"

namespace jitccl {
namespace {

using custom::Code;
using custom::Parameter;
using custom::TemplateParameter;

[[noreturn]] void refuse(const Code& code, std::string_view problem) {
  throw Error(ErrorCode::invalid_argument, fmt::format("{} {}", code.describe(), problem));
}

/// The expressions that make the code's arguments, each after a comma.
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

/// The text gets a namespace of its own, where its names hide the primitives rather than clash.
jit::UsersText users_text(const Code& code, const jit::Target& target) {
  std::string macro(target.is_simulated ? "simulated" : name(target.family));
  for (char& letter : macro) letter = static_cast<char>(std::toupper(letter));
  return {
      .before = fmt::format("\n#define JITCCL_{} 1\nnamespace jitccl::custom::user {{\n", macro),
      .text = code.text,
      .origin = code.origin};
}

/// Ranks compare kernels by name.
std::string suffix(const Code& code) { return fmt::format("_{:016x}", code.digest.low); }

/// Defines jitccl::custom::UserEpilogue, which knows nothing of the kernel that applies it.
jit::UsersText snippet(const Code& code, const jit::Target& target, DType dtype) {
  jit::UsersText user = users_text(code, target);
  user.before = fmt::format(
      "#include \"custom/epilogue.cuh\"\n{}using T = {};\nJITCCL_DEVICE auto epilogue() {{ "
      "return\n",
      user.before, name(dtype));
  user.after = fmt::format(
      ";}}\n"
      "}}\n"
      "namespace jitccl::custom {{\n"
      "struct UserEpilogue {{\n"
      "  static JITCCL_DEVICE float apply(float x, i64 i, const Slots& slots) {{\n"
      "    const float the_epilogue_must_return_a_number = user::epilogue()(x, i{});\n"
      "    return the_epilogue_must_return_a_number;\n"
      "  }}\n"
      "}};\n"
      "}}\n",
      arguments_of(code, dtype, "slots"));
  return user;
}

jit::KernelSpec with_epilogue(jit::KernelSpec spec, const Code& code,
                              const Specialization& kernel) {
  spec.title += ", with an epilogue";
  spec.name += suffix(code);
  spec.user = snippet(code, spec.target, result_dtype(kernel));
  if (operation(kernel.op).fusion != nullptr) {
    spec.template_arguments.emplace_back("jitccl::custom::UserEpilogue");
    return spec;
  }
  spec.args_type = "jitccl::EpilogueArgs";
  // The arguments are the dtype, the reduction and the world size.
  std::string& reduction = spec.template_arguments.at(1);
  reduction = fmt::format("jitccl::custom::Then<{}, jitccl::custom::UserEpilogue>", reduction);
  return spec;
}

jit::KernelSpec users_kernel(const jit::Target& target, const Code& code, DType dtype, int world) {
  std::string values;
  for (const auto& [kind, parameter, value] : code.template_parameters) {
    values += values.empty() ? "" : ", ";
    values += kind == TemplateParameter::dtype
                  ? std::string(name(dtype))
                  : fmt::format("/*{}=*/{}", parameter, value.value_or(world));
  }
  jit::KernelSpec spec{
      .target = target,
      .op = std::string(kUsersOp),
      .title = fmt::format("{}<{}>", code.function, values),
      .name = fmt::format("custom_{}{}{}_w{}{}", code.function, code.has_dtype() ? "_" : "",
                          code.has_dtype() ? name(dtype) : "", world, suffix(code)),
      .header = "custom/kernel.cuh",
      .function = fmt::format("jitccl::custom::Ranks<{}>::run", world),
      .template_arguments = {"jitccl::custom::Entry"},
      .args_type = "jitccl::KernelArgs",
      .max_threads = kMaxThreads,
      .min_blocks = 2,  // As for the built-in kernels.
      .user = users_text(code, target),
  };
  spec.user->after = fmt::format(
      "}}\n"
      "namespace jitccl::custom {{\n"
      "struct Entry {{\n"
      "  static JITCCL_DEVICE void run(Ranks<{}>& ranks, const KernelArgs& args) {{\n"
      "    user::{}(ranks{});\n"
      "  }}\n"
      "}};\n"
      "}}\n",
      world, spec.title, arguments_of(code, dtype, "args.arguments"));
  return spec;
}

/// Whether one rank may apply its own bias, or its epilogue's tensors, to what all ranks get.
bool applies_tensors_for_peers(const Specialization& kernel, const custom::CodeRef& code) {
  // Across nodes, the barrier's module does the comparing for every operation.
  if (kernel.op == Op::barrier) return true;
  if (kernel.world == 1) return false;
  if (kernel.op == Op::gemm_all_reduce) return kernel.algorithm == Algorithm::fused;
  return kernel.op == Op::all_reduce && code &&
         std::ranges::count(code->parameters, custom::Parameter::tensor,
                            &custom::Parameter::kind) != 0;
}

/// As one word of a shell's command line.
std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return word + "'";
}

}  // namespace

bool takes_epilogue(const Operation& op, DType dtype) {
  return op.fusion != nullptr ||
         (op.signature.has_reduction && std::ranges::count(kFloatDTypes, dtype) != 0);
}

Specialization canonical(const Specialization& specialization, const custom::CodeRef& code) {
  if (!is_users_kernel(code)) return canonical(specialization);
  Specialization plain{.world = specialization.world};
  if (code->has_dtype()) plain.dtype = specialization.dtype;
  return plain;
}

void validate(const Specialization& specialization, const custom::CodeRef& code) {
  const DType dtype = specialization.dtype;
  if (!is_users_kernel(code)) {
    validate(specialization);
    const Operation& op = operation(specialization.op);
    if (!code || takes_epilogue(op, dtype)) return;
    refuse(*code,
           fmt::format("cannot follow {} of {}. Epilogues are for GEMMs, and for all_reduce and "
                       "reduce_scatter of f32, f16 and bf16",
                       op.name, name(dtype)));
  }
  if (code->has_dtype() && std::ranges::count(kReducibleDTypes, dtype) == 0) {
    refuse(*code, fmt::format("does not take {}. Valid values: f32, f16, bf16, i32", name(dtype)));
  }
  for (const auto& [kind, parameter, value] : code->template_parameters) {
    if (kind != TemplateParameter::constant || value) continue;
    refuse(*code, fmt::format("needs a value for {0}. Give it a default, or use with(\"{0}\", N) "
                              "or --constant {0}=N",
                              parameter));
  }
}

jit::KernelSpec kernel_spec(const jit::Target& target, const Specialization& specialization,
                            const custom::CodeRef& code) {
  if (is_users_kernel(code)) {
    return users_kernel(target, *code, specialization.dtype, specialization.world);
  }
  jit::KernelSpec spec = kernel_spec(target, specialization);
  if (applies_tensors_for_peers(specialization, code)) {
    spec.companion = {"jitccl_compare", "sync/compare.cuh",
                      fmt::format("jitccl::compare_tensors</*World=*/{}>", specialization.world),
                      "jitccl::CompareArgs"};
  }
  return code ? with_epilogue(std::move(spec), *code, specialization) : spec;
}

std::string warm_command(const jit::Target& target, const Specialization& specialization,
                         const custom::CodeRef& code) {
  if (!code) return warm_command(target, specialization);
  std::string line = is_users_kernel(code) ? fmt::format("jitccl warm --arch {} --world {}",
                                                         target.name(), specialization.world)
                                           : warm_command(target, specialization);
  for (const Activation activation : kActivations) {
    const bool adds_bias = operation(specialization.op).fusion == nullptr;
    if (code == custom::Access::code(gemm::activation_epilogue(activation, adds_bias))) {
      return fmt::format("{} --activation {}", line, name(activation));
    }
  }
  if (code->has_dtype()) line += fmt::format(" --dtype {}", name(specialization.dtype));
  if (!code->constants().empty()) line += " --constant " + code->constants();
  line += fmt::format(" --{} ", name(code->role));
  if (code->origin.kind == jit::Origin::whole_file) return line + shell_word(code->origin.file);
  return fmt::format("{}FILE\nFILE holds the text of {}. Or use JITCCL_RECORD and warm --from.",
                     line, code->describe());
}

}  // namespace jitccl
