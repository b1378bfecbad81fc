// A user's kernel. Of a Specialization it takes only the code, the dtype and the world size.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <jitccl/error.hpp>

#include "runtime/base/names.hpp"
#include "runtime/dispatch/custom/source.hpp"
#include "runtime/dispatch/registry.hpp"

namespace jitccl {
namespace {

using custom::Code;
using custom::TemplateParameter;

Specialization keep_what_matters(Specialization kernel) {
  Specialization plain{.op = kernel.op, .world = kernel.world, .code = std::move(kernel.code)};
  if (plain.code && plain.code->has_dtype()) plain.dtype = kernel.dtype;
  return plain;
}

void check_parameters(const Specialization& kernel) {
  if (!kernel.code) throw Error(ErrorCode::invalid_argument, "launch: this kernel has no code");
  const Code& code = *kernel.code;
  if (code.has_dtype() && std::ranges::count(kUsualDTypes, kernel.dtype) == 0) {
    code.refuse(
        fmt::format("does not take {}. Valid values: f32, f16, bf16, i32", name(kernel.dtype)));
  }
  for (const auto& [kind, parameter, value] : code.template_parameters) {
    if (kind != TemplateParameter::constant || value) continue;
    code.refuse(
        fmt::format("needs a value for {0}. Give it a default, or use with(\"{0}\", N) "
                    "or --constant {0}=N",
                    parameter));
  }
}

jit::KernelSpec spec_of(const jit::Target& target, const Specialization& kernel) {
  const Code& code = *kernel.code;
  const DType dtype = kernel.dtype;
  const int world = kernel.world;
  std::vector<std::string> values;
  values.reserve(code.template_parameters.size());
  for (const auto& [kind, parameter, value] : code.template_parameters) {
    values.push_back(kind == TemplateParameter::dtype
                         ? std::string(name(dtype))
                         : fmt::format("/*{}=*/{}", parameter, value.value_or(world)));
  }
  jit::KernelSpec spec{
      .target = target,
      .op = std::string(kUsersKernel.name),
      .title = fmt::format("{}<{}>", code.function, fmt::join(values, ", ")),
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

std::string options_of(const Specialization& kernel) {
  std::string line = fmt::format(" --world {}", kernel.world);
  if (kernel.code->has_dtype()) line += fmt::format(" --dtype {}", name(kernel.dtype));
  return line + warm_options(*kernel.code);
}

// The caller chooses its grid, so there is nothing to plan.
constexpr Dispatcher kByDeclaration{.kind = Kind::collective,
                                    .canonical = keep_what_matters,
                                    .validate = check_parameters,
                                    .kernel_spec = spec_of,
                                    .warm_options = options_of};

}  // namespace

const Operation kUsersKernel{.id = Op::custom, .name = "custom", .dispatcher = &kByDeclaration};

}  // namespace jitccl
