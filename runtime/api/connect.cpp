#include "runtime/api/connect.hpp"

#include "runtime/base/log.hpp"
#include "runtime/device/backend.hpp"
#include "runtime/engine/engine.hpp"
#include "runtime/multinode/assembly.hpp"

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
    return EngineAccess::wrap(multinode::assemble(who..., settings, {open}));
  } catch (const Error&) {
    if (refusal) throw Error(*refusal);
    throw;
  }
}

}  // namespace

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
