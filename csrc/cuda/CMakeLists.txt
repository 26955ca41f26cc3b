# The CUDA backend. CMAKE_CUDA_ARCHITECTURES, or the CUDAARCHS environment variable, replaces the default targets.
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")  # CMake itself would ignore it in a folder that is already configured.
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  set(CMAKE_CUDA_ARCHITECTURES "")
  foreach(architecture 75 80 90 100 120)
    if(known MATCHES "sm_${architecture}([^0-9]|$)")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
    endif()
  endforeach()
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 75-real)  # The compiler lists none of them.
  endif()
  # PTX of the oldest target lets the driver compile for any GPU from then on that has no machine code here.
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "-real" "" AT 0)
endif()
enable_language(CUDA)

pybind11_add_module(_cuda_native NO_EXTRAS module.cpp choose.cu classes.cu draw.cu filter.cu redo.cu select.cu gradient.cu)
set_target_properties(_cuda_native PROPERTIES CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY Static)

# The source is the same from sm_80 on, so those targets share one pass of the front end, which takes most of the time.
set(from_sm_80 "^([89][0-9]|[1-9][0-9][0-9])-real$")
set(sharing ${CMAKE_CUDA_ARCHITECTURES})
set(others ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER sharing INCLUDE REGEX "${from_sm_80}")
list(FILTER others EXCLUDE REGEX "${from_sm_80}")
list(TRANSFORM sharing REPLACE "${from_sm_80}" "--generate-code=arch=compute_80,code=sm_\\1")
if(NOT others)
  set(others OFF)
endif()
set_target_properties(_cuda_native PROPERTIES CUDA_ARCHITECTURES "${others}")
target_compile_options(_cuda_native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${sharing}>")

# No fast math, ever: the error bounds need subnormals, NaN and the order of the sums as written.
target_compile_options(_cuda_native PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # PyTorch has its own copy of the runtime, and neither may bind to the other's symbols.
  target_link_options(_cuda_native PRIVATE "LINKER:--exclude-libs,ALL")
endif()
