#include "jit/elf.hpp"

#include <algorithm>

namespace jitccl::jit {
namespace {

constexpr std::uint64_t kMaxTable = 1 << 20;  // Of notes, or of dynamic entries.
constexpr std::uint64_t kMaxName = 256;

template <class T>
std::vector<T> records(std::string_view bytes) {
  std::vector<T> result(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(result.data()), result.size() * sizeof(T));
  return result;
}

std::uint64_t padded(std::uint64_t size) { return (size + 3) / 4 * 4; }

}  // namespace

Elf::Elf(Reader read) : read_(std::move(read)) {
  const std::string start = read_(0, sizeof header_);
  if (start.size() < sizeof header_ || !start.starts_with(ELFMAG)) return;
  if (start[EI_CLASS] != ELFCLASS64) return;
  header_ = records<Elf64_Ehdr>(start).front();
  segments_ = records<Elf64_Phdr>(read_(header_.e_phoff, header_.e_phnum * sizeof(Elf64_Phdr)));
  const auto cut_short = [&](const Elf64_Phdr& segment) {
    return segment.p_filesz > 0 && read_(segment.p_offset + segment.p_filesz - 1, 1).empty();
  };
  if (std::ranges::any_of(segments_, cut_short)) segments_.clear();
}

std::string Elf::note(std::string_view owner, std::uint32_t type) const {
  for (const Elf64_Phdr& segment : segments_) {
    if (segment.p_type != PT_NOTE) continue;
    const std::string notes = read_(segment.p_offset, std::min(segment.p_filesz, kMaxTable));
    for (std::uint64_t at = 0; at + sizeof(Elf64_Nhdr) <= notes.size();) {
      const auto head = records<Elf64_Nhdr>(notes.substr(at, sizeof(Elf64_Nhdr))).front();
      const std::uint64_t name = at + sizeof head;
      const std::uint64_t content = name + padded(head.n_namesz);
      if (content > notes.size()) break;
      if (head.n_type == type && head.n_namesz == owner.size() + 1 &&
          notes.compare(name, owner.size(), owner) == 0) {
        return notes.substr(content, head.n_descsz);
      }
      at = content + padded(head.n_descsz);
    }
  }
  return {};
}

std::vector<std::string> Elf::needed() const {
  const auto dynamic = std::ranges::find(segments_, PT_DYNAMIC, &Elf64_Phdr::p_type);
  if (dynamic == segments_.end()) return {};
  const auto entries =
      records<Elf64_Dyn>(read_(dynamic->p_offset, std::min(dynamic->p_filesz, kMaxTable)));
  const auto strings = std::ranges::find(entries, DT_STRTAB, &Elf64_Dyn::d_tag);
  if (strings == entries.end()) return {};
  const std::uint64_t address = strings->d_un.d_ptr;
  const auto holder = std::ranges::find_if(segments_, [&](const Elf64_Phdr& segment) {
    return segment.p_type == PT_LOAD && address - segment.p_vaddr < segment.p_filesz;
  });
  if (holder == segments_.end()) return {};

  std::vector<std::string> names;
  for (const Elf64_Dyn& entry : entries) {
    if (entry.d_tag != DT_NEEDED) continue;
    const std::string text =
        read_(address - holder->p_vaddr + holder->p_offset + entry.d_un.d_val, kMaxName);
    names.push_back(text.substr(0, text.find('\0')));
  }
  return names;
}

}  // namespace jitccl::jit
