#include <nlohmann/json.hpp>

#include "tools/cli/call.hpp"

namespace jitccl::cli {
namespace {

Status explain_call(const Arguments& arguments, const Settings& settings) {
  const Call call = read_call(arguments, settings);
  Json json = describe(call);
  if (call.topology.placement == Placement::separate)
    json["link"] = name(call.topology.likely_link());
  json["threads"] = call.plan.threads;
  json["blocks"] = call.plan.blocks;
  json["reason"] = explain(*call.op, call.topology, call.request);
  const bool tuned = call.plan.line != 0;
  json["source"] = tuned ? "tuning file" : "built-in";
  if (tuned) {
    json["file"] = call.topology.tuning_file;
    json["line"] = call.plan.line;
  }
  json["warm"] = jitccl::warm_command(call.target, call.specialization);

  if (arguments.json()) {
    print_json(json);
    return Status::done;
  }
  std::vector<Row> rows;
  for (const auto& [key, value] : json.items()) {
    rows.push_back({key, value.is_string() ? value.get<std::string>() : value.dump()});
  }
  print(table(rows));
  return Status::done;
}

}  // namespace

Command explain_command() {
  return {"explain", "Say which kernel a call gets, and why", call_options(), explain_call};
}

}  // namespace jitccl::cli
