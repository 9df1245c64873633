# Builds the suite against an installed gpumem, which pkg-config finds.
cmake_minimum_required(VERSION 3.18)
project(gpumem_suite C)

set(CUDA_DIR "/usr/local/cuda" CACHE PATH "CUDA 13's include/ and lib/ or lib64/")
set(NCCL_DIR "" CACHE PATH "NCCL's include/ and lib/; without it, NCCL's cases are left out")
option(USE_GPU "Run on the machine's GPU instead of the simulator" OFF)

find_package(PkgConfig REQUIRED)
find_package(Python3 REQUIRED)
pkg_check_modules(GPUMEM REQUIRED gpumem)
pkg_get_variable(sim_dir gpumem simdir)

# Globbing makes CMake configure again when a file or a table changes.
file(GLOB_RECURSE suite_files CONFIGURE_DEPENDS *.c)
file(GLOB_RECURSE tables CONFIGURE_DEPENDS targets.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tables} targets.py)

execute_process(
  COMMAND ${Python3_EXECUTABLE} ${PROJECT_SOURCE_DIR}/targets.py
    --build-dir=${PROJECT_BINARY_DIR} --lib-dir=${GPUMEM_LIBDIR} --sim-dir=${sim_dir}
    --cuda-dir=${CUDA_DIR} --nccl-dir=${NCCL_DIR}
  OUTPUT_FILE ${PROJECT_BINARY_DIR}/targets.out
  RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "targets.py failed")
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_BUILD_RPATH $ORIGIN ${GPUMEM_LIBDIR} ${CUDA_DIR}/lib ${CUDA_DIR}/lib64)
if(NCCL_DIR)
  list(APPEND CMAKE_BUILD_RPATH ${NCCL_DIR}/lib)
endif()
set(library_path ${GPUMEM_LIBDIR})
if(NOT USE_GPU)
  set(library_path ${sim_dir}:${library_path})
endif()
if(DEFINED ENV{LD_LIBRARY_PATH})
  set(library_path ${library_path}:$ENV{LD_LIBRARY_PATH})
endif()

enable_testing()
file(STRINGS ${PROJECT_BINARY_DIR}/targets.out lines)
foreach(line IN LISTS lines)
  string(REPLACE "|" ";" fields "${line}")
  foreach(field kind name sources compile_flags link_flags dependencies)
    list(POP_FRONT fields value)
    string(REPLACE "\t" ";" ${field} "${value}")
  endforeach()

  if(kind STREQUAL "archive")
    add_library(${name} STATIC ${sources})
  elseif(kind STREQUAL "library")
    add_library(${name} SHARED ${sources})
  else()
    add_executable(${name} ${sources})
  endif()
  target_compile_options(${name} PRIVATE ${GPUMEM_CFLAGS} ${compile_flags})
  target_link_libraries(${name} PRIVATE ${link_flags})
  foreach(dependency IN LISTS dependencies)
    add_dependencies(${name} ${dependency})
    set_property(TARGET ${name} APPEND PROPERTY LINK_DEPENDS $<TARGET_FILE:${dependency}>)
  endforeach()
endforeach()

add_test(NAME c-suite COMMAND run-suite)
set_tests_properties(c-suite PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=${library_path})
