#include <nlohmann/json.hpp>

#include "tools/cli/call.hpp"
#include "tools/cli/local_jit.hpp"
#include "tools/cli/users_code.hpp"

namespace jitccl::cli {
namespace {

Status show(const Arguments& arguments, const Settings& settings) {
  // In the order of jit::Listing.
  const std::vector<std::string_view> listings{"source", "expanded", "ptx",
                                               "asm",    "key",      "resources"};
  const std::size_t listing = arguments.choice("--emit", listings).value_or(0);
  const Call call = read_call(arguments, settings);
  Specialization kernel = call.specialization;
  if (const custom::CodeRef code = read_users_code(arguments)) {
    kernel.code = code;
    if (code->role == custom::Role::kernel) kernel.op = Op::custom;
  }
  validate(kernel);
  jit::KernelSpec spec = kernel_spec(call.target, kernel);
  if (arguments.has("--trace")) spec = jit::traced(spec);
  const std::string text = jit::Jit(local_jit_config(settings, {call.target}))
                               .list(spec, static_cast<jit::Listing>(listing));

  if (arguments.json()) {
    Json json = describe(call);
    if (kernel.op == Op::custom) {
      for (const char* key : {"reduce", "bytes", "buffers", "placement", "algorithm", "stages"}) {
        json.erase(key);
      }
    }
    json["op"] = spec.op;
    json["kernel"] = spec.name;
    json["emit"] = listings[listing];
    json["text"] = text;
    print_json(json);
  } else {
    print(text.ends_with('\n') ? text : text + '\n');
  }
  return Status::done;
}

}  // namespace

Command show_command() {
  std::vector<Option> options = call_options();
  options.push_back({"--emit", "source (default), expanded, ptx, asm, key or resources"});
  options.push_back({"--trace", "The form that keeps a timeline", Option::Kind::flag});
  add_code_options(options);
  return {"show", "Print a kernel: its source, its machine code or its cache key", options, show};
}

}  // namespace jitccl::cli
