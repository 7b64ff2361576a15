find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

# dlpack.h comes with the apache-tvm-ffi wheel, which is needed for nothing else.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0], end='')"
  OUTPUT_VARIABLE tvm_ffi_dir ERROR_QUIET)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${tvm_ffi_dir}/include REQUIRED NO_CACHE)

Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI
  arguments.cpp attention.cpp fused.cpp module.cpp operations.cpp runtime.cpp)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(_native SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(_native PRIVATE narrowbit)
set_target_properties(_native PROPERTIES CXX_VISIBILITY_PRESET hidden)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Keeps the static CUDA runtime apart from the one that PyTorch loads.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _native LIBRARY DESTINATION narrowbit)
