# models/MODEL.json -> generated headers -> the physics at each vector width -> a library per id.

file(GLOB generator CONFIGURE_DEPENDS generator/*.py)

# -O3 takes twice as long on the generated code and gains nothing. GCC does better if it leaves
# the operations in the order in which they were generated.
set(widths baseline)
set(baseline_flags -O1)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  set(in_order -fno-tree-ter -fno-schedule-insns2 -fno-var-tracking)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  list(APPEND widths avx2 avx512)
  set(avx2_flags -O2 -mavx2)
  set(avx512_flags -O2 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

add_library(mujoco_picture OBJECT picture.c)
target_include_directories(mujoco_picture PUBLIC . ..)
target_link_libraries(mujoco_picture PUBLIC flags)

function(add_model model)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/${model})
  add_custom_command(
    OUTPUT ${generated}/model.h ${generated}/kernels.h
    COMMAND Python::Interpreter -B -m generator models/${model}.json ${generated}
    DEPENDS models/${model}.json ${generator}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  add_custom_target(${model}_headers DEPENDS ${generated}/model.h ${generated}/kernels.h)
  add_library(${model}_physics INTERFACE)
  target_include_directories(${model}_physics INTERFACE ${generated})
  foreach(width ${widths})
    add_library(${model}_${width} STATIC physics/simulate.c)
    add_dependencies(${model}_${width} ${model}_headers)
    target_include_directories(${model}_${width} PRIVATE ${generated})
    target_compile_definitions(${model}_${width} PRIVATE SIMULATE=simulate_${width})
    target_compile_options(${model}_${width} PRIVATE ${${width}_flags} ${in_order})
    target_link_libraries(${model}_${width} PRIVATE flags)
    target_link_libraries(${model}_physics INTERFACE ${model}_${width})
  endforeach()
endfunction()

function(add_task id task model)
  if(NOT TARGET ${model}_physics)
    add_model(${model})
  endif()
  string(REGEX MATCH "[0-9]+$" version ${id})
  add_library(${id} MODULE tasks/${task}.c)
  set_target_properties(${id} PROPERTIES PREFIX "")
  target_compile_definitions(${id} PRIVATE NAME="${id}" VERSION=${version})
  # Every task has the same functions, and few need all their parameters.
  set_source_files_properties(tasks/${task}.c PROPERTIES COMPILE_OPTIONS -Wno-unused-parameter)
  target_compile_options(${id} PRIVATE -O2)
  target_link_libraries(${id} PRIVATE ${model}_physics mujoco_picture runtime)
  install(TARGETS ${id} LIBRARY DESTINATION envserver/_native/envs/mujoco)
endfunction()

# The slowest to compile come first.
add_task(Humanoid-v4 humanoid humanoid)
add_task(Humanoid-v5 humanoid humanoid)
add_task(HumanoidStandup-v5 humanoid_standup humanoidstandup)
add_task(Ant-v4 ant ant)
add_task(Ant-v5 ant ant)
add_task(HalfCheetah-v4 half_cheetah half_cheetah)
add_task(HalfCheetah-v5 half_cheetah half_cheetah)
add_task(Hopper-v4 hopper hopper)
add_task(Hopper-v5 hopper hopper)
add_task(Walker2d-v4 walker2d walker2d)
add_task(Walker2d-v5 walker2d walker2d_v5)
add_task(Swimmer-v5 swimmer swimmer)
add_task(Reacher-v5 reacher reacher)
add_task(InvertedPendulum-v5 inverted_pendulum inverted_pendulum)
add_task(InvertedDoublePendulum-v5 inverted_double_pendulum inverted_double_pendulum)

install(FILES models/README.md DESTINATION envserver/_native/envs/mujoco RENAME NOTICE.md)
