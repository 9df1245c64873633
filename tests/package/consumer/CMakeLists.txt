cmake_minimum_required(VERSION 3.18)
project(consumer C)

find_package(gpumem ${WANTED_VERSION} REQUIRED)
file(WRITE ${PROJECT_BINARY_DIR}/simdir "${gpumem_SIM_DIR}")

add_executable(shared demo.c)
target_link_libraries(shared PRIVATE gpumem::gpumem ${CMAKE_DL_LIBS})
add_executable(static demo.c)
target_link_libraries(static PRIVATE gpumem::static)
