# sfi_cuda._C. setup.py passes TORCH_ROOT, the folder of the torch package, and pybind11_DIR.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

function(sfi_add_extension target ops_namespace)
  set(binding "${PROJECT_SOURCE_DIR}/csrc/torch")
  pybind11_add_module(${target} NO_EXTRAS "${binding}/ops.cpp" "${binding}/layer.cpp" ${ARGN})
  if(SFI_WITH_CUDA)
    target_sources(${target} PRIVATE "${binding}/gated.cpp")
  endif()
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/csrc")
  # torch has a copy of pybind11, which in 2.11 refuses the stable ABI. Ours must come first.
  target_include_directories(${target} SYSTEM PRIVATE ${pybind11_INCLUDE_DIRS} "${TORCH_ROOT}/include")
  # Only what the stable ABI had in torch 2.11, so that one build loads in every later release.
  target_compile_definitions(${target} PRIVATE TORCH_TARGET_VERSION=0x020B000000000000ULL
                                               SFI_OPS_NAMESPACE=${ops_namespace})
  target_link_libraries(${target} PRIVATE "${TORCH_CPU_LIBRARY}" ${CMAKE_DL_LIBS})
  # Our copy of the CUDA runtime must neither stand in for torch's nor be replaced by it.
  target_link_options(${target} PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")
  # torch is imported first and brings its own libraries: no path of the build may stay behind.
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON)
endfunction()

sfi_add_extension(_C sfi_cuda csrc/torch/module.cpp csrc/torch/linear.cpp csrc/torch/prefill.cpp
                  csrc/torch/tape.cpp)
target_link_libraries(_C PRIVATE sfi_static)
