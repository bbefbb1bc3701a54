# sfi_cuda._C. setup.py passes TORCH_ROOT, the folder of the torch package, and pybind11_DIR.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

pybind11_add_module(_C NO_EXTRAS csrc/torch/module.cpp csrc/torch/ops.cpp)
target_include_directories(_C PRIVATE csrc)
target_include_directories(_C SYSTEM PRIVATE "${TORCH_ROOT}/include")
# Only what the stable ABI had in torch 2.11, so that one build loads in every later release.
target_compile_definitions(_C PRIVATE TORCH_TARGET_VERSION=0x020B000000000000ULL)
target_link_libraries(_C PRIVATE sfi "${TORCH_CPU_LIBRARY}")
# torch is imported first and brings its own libraries: no path of the build may stay behind.
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
