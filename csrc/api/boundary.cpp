// Which tokens end a sentence.
#include <initializer_list>
#include <string_view>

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

}  // namespace

int sfi_is_boundary(const char* utf8, size_t bytes) {
  if (!utf8) return 0;
  std::string_view text(utf8, bytes);
  if (text.find('\n') != text.npos) return 1;
  while (strip(text, {"\"", "'", "”", "’", "»", ")", "]", "}", "）", "」", "』", "*"}) ||
         strip(text, {" ", "\t", "\r", "\f", "\v", "\u00a0", "\u3000"})) {
  }
  return strip(text, {".", "?", "!", ";", "。", "？", "！"});
}
