# The Python extension. Development.SABIModule needs 3.26, which scikit-build-core reads here.
cmake_minimum_required(VERSION 3.26)
project(jax_blocked LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_subdirectory(cpp)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib_dir COMMAND_ERROR_IS_FATAL ANY)

# nanobind's split mode gives one wheel for every Python from 3.11 on.
nanobind_add_module(_native NOMINSIZE BACKEND_MODULE nanobind_backend cpp/ffi/module.cc
                    cpp/ffi/xla.cc)
set_target_properties(_native PROPERTIES UNITY_BUILD ${JAX_BLOCKED_UNITY})
target_include_directories(_native SYSTEM PRIVATE ${jaxlib_dir}/include ${NB_DIR}/include)
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION jax_blocked)
