# The CUDA back end, if SFI_CUDA asks for it or nvcc is there. Sets SFI_WITH_CUDA.
find_program(nvcc nvcc HINTS "$ENV{CUDA_HOME}/bin" PATHS /usr/local/cuda/bin NO_CACHE)
set(SFI_WITH_CUDA OFF)
if(SFI_CUDA AND (NOT SFI_CUDA STREQUAL "AUTO" OR nvcc OR DEFINED ENV{CUDACXX}))
  set(SFI_WITH_CUDA ON)
endif()
target_compile_definitions(sfi_api PRIVATE SFI_WITH_CUDA=$<BOOL:${SFI_WITH_CUDA}>)
if(NOT SFI_WITH_CUDA)
  message(NOTICE "sfi: building for the CPU only (SFI_CUDA=${SFI_CUDA}; AUTO needs nvcc)")
  return()
endif()

if(nvcc AND NOT DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "nvcc")
endif()
set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(architectures "$ENV{CUDAARCHS}")
endif()
# Only for CMake's test of the compiler. It would cache CUDAARCHS for all later builds.
set(CMAKE_CUDA_ARCHITECTURES 80)
unset(ENV{CUDAARCHS})
enable_language(CUDA)
find_package(CUDAToolkit 12.0 REQUIRED)
if(NOT architectures)
  # Machine code for each chip, and PTX for the others: sm_110 could not use that of sm_120.
  set(architectures 80-real 90a-real 90-virtual)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    set(architectures 80-real 90a-real 100 120-real)
  endif()
endif()

find_path(SFI_CUTLASS_INCLUDE cute/config.hpp HINTS "${CUTLASS_DIR}" "$ENV{CUTLASS_DIR}"
          PATH_SUFFIXES include NO_CACHE)
if(NOT SFI_CUTLASS_INCLUDE)
  message(FATAL_ERROR "The CUDA kernels need CUTLASS's headers: `pip install --no-deps "
                      "nvidia-cutlass`, or set CUTLASS_DIR. SFI_CUDA=OFF builds without them.")
endif()

file(GLOB_RECURSE SFI_CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu)
add_library(sfi_cuda OBJECT ${SFI_CUDA_SOURCES})
target_include_directories(sfi_cuda PRIVATE csrc csrc/include)
target_include_directories(sfi_cuda SYSTEM PRIVATE "${SFI_CUTLASS_INCLUDE}")
target_compile_options(sfi_cuda PRIVATE -lineinfo -Xptxas=--warn-on-spills
                                        -Xfatbin=-compress-all -Xcompiler=-Wall,-Wextra)
set_target_properties(sfi_cuda PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17
                                          CUDA_VISIBILITY_PRESET hidden)
list(APPEND SFI_OBJECTS $<TARGET_OBJECTS:sfi_cuda>)
