#include "tools/cli/users_code.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace jitccl::cli {
namespace {

using custom::CodeRef;
using custom::Role;

CodeRef read_file(const Arguments& arguments, Role role,
                  std::initializer_list<const char*> rivals) {
  const std::string option = fmt::format("--{}", name(role));
  for (const char* rival : rivals) {
    if (arguments.has(option) && arguments.has(rival)) {
      usage_error(fmt::format("{} does not go with {}", option, rival));
    }
  }
  const auto read = [&](std::string_view file) {
    return custom::read_code(role, file == "-" ? "/dev/stdin" : file);
  };
  return arguments.value(option, read).value_or(CodeRef{});
}

}  // namespace

void add_code_options(std::vector<Option>& options) {
  options.push_back(
      {"--epilogue", "A file with an epilogue to compile into a reduction or GEMM, or -"});
  options.push_back({"--kernel", "A file with a kernel template of your own, or -"});
  options.push_back(
      {"--constant", "NAME=NUMBER: an int parameter of that template", Option::Kind::list});
}

CodeRef read_users_code(const Arguments& arguments) {
  CodeRef kernel =
      read_file(arguments, Role::kernel,
                {"--epilogue", "--from", "--op", "--reduce", "--stages", "--algo", "--activation"});
  if (!kernel) {
    if (arguments.has("--constant")) usage_error("--constant needs --kernel");
    return read_file(arguments, Role::epilogue, {"--from", "--activation"});
  }
  const auto set = [&](std::string_view item) { return kernel = with_constants(kernel, item); };
  static_cast<void>(arguments.list("--constant", set));
  return kernel;
}

std::vector<WarmItem> expand(Selection selection, const CodeRef& code) {
  // What is asked for by name must be possible. What is left open narrows to what is.
  const bool is_kernel = code->role == Role::kernel;
  const Op usual = is_kernel ? Op::custom : Op::all_reduce;
  const bool has_gemm =
      selection.ops.empty() || std::ranges::count(selection.ops, Kind::gemm, &Operation::kind) != 0;
  for (const DType dtype : selection.dtypes) {
    if (is_kernel || !has_gemm || dtype != DType::f8_e4m3)
      validate({.op = usual, .dtype = dtype, .code = code});
  }
  for (const Operation* op : selection.ops) {
    validate({.op = op->id, .algorithm = op->algorithms.front().algorithm, .code = code});
  }
  validate({.op = usual, .code = code});
  selection.code = code;
  return is_kernel ? expand_users_kernel(selection) : expand(selection);
}

}  // namespace jitccl::cli
