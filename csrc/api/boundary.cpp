// Which tokens end a sentence.
#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "api/sentence_terminals.h"
#include "sfi/sfi.h"

namespace {

bool strip(std::string_view& text, std::initializer_list<std::string_view> endings) {
  for (const std::string_view end : endings) {
    if (text.size() >= end.size() && text.substr(text.size() - end.size()) == end) {
      return text.remove_suffix(end.size()), true;
    }
  }
  return false;
}

// It is 0 if the text does not end in a whole character of UTF-8.
char32_t last_character(std::string_view text) {
  char32_t code = 0;
  for (size_t size = 1; size <= std::min<size_t>(text.size(), 4); ++size) {
    const auto byte = static_cast<unsigned char>(text[text.size() - size]);
    if (size == 1 && byte < 0x80) return byte;
    if (byte >> 6 == 2) {
      code |= (byte & 63u) << 6 * (size - 1);
      continue;
    }
    constexpr char32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};  // Less would take fewer bytes.
    code |= (byte & 0x7fu >> size) << 6 * (size - 1);
    return byte >> (7 - size) == (2 << size) - 2 && code >= kLeast[size] ? code : 0;
  }
  return 0;
}

}  // namespace

int sfi_is_boundary(const char* utf8, size_t bytes) {
  if (!utf8) return 0;
  std::string_view text(utf8, bytes);
  if (text.find('\n') != text.npos) return 1;
  while (strip(text, {"\"", "'", "”", "’", "»", ")", "]", "}", "）", "」", "』", "*"}) ||
         strip(text, {" ", "\t", "\r", "\f", "\v", "\u00a0", "\u3000"})) {
  }
  const char32_t last = last_character(text);
  for (const auto& [low, high] : sfi::kSentenceTerminals) {
    if (last >= low && last <= high) return 1;
  }
  return last == ';';
}
