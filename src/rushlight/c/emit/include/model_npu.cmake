
# The command streams and the calls of Arm's driver, whose own CMake target is ethosu_core_driver.
# If yours is not, give @name@_npu the folder of ethosu_driver.h, and link the driver yourself.
add_library(@name@_npu STATIC EXCLUDE_FROM_ALL npu/@name@_npu.c)
target_include_directories(@name@_npu PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}/npu")
target_compile_definitions(@name@_npu PRIVATE "$<TARGET_PROPERTY:@name@,INTERFACE_COMPILE_DEFINITIONS>")
target_link_libraries(@name@_npu PRIVATE "$<TARGET_NAME_IF_EXISTS:ethosu_core_driver>")
