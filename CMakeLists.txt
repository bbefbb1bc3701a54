cmake_minimum_required(VERSION 3.24)
project(sfi LANGUAGES CXX)

option(SFI_TORCH_EXTENSION "Build the Python extension sfi_cuda._C" OFF)
option(SFI_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${SFI_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>")

# The kernel library: no torch, no Python.
add_library(sfi STATIC csrc/api/api.cpp csrc/api/validate.cpp)
target_include_directories(sfi PUBLIC csrc/include PRIVATE csrc)
include(cmake/CpuKernels.cmake)

if(SFI_TORCH_EXTENSION)
  include(cmake/TorchExtension.cmake)
endif()
