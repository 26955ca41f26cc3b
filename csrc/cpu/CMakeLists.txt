# kernels.cpp is compiled once for each instruction set, and instruction_sets.cpp picks one at run time.
# No fast-math and no contraction: the NaN checks and the error bound depend on each operation as written.
set(common_flags -Wall -Wextra -Wno-psabi -fno-math-errno -fno-trapping-math -ffp-contract=off)

pybind11_add_module(_cpu_native NO_EXTRAS module.cpp launch.cpp select.cpp choose.cpp instruction_sets.cpp)
target_compile_options(_cpu_native PRIVATE ${common_flags})

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE MDM_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE ${common_flags} ${ARGN})
  target_link_libraries(_cpu_native PRIVATE kernels_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mpopcnt)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mpopcnt)
endif()
add_instruction_set(baseline)  # On 64-bit Arm this is NEON.

# No OpenMP runtime is linked: launch.cpp borrows the one that PyTorch has loaded.
find_package(Threads REQUIRED)
target_link_libraries(_cpu_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
