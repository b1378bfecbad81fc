#include "runtime/tuning/warm_list.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <jitccl/error.hpp>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>

#include "cache/file_io.hpp"
#include "cache/unique_fd.hpp"
#include "jit/files.hpp"
#include "jit/text.hpp"
#include "runtime/base/log.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/dispatch/registry.hpp"
#include "runtime/tuning/document.hpp"
#include "templates/abi.cuh"

namespace jitccl {
namespace {

using tuning::Node;

constexpr int kVersion = 2;
constexpr std::chrono::seconds kLockTimeout{2};
constexpr std::string_view kExample =
    R"({"version":2,"arch":"sm90","op":"all_reduce","algo":"push","dtype":"bf16","reduce":"sum","world":8})";

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

[[noreturn]] void refuse_with_errno() { refuse(std::generic_category().message(errno)); }

std::string size_limit() {
  return fmt::format("a warm list holds at most {}", text::format_size(kMaxWarmListBytes));
}

const std::string& field(const Node& entry, std::string_view key) {
  const Node* value = entry.find(key);
  if (value == nullptr) refuse(fmt::format(R"("{}" is missing; a line reads {})", key, kExample));
  if (value->kind != Node::Kind::scalar)
    refuse(fmt::format(R"("{}" must be one word or number)", key));
  return value->text;
}

int integer_field(const Node& entry, std::string_view key, int most) {
  return static_cast<int>(text::parse_integer(field(entry, key), key, 1, most));
}

custom::CodeRef code_field(const Node& entry, custom::Role role) {
  return custom::make_code(role, field(entry, name(role)), {"recorded code"});
}

void read_form(const Node& entry, Specialization& kernel) {
  GemmForm& form = kernel.gemm = {parse_layout(field(entry, "layout")),
                                  parse_dtype(field(entry, "output_dtype")),
                                  gemm::parse_tile(field(entry, "tile"))};
  form.tiling.stages = integer_field(entry, "stages", gemm::kMaxStages);
  form.tiling.cluster = integer_field(entry, "cluster", gemm::kMaxCluster);
  validate(kernel);
  if (form.output != gemm::result_dtype(kernel)) {
    refuse(fmt::format(R"(the "output_dtype" of a GEMM of {} is {}, not {})", name(kernel.dtype),
                       name(gemm::result_dtype(kernel)), name(form.output)));
  }
}

void write_form(const Specialization& kernel, nlohmann::ordered_json& line) {
  line["output_dtype"] = name(gemm::result_dtype(kernel));
  line["layout"] = name(kernel.gemm.layout);
  line["tile"] = gemm::tile_name(kernel.gemm.tiling);
  line["stages"] = kernel.gemm.tiling.stages;
  line["cluster"] = kernel.gemm.tiling.cluster;
}

/// The fields that only one kind of operation has.
struct OwnFields {
  void (*read)(const Node& entry, Specialization& kernel);
  void (*write)(const Specialization& kernel, nlohmann::ordered_json& line);
};
constexpr ByKind<OwnFields> kOwnFields{OwnFields{[](auto&, auto&) {}, [](auto&, auto&) {}},
                                       OwnFields{read_form, write_form}};

bool has_dtype(const Specialization& kernel) {
  return !operation(kernel.op).dtypes.empty() || (kernel.code && kernel.code->has_dtype());
}

WarmItem to_item(const Node& entry) {
  if (const int version = integer_field(entry, "version", INT_MAX); version > kVersion) {
    refuse(fmt::format("this jitccl reads version {} of the format, not {}; use a newer jitccl",
                       kVersion, version));
  }
  const bool is_users = text::fold(field(entry, "op")) == kUsersKernel.name;
  const Operation& op = is_users ? kUsersKernel : parse_operation(field(entry, "op"));
  Specialization kernel{op.id};
  if (is_users) {
    kernel.code = code_field(entry, custom::Role::kernel);
    if (entry.find("constants") != nullptr) {
      kernel.code = with_constants(kernel.code, field(entry, "constants"));
    }
  } else {
    kernel.algorithm = parse_algorithm(field(entry, "algo"));
    if (entry.find("epilogue") != nullptr) kernel.code = code_field(entry, custom::Role::epilogue);
  }
  if (has_dtype(kernel)) kernel.dtype = parse_dtype(field(entry, "dtype"));
  if (!op.reductions.empty()) kernel.reduce = parse_reduce(field(entry, "reduce"));
  kernel.world = integer_field(entry, "world", kMaxRanks);
  kOwnFields[op.kind()].read(entry, kernel);
  validate(kernel);
  const jit::Target target = jit::parse_target(field(entry, "arch"));
  static_cast<void>(kernel_spec(target, kernel));  // Refuses a tiling that the target lacks.
  return {target, kernel};
}

/// Whether `content` has this line outside a comment, under any version.
bool has_line(std::string_view content, std::string_view wanted) {
  wanted.remove_prefix(wanted.find(','));
  while (!content.empty()) {
    const std::string_view line = text::trim(text::take_line(content));
    if (line.ends_with(wanted) && line.find('{') < line.find_first_of("#/")) return true;
  }
  return false;
}

void append_line(const std::filesystem::path& path, std::string line) {
  std::error_code ignored;  // Opening the file says what is wrong.
  std::filesystem::create_directories(path.parent_path(), ignored);
  const UniqueFd file(::open(path.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) refuse_with_errno();

  // A terminal or a pipe has no past to read.
  const bool regular = S_ISREG(status.st_mode);
  // The lock only keeps duplicates out, so this goes on without it where the file system has no
  // locks, or its holder has been stopped.
  const auto attempt = [&] { return cache::try_lock(file.get()); };
  const bool locked = regular && cache::wait_for_lock(attempt, kLockTimeout) == cache::Lock::held;
  const std::string content = regular ? cache::read_up_to(file.get(), kMaxWarmListBytes, path) : "";
  if (has_line(content, line)) return;
  if (!content.empty() && !content.ends_with('\n')) line = '\n' + line;
  line += '\n';
  if (content.size() + line.size() > kMaxWarmListBytes) refuse(size_limit());

  const ssize_t written = ::write(file.get(), line.data(), line.size());
  if (written < 0) refuse_with_errno();
  if (static_cast<std::size_t>(written) == line.size()) return;
  // Half a line would make the whole list unreadable.
  const bool undone = locked && ::ftruncate(file.get(), static_cast<off_t>(content.size())) == 0;
  refuse(undone ? "no room for a line" : "no room for a line; the last one is incomplete");
}

}  // namespace

std::string format_warm_item(const WarmItem& item) {
  const auto& [target, kernel] = item;
  const Operation& op = operation(kernel.op);
  nlohmann::ordered_json line{{"version", kVersion}, {"arch", target.name()}, {"op", op.name}};
  if (!op.algorithms.empty()) line["algo"] = name(kernel.algorithm);
  if (has_dtype(kernel)) line["dtype"] = name(kernel.dtype);
  if (!op.reductions.empty()) line["reduce"] = name(kernel.reduce);
  if (&op == &kUsersKernel) line["constants"] = kernel.code->constants();
  kOwnFields[op.kind()].write(kernel, line);
  line["world"] = kernel.world;
  if (kernel.code) line[std::string(name(kernel.code->role))] = kernel.code->text;
  return line.dump();
}

void append_to_warm_list(const std::filesystem::path& file, const WarmItem& item) {
  try {
    append_line(file, format_warm_item(item));
  } catch (const std::runtime_error& error) {
    log(LogLevel::warning, fmt::format("cannot record a kernel in {} (JITCCL_RECORD): {}",
                                       file.string(), error.what()));
  }
}

std::vector<WarmItem> parse_warm_list(std::string_view content, std::string_view source) {
  if (content.size() > kMaxWarmListBytes) tuning::refuse_at(source, 1, size_limit());
  std::vector<WarmItem> items;
  tuning::parse_lines(text::read_utf8(content, source), source, kExample,
                      [&](const Node& entry) { items.push_back(to_item(entry)); });
  return items;
}

std::vector<WarmItem> read_warm_list(const std::filesystem::path& file) {
  return parse_warm_list(jit::read_file(file, kMaxWarmListBytes), file.string());
}

}  // namespace jitccl
