#include "tools/cli/trial.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "jit/text.hpp"
#include "runtime/ops/names.hpp"

namespace jitccl::cli {
namespace {

constexpr std::int64_t kMaxElements = std::int64_t{1} << 36;

using Shape = std::vector<std::size_t>;

Shape parse_shape(std::string_view text) {
  Shape shape;
  std::int64_t room = kMaxElements;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find_first_of("xX*", start), text.size());
    const std::int64_t extent = text::parse_integer(
        text.substr(start, end - start), "a dimension of a shape such as 128x8192", 0, room);
    room /= std::max<std::int64_t>(extent, 1);
    shape.push_back(extent);
    start = end + 1;
  }
  return shape;
}

harness::Buffers parse_buffers(std::string_view text) {
  if (text::fold(text) == "plain") return harness::Buffers::plain;
  if (text::fold(text) == "registered") return harness::Buffers::registered;
  usage_error(
      fmt::format("unknown buffers {}; valid values: plain, registered", text::quote(text)));
}

template <class T>
std::vector<T> or_else(const std::vector<T>& values, T usual) {
  return values.empty() ? std::vector{usual} : values;
}

/// Replaces each call by one for every value.
template <class T>
void vary(std::vector<harness::Call>& calls, T harness::Call::* field,
          const std::vector<T>& values) {
  if (values.empty()) return;
  std::vector<harness::Call> varied;
  for (const harness::Call& call : calls) {
    for (const T& value : values) varied.emplace_back(call).*field = value;
  }
  calls = std::move(varied);
}

std::vector<Algorithm> algorithms_of(const Selection& selection, const Operation& op) {
  if (selection.stages.empty()) return selection.algorithms;
  std::vector<Algorithm> algorithms;
  for (const Method& method : op.methods) {
    if (std::ranges::count(selection.stages, method.stages) != 0 &&
        std::ranges::count(or_else(selection.algorithms, method.algorithm), method.algorithm) !=
            0) {
      algorithms.push_back(method.algorithm);
    }
  }
  if (algorithms.empty()) usage_error("no algorithm of --algo has a stage count of --stages");
  return algorithms;
}

std::vector<std::size_t> counts_of(const Arguments& arguments, DType dtype,
                                   const std::vector<std::uint64_t>& usual_sizes) {
  std::vector<std::size_t> counts;
  for (const Shape& shape : arguments.list("--shape", parse_shape)) {
    counts.push_back(1);
    for (const std::size_t extent : shape) counts.back() *= extent;
  }
  const bool named = arguments.has("--bytes") || arguments.has("--shape");
  for (const std::uint64_t bytes : named ? arguments.sizes("--bytes") : usual_sizes) {
    if (bytes % size_of(dtype) != 0 || bytes / size_of(dtype) > kMaxElements) {
      usage_error(fmt::format("--bytes {} is not a whole number of {} elements, up to 2^36", bytes,
                              name(dtype)));
    }
    counts.push_back(bytes / size_of(dtype));
  }
  return counts;
}

}  // namespace

std::vector<Option> trial_options() {
  std::vector<Option> options = selector_options(Option::Kind::list);
  std::erase_if(options, [](const Option& option) { return option.name == "--arch"; });
  options.insert(
      options.end(),
      {{"--device", "auto (default), cuda or hip; :FAMILY picks other templates, as in cuda:sm80"},
       {"--shape", "One rank's input, such as 128x8192", Option::Kind::list},
       {"--bytes", "Size of one rank's input, such as 8K,64M", Option::Kind::list},
       {"--buffers", "plain, registered", Option::Kind::list},
       {"--transport", "auto (default), ipc or vmm"}});
  return options;
}

std::vector<Trial> read_trials(const Arguments& arguments, const Settings& settings,
                               const std::vector<std::uint64_t>& usual_sizes) {
  harness::allow_many_streams();
  const Selection selection = read_selection(arguments, &operation(Op::all_reduce));
  harness::Setup setup{.settings = settings};
  setup.settings.device =
      arguments.value("--device", [](std::string_view text) { return std::string(text); })
          .value_or(settings.device);
  setup.settings.transport =
      arguments.value("--transport", parse_transport).value_or(settings.transport);

  std::vector<harness::Call> calls;
  for (const Operation* op : selection.ops) {
    for (const DType dtype : or_else(selection.dtypes, DType::bf16)) {
      std::vector<harness::Call> some{{.op = op->id, .dtype = dtype}};
      vary(some, &harness::Call::reduce, selection.reductions);
      vary(some, &harness::Call::count, counts_of(arguments, dtype, usual_sizes));
      vary(some, &harness::Call::algorithm, algorithms_of(selection, *op));
      vary(some, &harness::Call::buffers, arguments.list("--buffers", parse_buffers));
      calls.insert(calls.end(), some.begin(), some.end());
    }
  }
  std::vector<Trial> trials;
  for (const int world : or_else(selection.worlds, 2)) {
    setup.world = world;
    trials.push_back({setup, calls});
  }
  return trials;
}

std::string describe_place(const harness::Rank& rank) {
  const Topology& topology = rank.engine.topology;
  std::string_view sharing;
  if (topology.placement == Placement::shared) {
    sharing = topology.contended ? ", ranks sharing a GPU" : ", ranks on partitions of one GPU";
  }
  return fmt::format("{}{}", rank.comm.device_name(), sharing);
}

}  // namespace jitccl::cli
