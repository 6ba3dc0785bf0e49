/* Puts every __shared__ variable between two symbols, so that fibers.cpp can poison them before each block. */
SECTIONS {
  .shared_memory : {
    HIDDEN(shared_memory_begin = .);
    *(.bss.*B6shared*)
    HIDDEN(shared_memory_end = .);
  }
} INSERT AFTER .bss;
