/* The memory of QEMU's mps2-an386. */
MEMORY {
  flash : ORIGIN = 0, LENGTH = 4M
  ram : ORIGIN = 0x20000000, LENGTH = 4M
}
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) . = ALIGN(4); } > flash
  .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > ram AT > flash
  .bss : { *(.bss*) . = ALIGN(4); bss_end = .; } > ram
  /DISCARD/ : { *(.ARM.exidx*) }
  data_load = LOADADDR(.data);
  stack_top = ORIGIN(ram) + LENGTH(ram);
}
