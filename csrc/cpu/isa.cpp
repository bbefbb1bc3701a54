#include "cpu/isa.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string>

#include "common/error.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace sfi::cpu {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_bf16_kernels,
    neon_bf16_kernels;

namespace {

struct Available {
  const Kernels* list[4];
  int32_t count = 0;

  Available() {
#if defined(__x86_64__)
    // These also check that the operating system saves the wide registers.
    unsigned other, features = 0;  // Older clang cannot ask for F16C by name.
    __get_cpuid(1, &other, &other, &features, &other);
    const bool avx2 =
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && features & bit_F16C;
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512bf16")) list[count++] = &avx512_bf16_kernels;
    if (avx512) list[count++] = &avx512_kernels;
    if (avx2) list[count++] = &avx2_kernels;
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP2) & HWCAP2_BF16) list[count++] = &neon_bf16_kernels;
#endif
    list[count++] = &portable_kernels;
  }
};

const Available& available() {
  static const Available sets;
  return sets;
}

const Kernels& find(const char* name, const char* source) {
  std::string names;
  for (int32_t i = 0; i < available().count; ++i) {
    const Kernels& set = *available().list[i];
    if (std::strcmp(set.name, name) == 0) return set;
    names.append(i ? ", " : "").append(set.name);
  }
  fail(SFI_UNSUPPORTED, source, " is '", name, "', but this machine has only: ", names);
}

std::atomic<const Kernels*> chosen{nullptr};

}  // namespace

const Kernels& kernels() {
  if (const Kernels* set = chosen.load()) return *set;
  static const Kernels& initial = []() -> const Kernels& {
    const char* name = std::getenv("SFI_CPU_ISA");
    return name && *name ? find(name, "SFI_CPU_ISA") : *available().list[0];
  }();
  return initial;
}

const char* available_isa(int32_t index) {
  return index >= 0 && index < available().count ? available().list[index]->name : nullptr;
}

void set_isa(const char* name) { chosen = &find(name, "the instruction set"); }

}  // namespace sfi::cpu
