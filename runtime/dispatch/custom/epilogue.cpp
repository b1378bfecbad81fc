#include "runtime/dispatch/custom/epilogue.hpp"

#include <fmt/core.h>

#include "runtime/base/names.hpp"
#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/dispatch/custom/source.hpp"

namespace jitccl::custom {
namespace {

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

struct BuiltIn {
  Epilogue plain;
  Epilogue with_bias;
};

const BuiltIn& built_in(Activation activation) {
  static const auto kAll = [] {
    std::array<BuiltIn, kActivations.size()> all;
    for (const Activation one : kActivations) {
      const std::string_view function = one == Activation::none ? "" : name(one);
      auto& [plain, with_bias] = all.at(static_cast<int>(one));
      const CodeOrigin origin{"the built-in activation"};
      if (one != Activation::none) {
        plain = Epilogue(fmt::format("[](float x, i64) {{ return {}(x); }}", function), origin);
      }
      with_bias =
          Epilogue(fmt::format("[](float x, i64 i, Tensor<T> bias) {{\n"
                               "  return {}(bias.size() != 0 ? x + bias[i % bias.size()] : x);\n"
                               "}}",
                               function),
                   origin);
    }
    return all;
  }();
  static_cast<void>(name(activation));  // This refuses a number that is no activation.
  return kAll.at(static_cast<int>(activation));
}

}  // namespace

void add_epilogue(jit::KernelSpec& spec, const Code& code, DType dtype) {
  spec.title += ", with an epilogue";
  spec.name += suffix(code);
  spec.user = snippet(code, spec.target, dtype);
}

void add_comparison(jit::KernelSpec& spec) {
  spec.companion = {"jitccl_compare", "sync/compare.cuh", "jitccl::compare_tensors",
                    "jitccl::CompareArgs"};
}

std::string epilogue_options(const Specialization& kernel) {
  if (!kernel.code) return {};
  for (const Activation activation : kActivations) {
    if (kernel.code == Access::code(operation(kernel.op).dispatcher->activation(activation))) {
      return fmt::format(" --activation {}", name(activation));
    }
  }
  return warm_options(*kernel.code);
}

const Epilogue& plain_activation(Activation activation) { return built_in(activation).plain; }
const Epilogue& activation_with_bias(Activation activation) {
  return built_in(activation).with_bias;
}

}  // namespace jitccl::custom
