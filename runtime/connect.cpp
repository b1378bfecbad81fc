#include "runtime/connect.hpp"

#include "runtime/cluster/assembly.hpp"
#include "runtime/device/backend.hpp"
#include "runtime/engine.hpp"
#include "runtime/log.hpp"

namespace jitccl {
namespace {

/// How long a rank with a bad setting waits to tell the others, before it reports it.
constexpr std::chrono::milliseconds kTimeToTell{30'000};

/// Enough for a rank whose own are bad to find its peers.
Settings settings_to_meet(const Options& options) {
  Settings settings = survey_environment().settings;
  settings.node = options.node.value_or(settings.node);
  if (options.timeout && options.timeout->count() > 0) settings.timeout = *options.timeout;
  settings.timeout = std::min(settings.timeout, kTimeToTell);
  return settings;
}

/// `who` is a Membership, or a rank, a world size and an all-gather.
template <class... Who>
Communicator connect(const Wishes& wishes, const Who&... who) {
  std::optional<Error> refusal = wishes.refusal;
  Settings settings;
  try {
    if (!refusal) settings = settings_for(wishes.options);
  } catch (const Error& error) {
    refusal = error;
  }
  if (refusal) settings = settings_to_meet(wishes.options);
  const auto open = [&](int local_rank) {
    if (refusal) throw Error(*refusal);
    const BackendChoice choice = choose_backend(settings.device, settings);
    return choice.backend->open({choice.family, wishes.options.device_index, local_rank,
                                 wishes.current_device, wishes.is_from_python});
  };
  try {
    return EngineAccess::wrap(cluster::assemble(who..., settings, {open}));
  } catch (const Error&) {
    if (refusal) throw Error(*refusal);
    throw;
  }
}

}  // namespace

Settings settings_for(const Options& options) {
  Settings settings = read_settings();
  settings.device = options.device.value_or(settings.device);
  settings.transport = options.transport.value_or(settings.transport);
  settings.workspace_bytes = options.workspace_bytes.value_or(settings.workspace_bytes);
  settings.timeout = options.timeout.value_or(settings.timeout);
  settings.max_blocks = options.max_blocks.value_or(settings.max_blocks);
  settings.node = options.node.value_or(settings.node);
  settings.trace = options.trace;
  if (options.tuning_file) settings.tuning = parse_tuning_file(*options.tuning_file, "tuning_file");
  check_settings(settings);
  log_to_stderr_unless_handled(settings.log_level);
  return settings;
}

Communicator connect_from_env(const Wishes& wishes) {
  return connect(wishes, bootstrap::from_launcher(environment_variable));
}

Communicator connect_from_all_gather(int rank, int world, const Communicator::AllGather& all_gather,
                                     const Wishes& wishes) {
  return connect(wishes, rank, world, all_gather);
}

Communicator connect_to_group(std::string_view group, int rank, int world, const Wishes& wishes) {
  return connect(wishes, bootstrap::Membership{std::string(group), rank, world, rank});
}

}  // namespace jitccl
