# The CPU back end. One source is compiled for each instruction set, and csrc/cpu/isa.cpp picks.
file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
add_library(sfi_cpu OBJECT ${sources})
target_include_directories(sfi_cpu PRIVATE csrc csrc/include)
set(SFI_CPU_OBJECTS $<TARGET_OBJECTS:sfi_cpu>)

function(sfi_add_isa name lanes)
  add_library(sfi_${name} OBJECT csrc/cpu/simd/kernels.cpp)
  target_include_directories(sfi_${name} PRIVATE csrc csrc/include)
  target_compile_definitions(sfi_${name} PRIVATE SFI_ISA_NAME="${name}"
                                                 SFI_ISA_TABLE=${name}_kernels SFI_LANES=${lanes})
  target_compile_options(sfi_${name} PRIVATE -ffp-contract=fast -fno-math-errno
                                             -fno-strict-aliasing ${ARGN})
  set(SFI_CPU_OBJECTS ${SFI_CPU_OBJECTS} $<TARGET_OBJECTS:sfi_${name}> PARENT_SCOPE)
endfunction()

sfi_add_isa(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  sfi_add_isa(avx2 8 ${avx2})
  sfi_add_isa(avx512 16 ${avx512})
  sfi_add_isa(avx512_bf16 16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64) # The portable kernels use plain NEON there.
  sfi_add_isa(neon_bf16 4 -march=armv8.2-a+bf16)
endif()
