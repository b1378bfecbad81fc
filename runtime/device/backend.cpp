#include "runtime/device/backend.hpp"

#include <fmt/core.h>

#include <jitccl/error.hpp>

#include "jit/text.hpp"

namespace jitccl {
namespace {

struct Kind {
  std::string_view name;
  std::shared_ptr<Backend> (*open)(const Settings&);
};
constexpr std::array kKinds{Kind{"cuda", open_cuda}, Kind{"hip", open_hip}};

std::shared_ptr<Backend> open_with_devices(const Kind& kind, const Settings& settings) {
  auto backend = kind.open(settings);
  if (backend->device_count() == 0) {
    throw Error(ErrorCode::not_found, fmt::format("the {} driver sees no device", kind.name));
  }
  return backend;
}

std::shared_ptr<Backend> open_any(const Settings& settings) {
  std::string reasons;
  for (const Kind& kind : kKinds) {
    try {
      return open_with_devices(kind, settings);
    } catch (const Error& error) {
      reasons += fmt::format("\n  {}: {}", kind.name, error.what());
    }
  }
  throw Error(ErrorCode::not_found, "no GPU was found." + reasons +
                                        "\nTo run on the CPU instead, choose the simulator by "
                                        "name, as in JITCCL_DEVICE=sim:sm90.");
}

}  // namespace

BackendChoice choose_backend(std::string_view text, const Settings& settings) {
  const std::size_t colon = text.find(':');
  const std::string name = text::fold(text.substr(0, colon));
  std::optional<jit::Family> family;
  if (colon != std::string_view::npos) family = jit::parse_family(text.substr(colon + 1));

  if (name == "auto") return {open_any(settings), family};
  if (name == "sim") {
    if (family) return {open_simulator(*family, settings), family};
    throw Error(
        ErrorCode::invalid_argument,
        "the simulator needs a family, as in sim:sm90. Valid values: " + jit::family_names());
  }
  std::string valid = "auto";
  for (const Kind& kind : kKinds) {
    if (name == kind.name) return {open_with_devices(kind, settings), family};
    valid += fmt::format(", {}", kind.name);
  }
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format(
          "unknown device '{}'. Valid values: {}, each with an optional :FAMILY; or sim:FAMILY",
          text, valid));
}

std::vector<BackendSummary> survey_devices(const Settings& settings) {
  std::vector<BackendSummary> summaries;
  for (const Kind& kind : kKinds) {
    BackendSummary& summary = summaries.emplace_back();
    summary.name = kind.name;
    try {
      kind.open(settings)->describe(summary);
      if (summary.devices.empty()) {
        summary.problem = fmt::format("the {} driver is present, but sees no device", kind.name);
      }
    } catch (const Error& error) {
      summary.problem = error.what();
    }
  }
  return summaries;
}

}  // namespace jitccl
