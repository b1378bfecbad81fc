#pragma once

// What the kernel tells of this host's processes. One that has ended, or that may not be examined,
// gives empty answers and no error.

#include <sys/types.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace jitccl::bootstrap {

/// Environment variables by name. An empty value means the same as none.
using Variables = std::map<std::string, std::string>;

std::string value_of(const Variables& variables, const std::string& name);

/// The process that connected or made the socket's other end; 0 if it is in another PID namespace.
pid_t peer_process(int socket);

/// This user's processes in this network namespace. None if /proc is that of another PID namespace,
/// as its numbers would then mean other processes.
std::vector<pid_t> neighbours();
/// The process, its parent, and so on.
std::vector<pid_t> lineage(pid_t process);
/// The lineage of this process, whichever PID namespace /proc shows.
std::vector<pid_t> own_lineage();

/// The variables that it was started with. What it has set since cannot be seen.
Variables initial_variables(pid_t process);
/// Its executable, and the script or module if that is a Python.
std::string program_of(pid_t process);

/// Shows `text` to other processes until this one ends or sets another. It takes one descriptor.
void set_label(std::string_view text);
std::string label_of(pid_t process);

}  // namespace jitccl::bootstrap
