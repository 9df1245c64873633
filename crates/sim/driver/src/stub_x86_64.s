# An exported entry point, in the shapes that NVIDIA's drivers give them. Shape B is in place.
# `patch.rs` may copy another over it, so those address memory as if they were there.
.p2align 4
.cfi_startproc
4:
    push rbp
.cfi_def_cfa_offset 16
.cfi_offset rbp, -16
    mov rbp, rsp
.cfi_def_cfa_register rbp
    push r12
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

# Shape A.
.org 4b + {size}, 0xcc
    cmp dword ptr [rip + {shutdown} + {size}], 0x321cba00
    je 3f
    jmp qword ptr [rip + {slot} + {size}]
3:
    mov eax, 4
    ret

# Shape C.
.org 4b + 2 * {size}, 0xcc
    cmp dword ptr [rip + {shutdown} + 2 * {size}], 0x321cba00
    je 3f
    push rbp
    mov rbp, rsp
    sub rsp, 16 + 8 * ({words} & 1)
.set .Lword, {words}
.rept {words}
    push qword ptr [rbp + 8 + 8 * .Lword]
.set .Lword, .Lword - 1
.endr
    call qword ptr [rip + {slot} + 2 * {size}]
    leave
    ret
3:
    mov eax, 4
    ret

# Another library's hook. It runs the instructions that its jump covers, and then the stub's rest.
.org 4b + 3 * {size}, 0xcc
    lock inc qword ptr [rip + {wrapped}]
    cmp byte ptr [rip + {starts_with_frame}], 0
    je 3f
    push rbp
    mov rbp, rsp
    push r12
    jmp 4b + 6
3:
    cmp dword ptr [rip + {shutdown}], 0x321cba00
    jmp 4b + 10
