# The native tests. run.sh configures this project once for each mode.
cmake_minimum_required(VERSION 3.25)
project(jax_blocked_native_tests LANGUAGES CXX)

option(JAX_BLOCKED_FUZZ "Build the libFuzzer target in place of the tests" OFF)
option(JAX_BLOCKED_EMULATE "Emulate all that x86 has beyond AVX2" OFF)
set(JAX_BLOCKED_SUITE_FLAGS "" CACHE STRING "Extra flags for the suites and their oracles")
set(JAX_BLOCKED_PLANNER_FLAGS "" CACHE STRING "Extra flags for all of core but the kernels")
set(JAX_BLOCKED_WERROR ON)
set(CMAKE_CXX_STANDARD 17)
add_subdirectory(../../cpp core)
target_compile_options(core PRIVATE ${JAX_BLOCKED_PLANNER_FLAGS})

if(JAX_BLOCKED_EMULATE)
  foreach(target core kernels_avx2 kernels_avx512)
    target_include_directories(${target} BEFORE PRIVATE emulated)
  endforeach()
  target_compile_options(kernels_avx512 PRIVATE -mno-avx512f -mavx2 -mf16c -include avx512.h)
  target_compile_options(kernels_baseline PRIVATE -O0) # Quicker to build, and not the subject.
endif()

if(JAX_BLOCKED_FUZZ)
  add_executable(fuzz fuzz.cc)
  target_link_libraries(fuzz PRIVATE core)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
  return()
endif()

file(GLOB suite_sources CONFIGURE_DEPENDS *_test.cc)
add_library(suites STATIC ${suite_sources})
target_link_libraries(suites PRIVATE options)
target_compile_definitions(suites PRIVATE CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/corpus.txt")
target_compile_options(suites PRIVATE ${JAX_BLOCKED_SUITE_FLAGS})

add_executable(native_tests main.cc)
# With core first, the linker keeps its instrumented copies of inline functions.
target_link_libraries(native_tests PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,core,suites>")
# The forms of operator new, which corpus_test.cc makes fail.
target_link_options(native_tests PRIVATE
                    LINKER:--wrap=_Znwm,--wrap=_Znam,--wrap=_ZnwmSt11align_val_t)
