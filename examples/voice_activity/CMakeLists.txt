# cmake -S . -B build -DMODEL=/path/to/the/saved/folder && cmake --build build
cmake_minimum_required(VERSION 3.13)
project(voice_activity LANGUAGES C)

set(MODEL "${CMAKE_CURRENT_SOURCE_DIR}/vad" CACHE PATH "The folder that rushlight saved")
add_subdirectory("${MODEL}" vad)

add_executable(detect main.c)
target_link_libraries(detect PRIVATE vad)
