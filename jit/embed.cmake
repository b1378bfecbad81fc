# Writes OUTPUT, a source file that defines embedded_templates() from the files under ROOT that the
# file LIST names. Run with cmake -P.
file(READ "${LIST}" names)
set(entries "")
foreach(name IN LISTS names)
  file(READ "${ROOT}/${name}" hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND entries "      {\"${name}\", \"${escaped}\"s},\n")
endforeach()
file(WRITE "${OUTPUT}" "// Generated from templates/ by jit/embed.cmake.
#include \"jit/templates.hpp\"

const jitccl::jit::Templates& jitccl::jit::embedded_templates() {
  using namespace std::string_literals;
  static const Templates templates{
${entries}  };
  return templates;
}
")
