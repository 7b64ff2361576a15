target_sources(narrowbit PRIVATE src/cpu/isa.cpp src/cpu/parallel.cpp src/cpu/scalar.cpp)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(narrowbit PRIVATE OpenMP::OpenMP_CXX)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(narrowbit PRIVATE NARROWBIT_X86_KERNELS)
endif()
