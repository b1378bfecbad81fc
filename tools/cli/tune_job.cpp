#include "tools/cli/tune_job.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "jit/text.hpp"
#include "runtime/base/names.hpp"
#include "runtime/device/backend.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/problem.hpp"
#include "runtime/tuning/file.hpp"
#include "tools/cli/gemm_selection.hpp"
#include "tools/harness/stopwatch.hpp"

namespace jitccl::cli {
namespace {

constexpr std::size_t kMostTunedBytes = 16384 * kMiB;
/// What a candidate that hangs costs. Processes keep the usual deadline, as they start apart.
constexpr std::chrono::seconds kThreadsTimeout{5};

template <class T>
std::vector<T> sorted_set(std::vector<T> values) {
  std::ranges::sort(values);
  values.erase(std::ranges::unique(values).begin(), values.end());
  return values;
}

/// Those of --shape that have so many sides: 2 for tokens x hidden, and 3 for a GEMM's product.
std::vector<Extents> shapes_with(std::size_t sides, const Arguments& arguments) {
  std::vector<Extents> shapes = arguments.list("--shape", [](std::string_view word) -> Extents {
    if (text::parse_extents(word, "a side of a shape", 0, kMaxElements).size() == 2) {
      return parse_shape(word);
    }
    const GemmShape product = parse_gemm_shape(word);
    return {product.m, product.n, product.k};
  });
  std::erase_if(shapes, [&](const Extents& shape) { return shape.size() != sides; });
  return shapes;
}

bool names_sizes(const Arguments& arguments) {
  return arguments.has("--bytes") || !shapes_with(2, arguments).empty();
}

std::size_t tunable(std::size_t bytes, std::string_view given) {
  if (bytes >= harness::kLeastTunedBytes && bytes <= kMostTunedBytes) return bytes;
  usage_error(fmt::format("{} is not from {} to {}", text::quote(given),
                          text::format_size(harness::kLeastTunedBytes),
                          text::format_size(kMostTunedBytes)));
}

std::vector<std::size_t> sizes_of(const Arguments& arguments, DType dtype) {
  std::vector<std::size_t> sizes = arguments.list("--bytes", [](std::string_view word) {
    return tunable(text::parse_size(word, "--bytes"), word);
  });
  for (const Extents& shape : shapes_with(2, arguments)) {
    sizes.push_back(tunable(bytes_of(shape, dtype), fmt::format("{}x{}", shape[0], shape[1])));
  }
  if (!sizes.empty()) return sorted_set(sizes);
  // Choices change little once a message is far larger than the grid.
  for (std::size_t bytes = 4 * kKiB; bytes <= 64 * kMiB; bytes *= bytes < 4 * kMiB ? 2 : 4) {
    sizes.push_back(bytes);
  }
  return sizes;
}

std::vector<BufferKind> named_buffer_kinds(const Arguments& arguments) {
  if (!arguments.has("--buffers")) return {BufferKind::plain, BufferKind::registered};
  return sorted_set(arguments.list("--buffers", tuning::parse_buffer_kind));
}

std::vector<BufferKind> buffer_kinds_of(const Operation& op, const Arguments& arguments) {
  std::vector<BufferKind> kinds = named_buffer_kinds(arguments);
  std::erase_if(kinds, [&](BufferKind kind) { return !harness::can_have(op.id, kind); });
  return kinds;
}

std::string_view obstacle_to_collective(const Operation& op, const Arguments& arguments) {
  if (op.algorithms.size() < 2) return "has one form, so there is nothing to tune";
  if (buffer_kinds_of(op, arguments).empty()) return "has no rules for these --buffers";
  if (arguments.has("--shape") && !names_sizes(arguments)) {
    return "takes --bytes, or a --shape of tokens x hidden";
  }
  return {};
}

std::string_view obstacle_to_gemm(const Operation& /*op*/, const Arguments& arguments) {
  return shapes_with(3, arguments).empty() ? "needs --shape MxNxK" : "";
}

void add_collective(const Operation& op, const Arguments& arguments, TuneJob& job) {
  for (const BufferKind kind : buffer_kinds_of(op, arguments)) job.series.push_back({&op, kind});
}

/// Adds a series for each N and K of --shape.
void add_gemm(const Operation& op, const Arguments& arguments, TuneJob& job) {
  const std::size_t first = job.series.size();
  for (const Extents& sides : shapes_with(3, arguments)) {
    const GemmShape shape{sides[0], sides[1], sides[2]};
    if (shape.m == 0) usage_error("--shape needs at least one row");
    const Product product{shape.n, shape.k, gemm::is_fp8(job.dtype)};
    const auto own = std::span(job.series).subspan(first);
    const auto found = std::ranges::find(own, product, &harness::Series::product);
    harness::Series& series = found != own.end() ? *found : job.series.emplace_back(&op);
    series.product = product;
    series.rows.push_back(shape.m);
    series.rows = sorted_set(series.rows);
  }
}

struct Tuner {
  std::string_view (*obstacle)(const Operation& op, const Arguments& arguments);
  void (*add_series)(const Operation& op, const Arguments& arguments, TuneJob& job);
};
constexpr ByKind<Tuner> kTuners{Tuner{obstacle_to_collective, add_collective},
                                Tuner{obstacle_to_gemm, add_gemm}};

/// Says why an operation cannot be tuned as asked. It is empty if it can.
std::string_view obstacle_to(const Operation& op, const Arguments& arguments, const TuneJob& job) {
  const auto& named = job.space.algorithms;
  const auto is_wanted = [&](const AlgorithmRow& method) {
    return named.empty() || std::ranges::count(named, method.algorithm) != 0;
  };
  if (const auto own = kTuners[op.kind()].obstacle(op, arguments); !own.empty()) return own;
  if (std::ranges::none_of(op.algorithms, is_wanted)) return "has no such --algo";
  if (std::ranges::count(op.dtypes, job.dtype) == 0) return "does not take this --dtype";
  return {};
}

void choose_operations(const Arguments& arguments, const Selection& selection, TuneJob& job) {
  // A mistake in it is an error even if no operation comes to read it.
  static_cast<void>(named_buffer_kinds(arguments));
  for (const Operation* op : operations()) {
    const bool is_named = std::ranges::count(selection.ops, op) != 0;
    if (!is_named && !selection.ops.empty()) continue;
    const std::string_view obstacle = obstacle_to(*op, arguments, job);
    if (obstacle.empty()) {
      kTuners[op->kind()].add_series(*op, arguments, job);
    } else if (is_named) {
      usage_error(fmt::format("{} {}", op->name, obstacle));
    }
  }
  if (job.series.empty()) usage_error("no operation matches all of --dtype, --algo and --buffers");
}

void check_shapes(const TuneJob& job) {
  for (const harness::Series& series : job.series) {
    for (const std::size_t rows : series.rows) {
      for (const int world : job.worlds) {
        static_cast<void>(gemm::Problem(*series.op, {rows, series.product.n, series.product.k},
                                        job.dtype, {}, world));
      }
    }
  }
}

std::optional<std::filesystem::path> output_of(const Arguments& arguments,
                                               const Settings& settings) {
  if (arguments.has("--dry-run")) return std::nullopt;
  const auto named = arguments.value(
      "--output", [](std::string_view word) { return parse_tuning_file(word, "--output"); });
  auto path = named.value_or(settings.tuning).path;
  if (!path) {
    usage_error(
        "there is no tuning file to write, as it is switched off or HOME is not set; name "
        "one with --output, or pass --dry-run");
  }
  return path;
}

/// Sharing one GPU, 2, 4 and 8 ranks; on several, as many of those as fit, and all GPUs.
std::vector<int> usual_worlds(int devices) {
  const int most = devices == 1 ? kMaxRanks : std::min(devices, kMaxRanks);
  return {2, std::min(4, most), most};
}

std::optional<bootstrap::Membership> launched_as(const std::vector<int>& worlds) {
  if (!bootstrap::has_launcher(environment_variable)) return std::nullopt;
  bootstrap::Membership membership = bootstrap::from_launcher(environment_variable);
  // A lone task, such as a shell under srun, runs its ranks as threads.
  if (membership.world == 1) return std::nullopt;
  if (std::ranges::count(worlds, membership.world) != std::ssize(worlds)) {
    usage_error(fmt::format("the launcher started {} ranks, so --world cannot name another number",
                            membership.world));
  }
  membership.group += "/tune";
  return membership;
}

}  // namespace

std::vector<Option> tune_options() {
  using enum Option::Kind;
  std::vector<Option> options = selector_options(list);
  std::erase_if(options, [](const Option& option) {
    return option.name != "--op" && option.name != "--world" && option.name != "--algo";
  });
  options.insert(
      options.end(),
      {{"--dtype", "The element type to time with (default bf16); the rules serve all"},
       {"--bytes", "Sizes of one rank's input, such as 8K,64M (default: 4K to 64M)", list},
       {"--shape", "Tokens x hidden, such as 128x7168; of GEMMs, products such as 4096x6144x12288",
        list},
       {"--buffers", "plain, registered, registered-in-place (default: the first two)", list},
       {"--threads", "Threads a block to try, such as 96,256,512", list},
       {"--blocks", "Bounds on the number of blocks to try, such as 16,32", list},
       {"--device", "auto (default), cuda or hip; :FAMILY picks other templates, as in cuda:sm80"},
       {"--transport", "auto (default), ipc or vmm"},
       {"--output", "The file to merge the results into (default: the one that jitccl reads)"},
       {"--dry-run", "Time and report, but write no file", flag}});
  return options;
}

TuneJob read_tune_job(const Arguments& arguments, const Settings& settings) {
  const Selection selection = read_selection(arguments);
  const DType dtype = selection.dtypes.empty() ? DType::bf16 : selection.dtypes.front();
  TuneJob job{.settings = settings,
              .membership = launched_as(selection.worlds),
              .sizes = sizes_of(arguments, dtype),
              .open_ended = !names_sizes(arguments),
              .dtype = dtype,
              .space = {selection.algorithms, arguments.integers("--threads", 1, kMaxThreads),
                        arguments.integers("--blocks", 1, kMaxBlocks)},
              .output = output_of(arguments, settings)};
  if (std::ranges::count(selection.algorithms, Algorithm::automatic) != 0)
    job.space.algorithms = {};
  for (const Extents& shape : shapes_with(2, arguments))
    job.hidden[bytes_of(shape, dtype)] = shape[1];
  choose_operations(arguments, selection, job);
  job.settings.tuning = {};  // What it finds is measured against the built-in rules.
  if (!job.membership && settings.timeout == Settings().timeout) {
    job.settings.timeout = kThreadsTimeout;
  }
  job.settings.device =
      arguments.value("--device", [](std::string_view word) { return std::string(word); })
          .value_or(settings.device);
  job.settings.transport =
      arguments.value("--transport", parse_transport).value_or(settings.transport);

  harness::allow_many_streams();
  const BackendChoice choice = choose_backend(job.settings.device, job.settings);
  job.device = choice.backend->open(
      {.family = choice.family, .local_rank = job.membership ? job.membership->local_rank : 0});
  const jit::Target& target = job.device->info().target;
  for (const int threads : job.space.threads) tuning::check_threads(threads, target.family);
  if (target.is_simulated) {
    throw Error(ErrorCode::unsupported, "the simulator has no timing; tune needs a GPU");
  }
  job.worlds = sorted_set(selection.worlds.empty() ? usual_worlds(choice.backend->device_count())
                                                   : selection.worlds);
  if (job.membership) job.worlds = {job.membership->world};
  check_shapes(job);
  if (job.output) tuning::check_updatable(*job.output);
  return job;
}

}  // namespace jitccl::cli
