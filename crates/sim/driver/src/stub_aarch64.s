// An exported entry point, in the shape that NVIDIA's arm64 drivers give them. Like theirs it has no
// frame, unless it must copy a structure that its second argument passes by reference.
.cfi_startproc
4:
    adrp x10, {shutdown}
    mov w9, #0xba00
    movk w9, #0x321c, lsl #16
    ldr w10, [x10, :lo12:{shutdown}]
    cmp w10, w9
    b.eq 3f
.if {copied}
    stp x29, x30, [sp, #-16 - {copied}]!
.cfi_def_cfa_offset 16 + {copied}
.cfi_offset x29, -16 - {copied}
.cfi_offset x30, -8 - {copied}
    adrp x9, {slot}
    mov x29, sp
.set .Lbyte, 0
.rept {copied} / 16
    ldp x10, x11, [x1, #.Lbyte]
    stp x10, x11, [sp, #16 + .Lbyte]
.set .Lbyte, .Lbyte + 16
.endr
    ldr x9, [x9, :lo12:{slot}]
    add x1, sp, #16
    blr x9
    ldp x29, x30, [sp], #16 + {copied}
.cfi_def_cfa_offset 0
.cfi_restore x29
.cfi_restore x30
    ret
.else
    adrp x9, {slot}
    ldr x9, [x9, :lo12:{slot}]
    mov x16, x9
    br x16
.endif
3:
    mov w0, #4
    ret
.cfi_endproc

// Another library's hook. It runs the instruction that its jump covers, and then the stub's rest.
.org 4b + {size}
    adrp x9, {wrapped}
    add x9, x9, :lo12:{wrapped}
2:
    ldxr x10, [x9]
    add x10, x10, #1
    stxr w11, x10, [x9]
    cbnz w11, 2b
    adrp x10, {shutdown}
    b 4b + 4
