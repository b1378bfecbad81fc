#include "runtime/base/options.hpp"

#include "runtime/base/log.hpp"

namespace jitccl {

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

}  // namespace jitccl
