# The library and its torch ops once more, as torch.ops.sfi_emulated.*, with the .cu files compiled
# as C++. This folder's include/ comes first, and replaces cuda/hw.h and cuda/launch.h.
set(source "${PROJECT_SOURCE_DIR}/csrc")
sfi_add_extension(_emulator sfi_emulated accesses.cpp broken.cpp counting.cpp machine.cpp module.cpp
                  ordering.cpp ${SFI_CUDA_SOURCES} ${SFI_API_SOURCES} ${SFI_CPU_OBJECTS})
set_source_files_properties(${SFI_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
target_include_directories(_emulator BEFORE PRIVATE include . "${source}/include")
target_include_directories(_emulator SYSTEM PRIVATE "${SFI_CUTLASS_INCLUDE}"
                                                    ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(_emulator PRIVATE SFI_EMULATED SFI_WITH_CUDA=1)
# Fibres switch stacks behind the back of any shadow stack.
target_compile_options(_emulator PRIVATE -O2 -fno-strict-aliasing -fcf-protection=none)
target_link_options(_emulator PRIVATE LINKER:-Bsymbolic)
set_target_properties(_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
