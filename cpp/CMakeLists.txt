# The library `core`: everything but the adapter to XLA and the Python module. The native tests
# build it alone, with CMake 3.25.
option(JAX_BLOCKED_WERROR "Treat warnings as errors" OFF)
option(JAX_BLOCKED_UNITY "Compile the planners as two large files, which is quicker" ON)

add_library(options INTERFACE)
target_compile_features(options INTERFACE cxx_std_17)
target_compile_options(options INTERFACE -Wall -Wextra -Wno-psabi
                                         $<$<BOOL:${JAX_BLOCKED_WERROR}>:-Werror>)
target_include_directories(options INTERFACE .)

file(GLOB kernel_sources CONFIGURE_DEPENDS move/kernels/*.cc nn/kernels/*.cc)
# These unroll by hand. Further cloning of their loops would only take time.
if(CMAKE_BUILD_TYPE STREQUAL Release)
  file(GLOB move_kernels move/kernels/*.cc)
  set_source_files_properties(${move_kernels} PROPERTIES COMPILE_OPTIONS -O2)
endif()
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${kernel_sources})
list(FILTER sources EXCLUDE REGEX "/ffi/(xla|module)\\.cc$")

add_library(core STATIC ${sources})
list(LENGTH sources count)
math(EXPR batch "(${count} + 1) / 2")
set_target_properties(core PROPERTIES UNITY_BUILD ${JAX_BLOCKED_UNITY} UNITY_BUILD_BATCH_SIZE ${batch})
find_package(Threads REQUIRED)
target_link_libraries(core PUBLIC options Threads::Threads)

# Compiles every kernel into the namespace jb::<isa>. Only tests compile the files together, since
# that changes what is inlined.
function(add_instruction_set isa)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_link_libraries(kernels_${isa} PRIVATE options)
  target_compile_definitions(kernels_${isa} PRIVATE JB_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

# On Arm, GCC's first scheduler would move loads so far ahead that the tiles' sums are spilled.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(baseline_flags $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()
add_instruction_set(baseline ${baseline_flags})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
