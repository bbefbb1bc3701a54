# The libraries that engines link, and what `cmake --install` puts beside them.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(sfi SHARED ${SFI_OBJECTS})
add_library(sfi_static STATIC ${SFI_OBJECTS})
foreach(target sfi sfi_static)
  add_library(sfi::${target} ALIAS ${target})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME sfi LINKER_LANGUAGE CXX)
  target_include_directories(${target} INTERFACE
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>"
    "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
endforeach()

# The version script also hides the standard library's templates and the CUDA runtime.
set_target_properties(sfi PROPERTIES SOVERSION 2 LINK_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/sfi.map")
target_link_options(sfi PRIVATE
  "$<$<PLATFORM_ID:Linux>:LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/sfi.map,-z,defs>")

# A C program's link brings no C++ runtime.
set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
target_link_libraries(sfi_static INTERFACE ${runtime})
if(SFI_WITH_CUDA) # a static runtime loads on a machine without a driver
  target_link_libraries(sfi PRIVATE CUDA::cudart_static)
  target_link_libraries(sfi_static INTERFACE CUDA::cudart_static)
  list(APPEND runtime cudart_static dl rt pthread)
endif()
list(TRANSFORM runtime PREPEND -l)
list(JOIN runtime " " SFI_STATIC_LIBRARIES)
if(SFI_WITH_CUDA)
  string(PREPEND SFI_STATIC_LIBRARIES "-L${CUDAToolkit_LIBRARY_DIR} ")
endif()

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/sfi")
file(RELATIVE_PATH SFI_LIB_TO_INCLUDE "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/sfi.pc.in sfi.pc @ONLY)
configure_file(cmake/sfi-config.cmake.in sfi-config.cmake @ONLY)
write_basic_package_version_file(sfi-config-version.cmake COMPATIBILITY AnyNewerVersion)
foreach(target sfi sfi_static)
  install(TARGETS ${target} EXPORT ${target}-targets)
  install(EXPORT ${target}-targets NAMESPACE sfi:: DESTINATION "${package}")
endforeach()
install(DIRECTORY csrc/include/sfi TYPE INCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/sfi-config.cmake"
              "${PROJECT_BINARY_DIR}/sfi-config-version.cmake" DESTINATION "${package}")
install(FILES "${PROJECT_BINARY_DIR}/sfi.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
