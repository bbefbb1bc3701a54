// Something for each piece of the address space that has been used.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>

namespace emulator {

// One zeroed `Entry` for each `Bytes` bytes.
template <class Entry, uintptr_t Bytes>
class PageMap {
 public:
  Entry& operator[](uintptr_t address) {
    if (!find(address)) last_ = &pages_[number_];
    return *find(address);
  }

  // Null if nothing near the address has an entry.
  Entry* find(uintptr_t address) {
    if (const uintptr_t number = address / Bytes / kEntries; number != number_) {
      const auto page = pages_.find(number_ = number);
      last_ = page == pages_.end() ? nullptr : &page->second;
    }
    return last_ ? &(*last_)[address / Bytes % kEntries] : nullptr;
  }

  void clear() { pages_.clear(), last_ = nullptr; }

 private:
  static constexpr uintptr_t kEntries = 256;
  using Page = std::array<Entry, kEntries>;

  std::unordered_map<uintptr_t, Page> pages_;
  uintptr_t number_ = 0;
  Page* last_ = nullptr;
};

}  // namespace emulator
