cmake_minimum_required(VERSION 3.24)
project(billet-tests CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
add_subdirectory(../../src/billet/native native)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/programs)

add_executable(test-io test_io.cpp)
target_link_libraries(test-io PRIVATE billet-io)

add_executable(test-backend test_backend.cpp)
target_link_libraries(test-backend PRIVATE billet-core)

add_executable(test-card test_card.cpp)
target_link_libraries(test-card PRIVATE billet-core)
