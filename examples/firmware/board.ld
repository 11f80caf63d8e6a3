/* Change these two lines for another board. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 1M
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 128K
}

ENTRY(on_reset)
SECTIONS {
    .text : {
        KEEP(*(.vectors))
        *(.text .text.* .rodata .rodata.*)
    } > FLASH
    /* On a real board these might be external flash, and tightly coupled memory. */
    .model_weights : { *(.model_weights) } > FLASH
    .model_kernels : { *(.model_kernels) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .data : ALIGN(8) {
        data_start = .;
        *(.data .data.*)
        data_stop = .;
    } > RAM AT > FLASH
    data_in_flash = LOADADDR(.data);
    .bss (NOLOAD) : {
        bss_start = .;
        *(.bss .bss.* COMMON)
        bss_stop = .;
    } > RAM
    end = ALIGN(8); /* where the heap of printf starts. The model uses none. */
    stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
