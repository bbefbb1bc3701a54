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
extern const LinearKernels portable_integer, avx2_integer, avx2_vnni_integer, avx512_integer,
    avx512_vnni_integer;

namespace {

struct Available {
  Isa list[6];  // the fastest first
  int32_t count = 0;

  Available() {
#if defined(__x86_64__)
    // These also check that the operating system saves the wide registers.
    unsigned other, features = 0;  // Older clang cannot ask for F16C or AVX-VNNI by name.
    __get_cpuid(1, &other, &other, &features, &other);
    const bool avx2 =
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && features & bit_F16C;
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    if (vnni && __builtin_cpu_supports("avx512bf16"))
      list[count++] = {"avx512_bf16", &avx512_bf16_kernels, &avx512_vnni_integer};
    if (vnni) list[count++] = {"avx512_vnni", &avx512_kernels, &avx512_vnni_integer};
    if (avx512) list[count++] = {"avx512", &avx512_kernels, &avx512_integer};
#if defined(SFI_HAS_AVX2_VNNI)
    features = 0, __get_cpuid_count(7, 1, &features, &other, &other, &other);
    if (avx2 && features & bit_AVXVNNI)
      list[count++] = {"avx2_vnni", &avx2_kernels, &avx2_vnni_integer};
#endif
    if (avx2) list[count++] = {"avx2", &avx2_kernels, &avx2_integer};
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP2) & HWCAP2_BF16)
      list[count++] = {"neon_bf16", &neon_bf16_kernels, &portable_integer};
#endif
    list[count++] = {"portable", &portable_kernels, &portable_integer};
  }
};

const Available& available() {
  static const Available sets;
  return sets;
}

const Isa& find(const char* name, const char* source) {
  std::string names;
  for (int32_t i = 0; i < available().count; ++i) {
    const Isa& set = available().list[i];
    if (std::strcmp(set.name, name) == 0) return set;
    names.append(i ? ", " : "").append(set.name);
  }
  fail(SFI_UNSUPPORTED, source, " is '", name, "', but this machine has only: ", names);
}

std::atomic<const Isa*> chosen{nullptr};

}  // namespace

const Isa& isa() {
  if (const Isa* set = chosen.load()) return *set;
  static const Isa& initial = []() -> const Isa& {
    const char* name = std::getenv("SFI_CPU_ISA");
    return name && *name ? find(name, "SFI_CPU_ISA") : available().list[0];
  }();
  return initial;
}

const char* available_isa(int32_t index) {
  return index >= 0 && index < available().count ? available().list[index].name : nullptr;
}

void set_isa(const char* name) { chosen = &find(name, "the instruction set"); }

}  // namespace sfi::cpu
