#pragma once

// The tuning file, for the commands that ask the dispatcher without running ranks.

#include "runtime/tuning/profile.hpp"
#include "tools/cli/command.hpp"

namespace jitccl::cli {

/// The file that --tuning-file names, else the one that the library would read. Prints its
/// warnings.
tuning::Tuning read_tuning(const Arguments& arguments, const Settings& settings);
Option tuning_file_option();

/// Gives `topology` the rules for the device that --gpu names, else for the local one of its
/// family. With neither, any device's will do, as long as there is only one to choose.
void apply_tuning(Topology& topology, const Arguments& arguments, const Settings& settings);
Option gpu_option();

}  // namespace jitccl::cli
