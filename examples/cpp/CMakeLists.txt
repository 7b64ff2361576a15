cmake_minimum_required(VERSION 3.25)
project(narrowbit_example LANGUAGES CXX)

find_package(narrowbit REQUIRED)

add_executable(linear_layer linear_layer.cpp)
target_link_libraries(linear_layer PRIVATE narrowbit::narrowbit)
