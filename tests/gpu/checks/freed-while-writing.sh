needs_gpu
"$PROGRAMS/freed_while_writing"
