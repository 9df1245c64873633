# An exported entry point, in the shape that NVIDIA's driver gives them.
.p2align 4
.cfi_startproc
    push rbp
.cfi_def_cfa_offset 16
.cfi_offset rbp, -16
    mov rbp, rsp
.cfi_def_cfa_register rbp
    push r12
.cfi_offset r12, -24
    sub rsp, 8
    cmp dword ptr [rip + {shutdown}], 0x321cba00
.if {arguments} < 6
    .byte 0x0f, 0x84    # je, in its long form
    .long 3f - . - 4
.else
    je 3f
.endif
.if {words} & 1
    sub rsp, 8
.endif
.set .Lword, {words}
.rept {words}
    push qword ptr [rbp + 8 + 8 * .Lword]
.set .Lword, .Lword - 1
.endr
    call qword ptr [rip + {slot}]
    mov r12d, eax
2:
    mov eax, r12d
    mov r12, qword ptr [rbp - 8]
.cfi_remember_state
    leave
.cfi_def_cfa rsp, 8
    ret
.cfi_restore_state
3:
    mov r12d, 4
    jmp 2b
.cfi_endproc
