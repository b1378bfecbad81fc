#include "runtime/engine/kernel_table.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/deadline.hpp"
#include "runtime/base/log.hpp"
#include "runtime/tuning/warm_list.hpp"

namespace jitccl {
namespace {

const Kernel* find_in(const std::deque<Kernel>& kernels, const Specialization& wanted) {
  for (const Kernel& kernel : kernels) {
    if (kernel.specialization == wanted) return &kernel;
  }
  return nullptr;
}

}  // namespace

KernelTable::KernelTable(bootstrap::Group& group, Device& device, const Settings& settings,
                         Timeline* timeline)
    : group_(group), device_(device), record_(settings.record), timeline_(timeline) {
  jit::Config config = settings.jit;
  config.cuda_version = device.info().cuda_version;
  jit_ = std::make_shared<jit::Jit>(std::move(config));
}

const Kernel& KernelTable::get(const Specialization& specialization) {
  const Specialization wanted = canonical(specialization);
  if (const Kernel* found = find_in(kernels_, wanted)) return *found;
  validate(specialization);
  const jit::KernelSpec spec = spec_of(wanted);
  // Loading waits for running kernels. Once all ranks are here, those can all end; and none starts
  // another before the step below is over.
  agree_on(spec);
  if (defers_loads_) throw LoadDeferred();
  Kernel kernel;
  group_.together(
      "load " + spec.name, [&] { kernel = load(spec, wanted); },
      group_.timeout() + kCompileAllowance);
  return kernels_.emplace_back(std::move(kernel));
}

const Kernel* KernelTable::get_if_available(const Specialization& specialization) {
  const Specialization wanted = canonical(specialization);
  if (const Kernel* found = find_in(kernels_, wanted)) return found;
  const jit::KernelSpec spec = spec_of(wanted);
  agree_on(spec);
  Kernel kernel;
  const auto try_to_load = [&] {
    try {
      kernel = load(spec, wanted);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::cache_miss && error.code() != ErrorCode::not_found) throw;
      log(LogLevel::info, fmt::format("going on without {}: {}", spec.name, error.what()));
    }
    return bootstrap::encode(kernel.entry != nullptr);
  };
  const auto loaded =
      group_.gather("load " + spec.name, try_to_load, group_.timeout() + kCompileAllowance);
  if (!std::ranges::all_of(loaded, bootstrap::decode<bool>)) return nullptr;
  return &kernels_.emplace_back(std::move(kernel));
}

bool KernelTable::has(const Specialization& specialization) const {
  return find_in(kernels_, canonical(specialization)) != nullptr;
}

const Kernel& KernelTable::get_alone(const Specialization& specialization) {
  const Specialization wanted = canonical(specialization);
  for (const auto* kernels : {&own_kernels_, &kernels_}) {
    if (const Kernel* found = find_in(*kernels, wanted)) return *found;
  }
  validate(specialization);
  return own_kernels_.emplace_back(load(spec_of(wanted), wanted));
}

jit::KernelSpec KernelTable::spec_of(const Specialization& specialization) const {
  jit::KernelSpec spec = kernel_spec(device_.info().target, specialization);
  return timeline_ != nullptr ? jit::traced(std::move(spec)) : spec;
}

Kernel KernelTable::load(const jit::KernelSpec& spec, const Specialization& specialization) {
  std::vector<std::string> entry_points{spec.name, "jitccl_gate"};
  std::vector members{&Kernel::entry, &Kernel::gate};
  const auto add = [&](const std::string& name, Function Kernel::* member) {
    entry_points.push_back(name);
    members.push_back(member);
  };
  if (operation(specialization.op).signature.has_helpers) {
    add("jitccl_call_check", &Kernel::call_check);
    add("jitccl_poison", &Kernel::poison);
    add("jitccl_reduce_parts", &Kernel::reduce_parts);
    add("jitccl_copy_words", &Kernel::copy_words);
  }
  const Operation& op = operation(specialization.op);
  const AlgorithmRow method =
      op.has(specialization.algorithm) ? op.method(specialization.algorithm) : AlgorithmRow{};
  if (method.has_batch) add("jitccl_batch", &Kernel::batch);
  if (spec.companion)
    add(spec.companion->name, method.has_short_form ? &Kernel::short_form : &Kernel::compare);
  const auto started = Timeline::Clock::now();
  const jit::Binary binary = fetch(spec, specialization);
  const auto fetched = Timeline::Clock::now();
  Kernel kernel{.specialization = specialization,
                .id = cache::digest({spec.name}).low,
                .shared_bytes = spec.shared_bytes};
  const auto functions = device_.load(binary.image, entry_points);
  for (std::size_t k = 0; k < members.size(); ++k) kernel.*members[k] = functions[k];
  if (spec.shared_bytes != 0) device_.allow_shared_memory(kernel.entry.get(), spec.shared_bytes);
  if (timeline_ != nullptr)
    timeline_->note_kernel(operation(specialization.op), spec, binary.compiled, started, fetched);
  return kernel;
}

void KernelTable::load_link_kernels() {
  if (!link_kernels_.empty()) return;
  std::vector<Kernel> loaded;
  for (const AlgorithmRow& method : operation(Op::send_recv).algorithms) {
    const Specialization kernel = canonical({Op::send_recv, method.algorithm});
    loaded.push_back(load(spec_of(kernel), kernel));
  }
  link_kernels_ = std::move(loaded);
}

const Kernel& KernelTable::get_for_batches() {
  load_link_kernels();
  return *std::ranges::find_if(link_kernels_,
                               [](const Kernel& kernel) { return kernel.batch != nullptr; });
}

void KernelTable::prepare_links() {
  if (are_links_prepared_) return;
  group_.while_idle("load send_recv", [&] { load_link_kernels(); });
  receivers_ready_ = senders_ready_ = bootstrap::kEveryRank;
  are_links_prepared_ = true;
}

const Kernel& KernelTable::get_for_links(Algorithm algorithm, int to, int from) {
  if (to >= 0 && (receivers_ready_ & bootstrap::mask_of(to)) != 0) to = -1;
  if (from >= 0 && (senders_ready_ & bootstrap::mask_of(from)) != 0) from = -1;
  if (to >= 0 || from >= 0) load_with_link_peers(to, from);
  return *std::ranges::find(link_kernels_, algorithm,
                            [](const Kernel& kernel) { return kernel.specialization.algorithm; });
}

void KernelTable::load_with_link_peers(int to, int from) {
  // Every rank takes its links in the same order, so that no ring of ranks waits on itself.
  const int rank = group_.rank();
  std::vector<std::pair<int, int>> links;
  if (to >= 0) links.emplace_back(rank, to);
  if (from >= 0) links.emplace_back(from, rank);
  std::ranges::sort(links);
  const auto on_each_link = [&](std::string_view step, const std::function<void()>& work,
                                auto timeout) {
    for (const auto& [sender, receiver] : links) {
      try {
        group_.together(fmt::format("{} from rank {} to rank {}", step, sender, receiver), work,
                        timeout, bootstrap::mask_of(sender) | bootstrap::mask_of(receiver));
      } catch (const Error& error) {
        group_.fail(error);  // The rank at the far end of the other link cannot be kept in step.
      }
    }
  };
  on_each_link("first send", [] {}, group_.timeout());
  on_each_link(
      "load the kernels that send", [&] { load_link_kernels(); },
      group_.timeout() + kCompileAllowance);
  if (to >= 0) receivers_ready_ |= bootstrap::mask_of(to);
  if (from >= 0) senders_ready_ |= bootstrap::mask_of(from);
}

void KernelTable::agree_on(const jit::KernelSpec& spec) {
  const auto wishes =
      group_.gather("first use of a kernel", [&] { return bootstrap::Message{spec.name}; });
  for (int peer = 0; peer < group_.world(); ++peer) {
    if (wishes[peer].bytes == spec.name) continue;
    group_.fail({ErrorCode::mismatch,
                 fmt::format("{}: rank {} needs {}, but rank {} needs {}. Check that every rank "
                             "makes the same calls in the same order.",
                             spec.op, group_.name_of(group_.rank()), spec.name,
                             group_.name_of(peer), wishes[peer].bytes),
                 group_.name_of(peer)});
  }
}

jit::Binary KernelTable::fetch(const jit::KernelSpec& spec, const Specialization& specialization) {
  if (record_) append_to_warm_list(*record_, {spec.target, specialization});
  try {
    // On a thread of its own, as neither a compiler nor a file system can be interrupted.
    auto fetching = start_abandonable([jit = jit_, spec] { return jit->get(spec); });
    group_.await(fetching);
    jit::Binary binary = fetching.get();
    log(LogLevel::info, fmt::format("{} {} for {}", binary.compiled ? "compiled" : "found",
                                    spec.name, spec.target.name()));
    return binary;
  } catch (const jit::PassedOver&) {
    throw;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::cache_miss) throw;
    std::string command = warm_command(spec.target, specialization);
    if (spec.trace) command.insert(command.find(" --"), " --trace");
    throw Error(error.code(), fmt::format("{}\nFill the cache with: {}", error.what(), command));
  }
}

Counters KernelTable::counters() {
  const cache::Counters store = jit_->store().counters();
  return {jit_->compiles(), store.hits, store.damaged, store.failed_stores};
}

}  // namespace jitccl
