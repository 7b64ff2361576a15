# Fails if an object compiled for AVX defines a function that other objects can link to. The linker
# keeps one copy of an inline function, and if it kept that one, older processors would crash.
execute_process(COMMAND ${NM} --print-file-name --defined-only --extern-only ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)

foreach(object avx2 avx512)
  if(NOT symbols MATCHES ":${object}\\.cpp\\.o:")
    message(FATAL_ERROR "${LIBRARY} has no symbols from ${object}.cpp")
  endif()
  string(REGEX MATCHALL ":${object}\\.cpp\\.o:[0-9a-f]+ [TW] [^\n]+" functions "${symbols}")
  list(FILTER functions EXCLUDE REGEX "__clang_call_terminate")  # only calls the C++ runtime
  if(functions)
    list(JOIN functions "\n" functions)
    message(FATAL_ERROR "Code for ${object} is visible to the rest of the library:\n${functions}")
  endif()
endforeach()
