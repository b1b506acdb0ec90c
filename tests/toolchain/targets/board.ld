MEMORY {
  flash (rx) : ORIGIN = 0, LENGTH = 512K
  ram (rw) : ORIGIN = 0x20000000, LENGTH = 256K
}
ENTRY(start)
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
  .ARM.exidx : { *(.ARM.exidx*) } > flash
  /* QEMU loads this in place, and its memory starts as zeros. */
  .data : { *(.data*) *(.bss*) } > ram
  stack_top = ORIGIN(ram) + LENGTH(ram);
}
