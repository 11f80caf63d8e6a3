# Firmware for Arm's MPS2 AN386 board, a Cortex-M4F that QEMU models. From the top of the project:
#
#   python -m examples.keyword_stream.spot build/kws
#   cmake -S examples/firmware -B build/firmware -DMODEL="$PWD/build/kws"
#   cmake --build build/firmware --target run
cmake_minimum_required(VERSION 3.13)

set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_C_FLAGS_INIT "-mthumb -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard")
project(firmware LANGUAGES C)

set(MODEL "" CACHE PATH "The folder that rushlight saved, with the name kws")
set(KWS_WEIGHTS_SECTION .model_weights) # board.ld says where these two go
set(KWS_KERNEL_SECTION .model_kernels)
add_subdirectory("${MODEL}" kws)

add_executable(firmware.elf main.c startup.c)
target_link_libraries(firmware.elf PRIVATE kws)
target_link_options(firmware.elf PRIVATE
  -nostartfiles --specs=rdimon.specs -Wl,--gc-sections "-T${CMAKE_CURRENT_SOURCE_DIR}/board.ld")

add_custom_target(run DEPENDS firmware.elf COMMAND
  qemu-system-arm -M mps2-an386 -display none -serial none -monitor none -nic none
  -icount shift=5 -semihosting-config enable=on,target=native -kernel firmware.elf)
