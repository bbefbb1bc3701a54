cmake_minimum_required(VERSION 3.24)
project(sfi_example LANGUAGES C)

find_package(sfi 0.1 REQUIRED)
add_executable(decode decode.c)
target_link_libraries(decode PRIVATE sfi::sfi m)
