/* One image for an emulated board. Nothing here limits its size, so that a model which is too
 * large for the board can still be measured. The stack has a smaller RAM to itself. */
ENTRY(on_reset)
SECTIONS {
    .vectors 0 : { KEEP(*(.vectors)) }
    .harness @memory@ : { *(.harness) *(.harness_text) }
    .text : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.*) }
    .bss : { *(.bss .bss.* COMMON) }
    .harness_data : { *(.harness_data) }
    free_start = ALIGN(32);
    free_stop = @memory@ + @memory_bytes@;
    stack_top = 0x20080000;
    /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}
