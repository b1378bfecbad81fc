#include "runtime/ops/warm_list.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <jitccl/error.hpp>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <string>
#include <system_error>

#include "cache/file_io.hpp"
#include "cache/unique_fd.hpp"
#include "jit/files.hpp"
#include "jit/text.hpp"
#include "runtime/gemm/tilings.hpp"
#include "runtime/log.hpp"
#include "runtime/ops/names.hpp"
#include "templates/abi.cuh"

namespace jitccl {
namespace {

constexpr int kVersion = 2;
constexpr std::chrono::seconds kLockTimeout{2};
constexpr int kVersionWithoutCode = 1;
// The JSON parser's memory grows with the depth, and its time with the square of the keys.
constexpr int kMaxDepth = 32;
constexpr std::size_t kMaxKeys = 64;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kExample =
    R"({"version":1,"arch":"sm90","op":"all_reduce","algo":"push","dtype":"bf16","reduce":"sum","world":8})";

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

[[noreturn]] void refuse_with_errno() { refuse(std::generic_category().message(errno)); }

void check_size(std::size_t bytes) {
  if (bytes > kMaxWarmListBytes) {
    refuse(fmt::format("a warm list holds at most {}", text::format_size(kMaxWarmListBytes)));
  }
}

[[noreturn]] void refuse_as_json() {
  refuse(fmt::format("not valid JSON; a line reads {}", kExample));
}

/// The JSON object that `rest` starts with, which need not end with a line. Only brackets and
/// quotes are read here.
std::string_view first_object(std::string_view rest) {
  if (!rest.starts_with('{')) refuse(fmt::format("expected a line such as {}", kExample));
  int depth = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < rest.size(); ++at) {
    const char c = rest[at];
    if (c == '\\') ++at;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    if ((c == '{' || c == '[') && ++depth > kMaxDepth) {
      refuse(fmt::format("values are nested more than {} deep", kMaxDepth));
    }
    if ((c == '}' || c == ']') && --depth == 0) return rest.substr(0, at + 1);
  }
  refuse_as_json();
}

/// Refuses a key that is given twice, of which the parser would silently keep one.
nlohmann::json parse_object(std::string_view object) {
  std::set<std::string> keys;
  const auto keep = [&](int depth, auto event, const nlohmann::json& parsed) {
    if (depth == 1 && event == nlohmann::json::parse_event_t::key) {
      if (!keys.insert(text::fold(parsed.get<std::string>())).second) {
        refuse(fmt::format("{:.80} is given twice", parsed.dump()));
      }
      if (keys.size() > kMaxKeys) refuse(fmt::format("a line has at most {} keys", kMaxKeys));
    }
    return depth <= 1;
  };
  try {
    return nlohmann::json::parse(object, keep);
  } catch (const nlohmann::json::exception&) {
    refuse_as_json();
  }
}

/// A field as text, so that 8, 8.0 and "8" read alike.
std::string field(const nlohmann::json& entry, std::string_view key) {
  for (const auto& [spelling, value] : entry.items()) {
    if (text::fold(spelling) != text::fold(key)) continue;
    if (value.is_string()) return value.get<std::string>();
    if (value.is_number()) return fmt::format("{}", value.get<double>());
    refuse(fmt::format(R"("{}" must be one word or number)", key));
  }
  refuse(fmt::format(R"("{}" is missing; a line reads {})", key, kExample));
}

int integer_field(const nlohmann::json& entry, std::string_view key, int most) {
  return static_cast<int>(text::parse_integer(field(entry, key), key, 1, most));
}

bool has_field(const nlohmann::json& entry, std::string_view key) {
  const auto& fields = entry.get_ref<const nlohmann::json::object_t&>();
  return std::ranges::any_of(fields, [&](const auto& one) { return text::fold(one.first) == key; });
}

custom::CodeRef code_field(const nlohmann::json& entry, custom::Role role) {
  return custom::make_code(role, field(entry, name(role)), {"recorded code"});
}

GemmForm gemm_fields(const nlohmann::json& entry) {
  GemmForm form{parse_layout(field(entry, "layout")), parse_dtype(field(entry, "output_dtype")),
                gemm::parse_tile(field(entry, "tile"))};
  form.tiling.stages = integer_field(entry, "stages", gemm::kMaxStages);
  form.tiling.cluster = integer_field(entry, "cluster", gemm::kMaxCluster);
  return form;
}

WarmItem to_item(const nlohmann::json& entry) {
  if (const int version = integer_field(entry, "version", INT_MAX); version > kVersion) {
    refuse(fmt::format("this jitccl reads version {} of the format, not {}; use a newer jitccl",
                       kVersion, version));
  }
  Specialization kernel;
  custom::CodeRef code;
  if (text::fold(field(entry, "op")) == kUsersOp) {
    code = code_field(entry, custom::Role::kernel);
    if (has_field(entry, "constants")) code = with_constants(code, field(entry, "constants"));
    if (code->has_dtype()) kernel.dtype = parse_dtype(field(entry, "dtype"));
  } else {
    const Operation& op = parse_operation(field(entry, "op"));
    kernel = {op.id, parse_algorithm(field(entry, "algo"))};
    if (!op.dtypes.empty()) kernel.dtype = parse_dtype(field(entry, "dtype"));
    if (!op.reductions.empty()) kernel.reduce = parse_reduce(field(entry, "reduce"));
    if (op.fusion != nullptr) kernel.gemm = gemm_fields(entry);
    if (has_field(entry, "epilogue")) code = code_field(entry, custom::Role::epilogue);
  }
  kernel.world = integer_field(entry, "world", kMaxRanks);
  validate(kernel, code);
  if (operation(kernel.op).fusion != nullptr && kernel.gemm.output != result_dtype(kernel)) {
    refuse(fmt::format(R"(the "output_dtype" of a GEMM of {} is {}, not {})", name(kernel.dtype),
                       name(result_dtype(kernel)), name(kernel.gemm.output)));
  }
  const jit::Target target = jit::parse_target(field(entry, "arch"));
  static_cast<void>(kernel_spec(target, kernel, code));  // Refuses a tiling that the target lacks.
  return {target, kernel, code};
}

/// Skips blanks, comments, and the byte order marks that concatenation leaves anywhere.
std::size_t next_entry(std::string_view content, std::size_t from) {
  while ((from = content.find_first_not_of(" \t\r\n", from)) != std::string_view::npos) {
    if (content[from] == '#' || content.substr(from).starts_with("//")) {
      from = content.find_first_of("\r\n", from);
    } else if (content.substr(from).starts_with(kByteOrderMark)) {
      from += kByteOrderMark.size();
    } else {
      break;
    }
  }
  return from;
}

bool has_line(const std::string& content, std::string_view wanted) {
  std::istringstream lines(content);
  for (std::string line; std::getline(lines, line);) {
    const std::size_t start = std::min(next_entry(line, 0), line.size());
    if (text::trim(std::string_view(line).substr(start)) == wanted) return true;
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
  check_size(content.size() + line.size());

  const ssize_t written = ::write(file.get(), line.data(), line.size());
  if (written < 0) refuse_with_errno();
  if (static_cast<std::size_t>(written) == line.size()) return;
  // Half a line would make the whole list unreadable.
  const bool undone = locked && ::ftruncate(file.get(), static_cast<off_t>(content.size())) == 0;
  refuse(undone ? "no room for a line" : "no room for a line; the last one is incomplete");
}

}  // namespace

std::string format_warm_item(const WarmItem& item) {
  const auto& [target, kernel, code] = item;
  nlohmann::ordered_json line{{"version", code ? kVersion : kVersionWithoutCode},
                              {"arch", target.name()}};
  if (is_users_kernel(code)) {
    line["op"] = kUsersOp;
    if (code->has_dtype()) line["dtype"] = name(kernel.dtype);
    line["constants"] = code->constants();
  } else {
    const Operation& op = operation(kernel.op);
    line["op"] = op.name;
    line["algo"] = name(kernel.algorithm);
    if (!op.dtypes.empty()) line["dtype"] = name(kernel.dtype);
    if (!op.reductions.empty()) line["reduce"] = name(kernel.reduce);
    if (op.fusion != nullptr) {
      line["output_dtype"] = name(result_dtype(kernel));
      line["layout"] = name(kernel.gemm.layout);
      line["tile"] = gemm::tile_name(kernel.gemm.tiling);
      line["stages"] = kernel.gemm.tiling.stages;
      line["cluster"] = kernel.gemm.tiling.cluster;
    }
  }
  line["world"] = kernel.world;
  if (code) line[std::string(name(code->role))] = code->text;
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
  if (content.size() <= kMaxWarmListBytes && content.find('\0') != std::string_view::npos) {
    refuse(fmt::format("{}: not UTF-8 text; if it is UTF-16, save it as UTF-8", source));
  }
  std::vector<WarmItem> items;
  std::size_t start = 0;
  try {
    check_size(content.size());
    while ((start = next_entry(content, start)) != std::string_view::npos) {
      const std::string_view object = first_object(content.substr(start));
      items.push_back(to_item(parse_object(object)));
      start += object.size();
    }
  } catch (const Error& error) {
    const auto line = 1 + std::ranges::count(content.substr(0, start), '\n');
    refuse(fmt::format("{}:{}: {}", source, line, error.what()));
  }
  return items;
}

std::vector<WarmItem> read_warm_list(const std::filesystem::path& file) {
  return parse_warm_list(jit::read_file(file, kMaxWarmListBytes), file.string());
}

}  // namespace jitccl
