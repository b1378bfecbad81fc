#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <jitccl/error.hpp>
#include <nlohmann/json.hpp>

#include "jit/elf.hpp"
#include "jit/inspect.hpp"

namespace jitccl::jit {
namespace {

[[noreturn]] void throw_unreported(const std::string& kernel) {
  throw Error(ErrorCode::unsupported,
              fmt::format("The compiler did not report the resources of {}.", kernel));
}

/// The number in front of the first `label`; ptxas leaves out most figures that are zero.
std::uint64_t figure(std::string_view log, std::string_view label) {
  const std::size_t end = log.find(label);
  if (end == std::string_view::npos || end == 0) return 0;
  const std::size_t start = log.find_last_not_of("0123456789", end - 1) + 1;
  std::uint64_t value = 0;
  std::from_chars(log.data() + start, log.data() + end, value);
  return value;
}

}  // namespace

Resources resources_from_ptxas_log(std::string_view log, const std::string& kernel) {
  const std::size_t start = log.find(fmt::format("Function properties for {}\n", kernel));
  if (start == std::string_view::npos) throw_unreported(kernel);
  log.remove_prefix(start);
  log = log.substr(0, log.find('\n', log.find(" registers")));
  return {.registers = figure(log, " registers"),
          .shared_bytes = figure(log, " bytes smem"),
          .stack_bytes =
              std::max(figure(log, " bytes stack frame"), figure(log, " bytes cumulative stack")),
          .spill_bytes = figure(log, " bytes spill stores")};
}

// The note and its keys are those of "Code Object V3 and Above Metadata" in LLVM's AMDGPU guide.
Resources resources_from_code_object(std::string_view image, const std::string& kernel) {
  constexpr std::uint32_t kMetadataNote = 32;
  const Elf elf([&](std::uint64_t at, std::uint64_t count) {
    return std::string(image.substr(std::min(at, image.size()), count));
  });
  try {
    const auto metadata = nlohmann::json::from_msgpack(elf.note("AMDGPU", kMetadataNote));
    for (const auto& entry : metadata.at("amdhsa.kernels")) {
      if (entry.at(".name") != kernel) continue;
      const auto value = [&](const char* key) { return entry.value(key, std::uint64_t{0}); };
      return {.registers = value(".vgpr_count"),
              .scalar_registers = value(".sgpr_count"),
              .shared_bytes = value(".group_segment_fixed_size"),
              .stack_bytes = value(".private_segment_fixed_size"),
              .spill_bytes = 4 * value(".vgpr_spill_count"),
              .scalar_spills = value(".sgpr_spill_count")};
    }
  } catch (const nlohmann::json::exception&) {
    throw_unreported(kernel);
  }
  throw_unreported(kernel);
}

std::string describe(const Resources& resources, Vendor vendor) {
  const bool amd = vendor == Vendor::amd;
  std::string lines;
  const auto add = [&](std::string_view label, std::uint64_t value, std::string_view unit) {
    lines += fmt::format("{:<18}{} {}\n", label, value, unit);
  };
  add("registers", resources.registers, "a thread");
  if (amd) add("scalar registers", resources.scalar_registers, "a wave");
  add(amd ? "LDS" : "shared memory", resources.shared_bytes, "bytes a block");
  add(amd ? "scratch" : "stack", resources.stack_bytes, "bytes a thread");
  add("spills", resources.spill_bytes, "bytes a thread");
  if (amd) add("scalar spills", resources.scalar_spills, "registers a wave");
  return lines;
}

}  // namespace jitccl::jit
