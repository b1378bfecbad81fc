#include "tests/templates/listing.hpp"

#include <initializer_list>
#include <utility>

#include "jit/text.hpp"

namespace jitccl::test {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

template <class Value>
using Table = std::initializer_list<std::pair<std::string_view, Value>>;

/// The value of the first row whose word is in `text`.
template <class Value>
Value look_up(std::string_view text, Table<Value> table, Value otherwise) {
  for (const auto& [word, value] : table) {
    if (text.find(word) != kNowhere) return value;
  }
  return otherwise;
}

std::string_view before(std::string_view text, std::string_view mark) {
  return text::trim(text.substr(0, text.find(mark)));
}
std::string_view after(std::string_view text, std::string_view mark) {
  const std::size_t at = text.find(mark);
  return at == kNowhere ? "" : text::trim(text.substr(at + mark.size()));
}
/// The opcode between two marks, so that a table can match its start, its end or a part.
std::string marked_opcode(std::string_view text) {
  return '^' + std::string(before(text, " ")) + '.';
}

struct Line {
  Instruction instruction;
  std::string target;  ///< The label that it may branch to.
  bool falls_through = true;
};

struct Function {
  std::vector<Line> lines;
  std::map<std::string, std::size_t> labels;
};
using Functions = std::map<std::string, Function>;

Line read_sass(std::string_view text) {
  const bool predicated = text.starts_with('@');
  if (predicated) text = after(text, " ");
  const std::string opcode = marked_opcode(text);
  Line line{{.text = std::string(text)}};
  Instruction& it = line.instruction;
  using enum Kind;
  it.kind = look_up(opcode,
                    {{"^LDG.", load},
                     {"^LD.", load},
                     {"^STG.", store},
                     {"^ST.", store},
                     {"^ATOMG.", atomic},
                     {"^ATOM.", atomic},
                     {"^RED.", atomic},
                     {"^REDG.", atomic},
                     {"^MEMBAR.", release},
                     {"^CCTL.IVALL.", invalidate},
                     {"^BAR.", barrier},
                     {"^LDL.", stack},
                     {"^STL.", stack}},
                    other);
  if (it.has(" R1, R1,")) it.kind = stack;  // Moves the stack pointer.
  // The first level is the only cache that is not coherent, so its invalidation has no scope.
  it.scope = look_up(opcode,
                     {{".SYS.", Scope::system},
                      {".IVALL.", Scope::system},
                      {".STRONG.", Scope::device_or_less},
                      {"^MEMBAR.", Scope::device_or_less}},
                     Scope::none);
  it.bytes = look_up(opcode, {{".128.", 16}, {".64.", 8}, {"16.", 2}, {"8.", 1}}, 4);
  const std::string_view address = before(text.substr(text.rfind('[') + 1), "]");
  it.base = before(address, "+");
  it.offset = after(address, "+");

  if (opcode.starts_with("^BRA.")) line.target = before(after(text, "`("), ")");
  const bool leaves = look_up(opcode, {{"^BRA.", true}, {"^EXIT.", true}, {"^RET.", true}}, false);
  line.falls_through = !leaves || predicated || it.has(",");
  return line;
}

Line read_amd(std::string_view text) {
  const std::string opcode = marked_opcode(text);
  Line line{{.text = std::string(text)}};
  Instruction& it = line.instruction;
  using enum Kind;
  it.kind = look_up(opcode,
                    {{"^s_barrier.", barrier},
                     {"^s_barrier_signal.", barrier},
                     {"^s_", other},
                     {"^ds_", other},
                     {"^scratch_", stack},
                     {"_load_", load},
                     {"_store_", store},
                     {"_atomic_", atomic},
                     {"^buffer_wbl2.", release},
                     {"^global_wb.", release},
                     {"_inv.", invalidate}},
                    other);
  it.scope = look_up(text,
                     {{" sc0 sc1", Scope::system},
                      {"SCOPE_SYS", Scope::system},
                      {" sc0", Scope::device_or_less},
                      {" sc1", Scope::device_or_less},
                      {"SCOPE_", Scope::device_or_less}},
                     Scope::none);
  it.bytes = look_up(opcode,
                     {{"x4.", 16},
                      {"128.", 16},
                      {"x3.", 12},
                      {"96.", 12},
                      {"x2.", 8},
                      {"64.", 8},
                      {"byte", 1},
                      {"8.", 1},
                      {"short", 2},
                      {"16.", 2}},
                     4);
  // A global store names its address first; the other accesses name their data first.
  const std::string_view operands = before(after(text, " "), " offset:");
  it.base = it.has("global_store") || it.has("flat_store")
                ? std::string(before(operands, ",")).append(after(after(operands, ","), ","))
                : std::string(after(operands, ","));
  it.offset = after(text, " offset:");
  line.falls_through = opcode != "^s_branch." && opcode != "^s_endpgm.";
  return line;
}

// kernel:
// .L_x_1:
//         /*0070*/  @P0 BRA `(.L_x_1) ;
// $kernel$routine:
Functions read_sass_listing(std::string_view rest) {
  Functions functions;
  Function* current = nullptr;
  std::string routine;
  while (!rest.empty()) {
    const std::string_view row = text::trim(text::take_line(rest));
    if (row.ends_with(':')) {
      const std::string label(before(row, ":"));
      if (label.starts_with('$')) {
        routine = label;
      } else if (!label.starts_with('.')) {
        current = &functions[label];
        routine.clear();
      }
      if (current != nullptr) current->labels[label] = current->lines.size();
    } else if (current != nullptr && row.starts_with("/*")) {
      current->lines.push_back(read_sass(before(after(row, "*/"), ";")));
      current->lines.back().instruction.routine = routine;
    }
  }
  return functions;
}

// 0000000000001b00 <kernel>:
//     s_branch 21  // 000000001BB0: BF820015 <kernel+0x108>
Functions read_amd_listing(std::string_view rest) {
  const auto hex = [](std::string_view digits) {
    return digits.empty() ? 0 : std::stoull(std::string(digits), nullptr, 16);
  };
  Functions functions;
  Function* current = nullptr;
  std::size_t start = 0;
  while (!rest.empty()) {
    const std::string_view row = text::take_line(rest);
    const std::string_view comment = after(row, "// ");
    if (row.ends_with(">:")) {
      current = &functions[std::string(before(after(row, "<"), ">"))];
      start = hex(row);
    } else if (current != nullptr && !comment.empty()) {
      current->labels[std::to_string(hex(comment) - start)] = current->lines.size();
      Line& line = current->lines.emplace_back(read_amd(before(row, "// ")));
      if (line.instruction.has("branch")) line.target = std::to_string(hex(after(comment, "+")));
    }
  }
  return functions;
}

}  // namespace

std::map<std::string, Code> parse_listing(std::string_view listing, jit::Vendor vendor) {
  std::map<std::string, Code> kernels;
  for (auto& [name, function] :
       vendor == jit::Vendor::nvidia ? read_sass_listing(listing) : read_amd_listing(listing)) {
    Code& code = kernels[name];
    for (auto& [instruction, target, falls_through] : function.lines) {
      const std::size_t following = code.size() + 1;
      if (falls_through && following < function.lines.size()) instruction.next = {following};
      if (!target.empty()) instruction.next.push_back(function.labels.at(target));
      code.push_back(std::move(instruction));
    }
  }
  return kernels;
}

std::vector<const Instruction*> reachable(const Code& code, std::size_t from, const Test& stop) {
  std::vector<const Instruction*> found;
  std::vector<bool> seen(code.size());
  std::vector<std::size_t> open = code[from].next;
  while (!open.empty()) {
    const std::size_t at = open.back();
    open.pop_back();
    if (seen.at(at) || stop(code[at])) continue;
    seen[at] = true;
    found.push_back(&code[at]);
    open.insert(open.end(), code[at].next.begin(), code[at].next.end());
  }
  return found;
}

}  // namespace jitccl::test
