cmake_minimum_required(VERSION 3.25)
project(narrowbit VERSION 0.1.0 LANGUAGES CXX)

set(NARROWBIT_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for when nvcc is found")
set(NARROWBIT_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")
option(NARROWBIT_PYTHON "Build the Python module in place of the C++ package" OFF)
option(NARROWBIT_TESTS "Build the C++ tests" OFF)
option(NARROWBIT_BENCHMARKS "Build the sweeps that time kernel plans on a GPU" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/FindNvcc.cmake)

# Contraction would give different bits on different instruction sets.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>")
if(NARROWBIT_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${NARROWBIT_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${NARROWBIT_SANITIZE})
endif()

add_library(narrowbit STATIC)
add_library(narrowbit::narrowbit ALIAS narrowbit)
target_compile_features(narrowbit PUBLIC cxx_std_20)
target_compile_definitions(narrowbit PRIVATE NARROWBIT_VERSION="${PROJECT_VERSION}")
target_include_directories(narrowbit
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${PROJECT_SOURCE_DIR}/src)

include(src/ops/sources.cmake)
include(src/cpu/sources.cmake)
include(src/cuda/sources.cmake)

if(NARROWBIT_PYTHON)
  add_subdirectory(bindings)
else()
  include(cmake/Install.cmake)
endif()
if(NARROWBIT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(NARROWBIT_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
