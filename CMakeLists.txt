cmake_minimum_required(VERSION 3.18)
project(envserver C CXX)

option(ENVSERVER_WERROR "Treat warnings as errors" OFF)
option(ENVSERVER_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "envserver needs Linux: it is built on futexes and POSIX shared memory.")
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

# No contraction into fused multiply-adds: every vector width must give the same bits.
add_library(flags INTERFACE)
target_include_directories(flags INTERFACE native/include)
target_compile_options(flags INTERFACE -ffp-contract=off -fno-math-errno -fno-trapping-math
                       -Wall -Wextra $<$<BOOL:${ENVSERVER_WERROR}>:-Werror>)
target_link_libraries(flags INTERFACE m)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  target_compile_options(flags INTERFACE -mprefer-vector-width=512)
endif()
if(ENVSERVER_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(flags INTERFACE ${sanitizers} -g -O1)
  target_link_options(flags INTERFACE ${sanitizers})
endif()

file(GLOB runtime_sources CONFIGURE_DEPENDS native/runtime/*.c native/runtime/*/*.c)
add_library(runtime STATIC ${runtime_sources})
target_include_directories(runtime PUBLIC native/runtime)
target_link_libraries(runtime PUBLIC flags)

# native/binding/NAME.cpp becomes the module envserver._native.NAME.
file(GLOB binding_sources CONFIGURE_DEPENDS native/binding/*.cpp)
foreach(source ${binding_sources})
  get_filename_component(name ${source} NAME_WE)
  nanobind_add_module(${name} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN envserver ${source})
  target_link_libraries(${name} PRIVATE runtime Python::NumPy)
  install(TARGETS ${name} LIBRARY DESTINATION envserver/_native)
endforeach()

# Each of the small built-in envs is a library named after the `.name` that it exports.
file(GLOB env_sources CONFIGURE_DEPENDS native/envs/classic/*.c native/envs/games/*.c)
foreach(source ${env_sources})
  file(READ ${source} text)
  string(REGEX MATCH "ES_EXPORT\\([ \n]*\\.name = \"([^\"]+)\"" _ "${text}")
  add_library(${CMAKE_MATCH_1} MODULE ${source})
  set_target_properties(${CMAKE_MATCH_1} PROPERTIES PREFIX "")
  target_include_directories(${CMAKE_MATCH_1} PRIVATE native/envs)
  target_link_libraries(${CMAKE_MATCH_1} PRIVATE flags)
  install(TARGETS ${CMAKE_MATCH_1} LIBRARY DESTINATION envserver/_native/envs)
endforeach()

file(GLOB atari_sources CONFIGURE_DEPENDS native/envs/atari/*.c)
add_library(atari MODULE ${atari_sources} native/runtime/width.c)
set_target_properties(atari PROPERTIES PREFIX "")
target_include_directories(atari PRIVATE native/runtime)
target_link_libraries(atari PRIVATE flags)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  # Keep the interpreter's handlers apart, each with a jump of its own, and its state in registers.
  set(threaded -fno-gcse -fno-crossjumping -fno-tree-tail-merge -fno-tree-vectorize -fira-region=one)
  set_source_files_properties(native/envs/atari/threaded.c PROPERTIES COMPILE_OPTIONS
                              "${threaded};$<$<NOT:$<BOOL:${ENVSERVER_SANITIZE}>>:-O2>")
  target_compile_options(atari PRIVATE -fno-var-tracking-assignments)
endif()
if(ENVSERVER_SANITIZE)
  # Instrumenting every inlined copy of the handlers would take minutes.
  target_compile_definitions(atari PRIVATE always_inline=unused flatten=unused)
endif()
install(TARGETS atari LIBRARY DESTINATION envserver/_native/envs/atari)

add_subdirectory(native/envs/mujoco)

install(DIRECTORY native/include DESTINATION envserver/_native)
install(DIRECTORY native/pufferlib DESTINATION envserver/_native OPTIONAL)
