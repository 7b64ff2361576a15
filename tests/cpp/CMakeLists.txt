find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(narrowbit_tests ${test_sources}
  support/attention.cpp support/four_bit.cpp support/reference.cpp support/tensor.cpp)
target_include_directories(narrowbit_tests PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(narrowbit_tests PRIVATE narrowbit::narrowbit GTest::gtest_main)
# More optimisation costs more time in compiling than it saves in running.
target_compile_options(narrowbit_tests PRIVATE $<IF:$<CONFIG:Debug>,-Og,-O1>)
if(OpenMP_CXX_FOUND)
  target_link_libraries(narrowbit_tests PRIVATE OpenMP::OpenMP_CXX)
endif()
# CI runs these at the lowest priority, where the default of 5 s can pass before they are listed.
gtest_discover_tests(narrowbit_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 600 NO_PRETTY_VALUES)

if(CMAKE_NM AND CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_test(NAME Build.WideKernelsExportNoCode
    COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:narrowbit>
            -P ${CMAKE_CURRENT_SOURCE_DIR}/check_wide_symbols.cmake)
endif()
