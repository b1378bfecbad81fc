#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cache/maintenance.hpp"
#include "jit/text.hpp"
#include "runtime/device/backend.hpp"
#include "runtime/device/survey.hpp"
#include "runtime/memory/symmetric_heap.hpp"
#include "runtime/multinode/network.hpp"
#include "runtime/tuning/file.hpp"
#include "tools/cli/command.hpp"
#include "tools/cli/output.hpp"

namespace jitccl::cli {
namespace {

/// The findings, gathered in both forms at once.
struct Report {
  Json json{{"version", JITCCL_VERSION}};
  std::string text = "jitccl " JITCCL_VERSION "\n";
  std::vector<std::string> problems;

  void add_section(std::string_view title, std::vector<Row> rows) {
    for (Row& row : rows) row.insert(row.begin(), "");
    text += fmt::format("\n{}\n{}", title, table(rows));
  }

  /// Returns it as a JSON value, which is null for no problem.
  Json add_problem(const std::string& problem) {
    if (problem.empty()) return nullptr;
    if (std::ranges::count(problems, problem) == 0) problems.push_back(problem);
    return problem;
  }
};

Json describe(const DeviceSummary& device) {
  return {{"name", device.name},
          {"processor", device.processor},
          {"family", device.target ? Json(name(device.target->family)) : Json()},
          {"target", device.target ? Json(device.target->arch) : Json()},
          {"multiprocessors", device.multiprocessors},
          {"peers", device.peers}};
}

std::string summary_of(const DeviceSummary& device) {
  return fmt::format("{} ({}, {} multiprocessors): {}; peer access to {}", device.name,
                     device.processor, device.multiprocessors,
                     device.target ? device.target->name() : "not supported",
                     device.peers.empty() ? "none" : fmt::to_string(fmt::join(device.peers, ", ")));
}

/// The peers of device `own`, by the kind of their link.
Json links_of(const DeviceSummary& device, std::size_t own) {
  Json peers = Json::object();
  const std::vector<LinkKind> kinds = device.links ? device.links() : std::vector<LinkKind>();
  for (std::size_t peer = 0; peer < kinds.size(); ++peer) {
    if (peer != own) peers[std::string(name(kinds[peer]))].push_back(peer);
  }
  return peers;
}

std::string summary_of(const Json& links) {
  std::vector<std::string> parts;
  for (const auto& [kind, peers] : links.items()) {
    parts.push_back(fmt::format("{} to {}", kind, fmt::join(peers.get<std::vector<int>>(), ", ")));
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

/// False if one is refused.
bool examine_variables(Report& report) {
  Environment found = survey_environment();
  try {
    choose_backend(found.settings.device, found.settings);
  } catch (const Error& error) {
    // A device that is well named but missing is reported with the devices.
    if (error.code() == ErrorCode::invalid_argument) {
      found.refusals.push_back(fmt::format("JITCCL_DEVICE: {}", error.what()));
    }
  }
  for (const std::string& refusal : found.refusals) report.add_problem(refusal);
  for (const std::string& variable : found.unknown) {
    report.add_problem(variable + " is set, but jitccl has no such variable; check its spelling");
  }
  report.json["variables"] = {{"refused", found.refusals}, {"unknown", found.unknown}};
  return found.refusals.empty();
}

void examine_devices(const Settings& settings, Report& report) {
  int usable = 0;
  Json backends = Json::array();
  std::vector<Row> rows;
  const std::vector<BackendSummary> survey = survey_devices(settings);
  const auto has_devices = [](const BackendSummary& backend) { return !backend.devices.empty(); };
  for (const BackendSummary& backend : survey) {
    // A host with one vendor's GPUs does not miss the other's.
    const bool matters = has_devices(backend) || std::ranges::none_of(survey, has_devices);
    if (matters) report.add_problem(backend.problem);
    rows.push_back({backend.name, backend.library.empty()
                                      ? "no driver"
                                      : fmt::format("{} {}, {}", backend.library, backend.version,
                                                    count_of(backend.devices.size(), "device"))});
    Json devices = Json::array();
    for (const DeviceSummary& device : backend.devices) {
      rows.push_back({fmt::format("{}:{}", backend.name, devices.size()), summary_of(device)});
      const Json links = links_of(device, devices.size());
      if (!links.empty()) rows.push_back({"", "links: " + summary_of(links)});
      devices.push_back(describe(device));
      devices.back()["links"] = links;
      if (device.target) {
        ++usable;
      } else {
        report.add_problem(fmt::format("{} ({}) belongs to none of the families under Compilers",
                                       device.name, device.processor));
      }
    }
    backends.push_back({{"name", backend.name},
                        {"library", backend.library},
                        {"version", backend.version},
                        {"devices", devices},
                        {"problem", backend.problem.empty() ? Json() : Json(backend.problem)}});
  }
  report.json["usable_devices"] = usable;
  report.json["backends"] = backends;
  report.add_section(fmt::format("Devices: {} usable", usable), rows);
}

void examine_compilers(const Settings& settings, Report& report) {
  jit::Config config = settings.jit;
  config.may_compile = true;  // `warm` compiles whatever JITCCL_NO_COMPILE says.
  config.cuda_version = installed_cuda_version(settings);
  jit::Jit jit(std::move(config));
  std::vector<Row> rows;
  std::vector<jit::Target> targets;
  targets.reserve(jit::kFamilies.size() + 1);
  for (const jit::Family family : jit::kFamilies)
    targets.push_back(jit::parse_target(name(family)));
  targets.push_back(jit::simulated(jit::Family::sm90));
  for (const jit::Target& target : targets) {
    const std::string family = target.is_simulated ? "sim" : target.name();
    Json& json = report.json["compilers"][family];
    try {
      const jit::CompilerInfo found = jit.compiler_for(target);
      json = {{"name", found.name},
              {"version", found.version},
              {"path", found.path.string()},
              {"problem", nullptr}};
      rows.push_back({family, found.name + ' ' + found.version, found.path.string()});
    } catch (const Error& error) {
      json = {{"problem", report.add_problem(error.what())}};
      rows.push_back({family, "missing"});
    }
  }
  report.json["may_compile"] = settings.jit.may_compile;
  report.add_section(settings.jit.may_compile
                         ? "Compilers"
                         : "Compilers: for `jitccl warm` alone, as JITCCL_NO_COMPILE is set",
                     rows);
}

/// Only some jobs need these, so one that is missing is no problem.
void examine_libraries(const Settings& settings, Report& report) {
  std::vector<Row> rows;
  for (const auto& [search, use] :
       {std::pair(multinode::nccl_search(jit::Vendor::nvidia, settings), "several nodes"),
        {multinode::nccl_search(jit::Vendor::amd, settings), "several nodes"},
        {nvshmem_search(settings), "JITCCL_TRANSPORT=nvshmem"}}) {
    Json& json = report.json["libraries"][search.what];
    try {
      json = jit::locate_library(search).string();
    } catch (const Error& error) {
      if (search.chosen) report.add_problem(error.what());
    }
    rows.push_back({search.what, json.is_null() ? fmt::format("not found; it is needed for {}", use)
                                                : json.get<std::string>()});
  }
  report.add_section("Optional libraries", rows);
}

void examine_cache(const Settings& settings, Report& report) {
  cache::Config config = settings.jit.cache;
  config.warn = [&](const std::string& message) { report.add_problem(message); };
  const std::optional<std::string> problem = cache::root_problem(config);

  std::uint64_t bytes = 0;
  const std::vector<cache::Listed> entries = cache::list(config);
  for (const cache::Listed& entry : entries) bytes += entry.read_only ? 0 : entry.bytes;
  const auto damaged = std::ranges::count(entries, true, &cache::Listed::damaged);
  if (damaged > 0) report.add_problem("Some cached kernels are damaged; see `jitccl cache verify`");

  std::vector<Row> rows{{problem ? "unusable" : "writable", config.directory.value_or("none")}};
  Json read_only = Json::array();
  for (const std::filesystem::path& folder : config.read_only) {
    if (std::error_code error; !std::filesystem::is_directory(folder, error)) {
      report.add_problem(folder.string() + " is no folder; check JITCCL_CACHE_READONLY_DIRS");
    }
    rows.push_back({"read-only", folder.string()});
    read_only.push_back(folder.string());
  }
  rows.push_back({"kernels", std::to_string(entries.size())});
  rows.push_back({"size", text::format_size(bytes) + " of " + text::format_size(config.max_bytes)});
  report.json["cache"] = {{"path", config.directory ? Json(config.directory->string()) : Json()},
                          {"read_only", read_only},
                          {"entries", entries.size()},
                          {"damaged", damaged},
                          {"bytes", bytes},
                          {"max_bytes", config.max_bytes},
                          {"problem", report.add_problem(problem.value_or(""))}};
  report.add_section("Cache", rows);
}

void examine_tuning(const Settings& settings, Report& report) {
  const std::string path = settings.tuning.path.value_or("");
  Json& json = report.json["tuning"] = {{"path", path.empty() ? Json() : Json(path)}};
  std::vector<Row> rows{{"file", path.empty() ? "off" : path}};
  try {
    const tuning::Tuning found = tuning::load(settings.tuning);
    for (const std::string& warning : found.warnings) report.add_problem(warning);
    for (const auto& profile : found.profiles)
      rows.push_back({"profile", describe(profile.machine)});
    if (found.profiles.empty()) rows.push_back({"profile", "none; the built-in rules apply"});
    json["profiles"] = found.profiles.size();
    json["problem"] = nullptr;
  } catch (const Error& error) {
    json["problem"] = report.add_problem(error.what());
    rows.front().front() = "unusable";
  }
  report.add_section("Tuning", rows);
}

Status doctor(const Arguments& arguments, const Settings& settings) {
  Report report;
  const bool variables_are_valid = examine_variables(report);
  examine_devices(settings, report);
  examine_compilers(settings, report);
  examine_libraries(settings, report);
  examine_cache(settings, report);
  examine_tuning(settings, report);

  report.json["problems"] = report.problems;
  report.text += report.problems.empty() ? "\nNothing is missing.\n"
                                         : fmt::format("\nMissing or wrong\n  - {}\n",
                                                       fmt::join(report.problems, "\n  - "));
  if (report.json["usable_devices"] == 0) {
    report.text +=
        "\nWith no GPU, `warm`, `show`, `explain` and `cache` still work, and so does\n"
        "`check --device sim:sm90`, on the CPU.\n";
  }
  arguments.json() ? print_json(report.json) : print(report.text);
  return variables_are_valid ? Status::done : Status::usage;
}

}  // namespace

Command doctor_command() {
  return {.name = "doctor",
          .help = "Report devices, links, compilers and the cache, and what is missing",
          .run = doctor,
          .reports_variables = true};
}

}  // namespace jitccl::cli
